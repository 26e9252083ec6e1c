"""When collectives run: priorities, parts, process sets, join, and the timeline that shows it."""

import json
import os
import threading
from pathlib import Path

import pytest
import torch

import roundel.torch as rd
from roundel.comm import engine
from roundel.comm.ops import parts
from roundel.comm.transports import pods
from tests.launch import on_ranks, wait_until


def overtake(priority):
    """The second collective is submitted during the first part of the first."""
    parts.POD_BYTES, parts.LANE_BYTES = 4 << 20, 2 << 20
    transport, sizes, handles = engine.world().cpu, [], []
    real = transport.allreduce

    def spy(sent, *rest):
        if not sizes:
            handles.append(rd.push_pull_async(torch.full((3,), float(rd.rank())), name="urgent", priority=priority))
        sizes.append(sent[0].numel())
        return real(sent, *rest)

    transport.allreduce = spy
    large = torch.arange(4 << 20, dtype=torch.float32)
    assert torch.equal(rd.allreduce(large, op=rd.Sum), large * rd.size())
    assert rd.synchronize(handles[0]).tolist() == [(rd.size() - 1) / 2] * 3
    return sizes.index(3), len(sizes)


@pytest.mark.parametrize(("layout", "cores"), [("1x2", 2), ("2x2", 2), ("2x2", 8)])
def test_an_urgent_collective_goes_between_the_parts_of_a_large_one(layout, cores):
    assert set(on_ranks(layout, overtake, 1, cores=cores)) == {(1, 5)}
    assert set(on_ranks(layout, overtake, 0, cores=cores)) == {(4, 5)}


def share_a_name():
    calls = [
        lambda: rd.allreduce_async(torch.ones(1), name="x", op=rd.Sum),
        lambda: rd.allgather_async(torch.ones(1), "x"),
    ]
    handles = {position: calls[position]() for position in ([1, 0] if rd.rank() else [0, 1])}
    return [rd.synchronize(handles[position]).tolist() for position in (0, 1)]


def test_collectives_of_different_kinds_may_share_a_name():
    assert on_ranks("1x2", share_a_name) == [[[2], [1, 1]]] * 2


def start_without_waiting():
    for turn in range(20):
        for _ in range(turn):
            rd.allgather_async(torch.ones(1))()
        handle = rd.allgather_async(torch.tensor([turn]))
        wait_until(lambda handle=handle: rd.poll(handle))
        assert handle().tolist() == [turn] * 2


def test_a_collective_runs_in_the_background_after_many_were_waited_for_at_once():
    on_ranks("1x2", start_without_waiting)


def change_the_input_early(release):
    if rd.rank():
        wait_until(release.exists)
    x = torch.ones(2)
    handles = [rd.allreduce_async(x), rd.allgather_async(x), rd.broadcast_async(x, 0), rd.reducescatter_async(x)]
    assert rd.rank() or not any(map(rd.poll, handles))
    x.zero_()
    release.touch()
    wait_until(lambda: all(map(rd.poll, handles)))
    assert all(rd.synchronize(handle).eq(1).all() for handle in handles)


def test_an_asynchronous_collective_needs_no_wait_to_finish_and_has_its_own_copy(tmp_path):
    on_ranks("1x2", change_the_input_early, tmp_path / "release")


def reduce_from_threads():
    results = {}

    def work(name):
        results[name] = [
            rd.allreduce(torch.tensor(name + step), name=str(name), op=rd.Sum).item() for step in range(50)
        ]

    threads = [threading.Thread(target=work, args=[name]) for name in (100, 200, 300)]
    for action in ("start", "join"):
        for thread in threads:
            getattr(thread, action)()
    assert results == {name: [2 * (name + step) for step in range(50)] for name in (100, 200, 300)}


def test_several_threads_may_run_named_collectives():
    on_ranks("1x2", reduce_from_threads)


def use_process_sets(done):
    even, odd = rd.ProcessSet([2, 0]), rd.ProcessSet([1, 3])
    assert (even.ranks, even.process_set_id, even.size(), even.rank()) == ([0, 2], None, None, None)
    rd.init(process_sets=[even, odd])
    mine, other = (odd, even) if rd.rank() % 2 else (even, odd)
    assert (even.process_set_id, odd.process_set_id, rd.global_process_set.ranks) == (1, 2, [0, 1, 2, 3])
    assert (mine.size(), mine.rank(), mine.included(), other.included()) == (2, rd.rank() // 2, True, False)
    if mine is odd:  # The even ranks need nothing of them.
        wait_until(done.exists)
    x = torch.tensor([float(rd.rank())])
    assert rd.allreduce(x, process_set=mine).item() == 1 + rd.rank() % 2
    assert rd.broadcast_object(rd.rank(), mine.ranks[1], process_set=mine) == mine.ranks[1]
    done.touch()
    for words, call in [
        ("is not in the process set", lambda: rd.allreduce(x, process_set=other)),
        ("the set has ranks", lambda: rd.broadcast(x, other.ranks[0], process_set=mine)),
        ("exists already", lambda: rd.add_process_set([0, 2])),
        ("exists already", lambda: rd.add_process_set(range(4))),
        ("0 to 3", lambda: rd.add_process_set([1, 4])),
        ("add_process_set", lambda: rd.barrier(rd.ProcessSet([0, 1]))),
    ]:
        with pytest.raises(ValueError, match=words):
            call()
    with pytest.raises(rd.HorovodInternalError, match=f"rank {mine.ranks[0]} sent shape"):
        rd.allreduce(torch.ones(rd.rank()), process_set=mine)
    with pytest.raises(rd.HorovodInternalError, match=r"rank 3 sent ranks \[2, 3\]"):
        rd.add_process_set([2, 3] if rd.rank() == 3 else [0, 1])
    assert [rd.remove_process_set(each) for each in (even, even, rd.global_process_set)] == [True, False, False]
    assert even.process_set_id is None and rd.add_process_set([1, 2]).process_set_id == 1
    rd.add_process_set(even)
    return rd.allgather_object(rd.rank(), process_set=mine)


@pytest.mark.parametrize("layout", ["1x4", "2x2"])
def test_process_sets_run_apart_and_can_come_and_go(layout, tmp_path):
    assert on_ranks(layout, use_process_sets, tmp_path / "done", init=False) == [[0, 2], [1, 3]] * 2


def start_again_and_again():
    def held():
        maps = Path("/proc/self/maps").read_text().count("memfd:roundel")
        return len(list(Path("/proc/self/fd").iterdir())), threading.active_count(), maps

    pair, counts = rd.ProcessSet([0, 3]), []
    for _ in range(6):
        rd.init(process_sets=[pair])
        assert rd.allreduce(torch.ones(1), op=rd.Sum).item() == 4
        rd.shutdown()
        assert pair.process_set_id is None
        counts.append(held())
    assert len(set(counts[1:])) == 1 or os.environ["RANK"] == "0", counts  # Rank 0 also serves the store.
    return counts[-1][1:]


def test_shutdown_leaves_no_thread_socket_or_memory_behind():
    assert on_ranks("2x2", start_again_and_again, init=False) == [(1, 0)] * 4


def run_out_of_data():
    """Rank r has r + 1 batches."""
    parts.POD_BYTES = parts.LANE_BYTES = 100_000
    pair, me, results = rd.add_process_set([0, rd.size() - 1]), rd.rank(), []
    for _ in range(2):
        for batch in range(me + 1):
            active = range(batch, rd.size())
            x = torch.full((70_001,), me + 1.0)
            assert rd.allreduce(x, compression=rd.Compression.fp16).allclose(
                torch.tensor(sum(active) + len(active)) / rd.size(), 1e-3
            )
            assert rd.allreduce(-x.long(), op=rd.Max, prescale_factor=2).eq(-2 * (batch + 1)).all()
            low, flag = rd.grouped_allreduce([x[:3], x[:1] > 0], op=rd.Min)
            assert low.eq(batch + 1).all() and flag.item()
            assert rd.allreduce(torch.tensor(2), op=rd.Product) == 2 ** len(active)
            assert rd.allreduce(torch.eye(4)[me], op=rd.Adasum).sum() == len(active)
            if pair.included():
                assert rd.allreduce(torch.ones(1), op=rd.Sum, process_set=pair) == (1 if batch else 2)
            rd.barrier()
            if batch == 1:
                with pytest.raises(rd.HorovodInternalError, match=r"allgather: rank 0 called join\(\)"):
                    rd.allgather(x)
        results.append(rd.join())
    return results


@pytest.mark.parametrize("layout", ["1x3", "2x2"])
def test_a_rank_that_has_joined_adds_nothing_and_the_last_is_named(layout):
    results = on_ranks(layout, run_out_of_data)
    assert results == [[len(results) - 1] * 2] * len(results)


def outlast_a_mistake():
    pair = rd.add_process_set([0, 1])
    if rd.rank():
        with pytest.raises(rd.HorovodInternalError, match="wait for different collectives"):
            rd.allreduce(torch.ones(1), name=str(rd.rank()))
    rd.join()
    handle = rd.allgather_async(torch.ones(1), process_set=pair) if pair.included() else None
    with torch.inference_mode():
        rd.remove_process_set(pair)
    return handle and (rd.synchronize(handle).tolist(), rd.synchronize(handle).is_inference())


def test_join_outlasts_the_others_mistake_and_a_set_finishes_its_work_before_it_goes():
    assert on_ranks("1x3", outlast_a_mistake, env={"ROUNDEL_STALL_SECONDS": 0.4}) == [([1, 1], False)] * 2 + [None]


def connect_late():
    pods._CONNECTED_AT_ONCE = 0
    rd.init()
    return rd.alltoall(torch.full((4,), rd.rank())).tolist()


def test_a_large_job_connects_each_rank_to_each_at_its_first_alltoall():
    assert on_ranks("2x2", connect_late, init=False) == [[0, 1, 2, 3]] * 4


def test_a_single_rank_is_the_last_to_join():
    assert on_ranks("1x1", rd.join) == [0]


def record(folder):
    rd.allreduce(torch.ones(2), name='a "b"')
    rd.start_timeline(folder / "{rank}.json", mark_cycles=True)
    rd.allreduce(torch.ones(9 << 20), name="large")
    rd.stop_timeline()
    rd.barrier()


def test_the_timeline_is_a_chrome_trace(tmp_path):
    def spans(name):
        events = json.loads((tmp_path / name).read_text())
        rows = {event["tid"]: event["args"]["name"] for event in events if event["name"] == "thread_name"}
        assert all(event["dur"] >= 0 for event in events if event["ph"] == "X")
        return [(rows.get(event["tid"]), event["name"]) for event in events if event["ph"] != "M"]

    on_ranks("1x2", record, tmp_path, env={"HOROVOD_TIMELINE": tmp_path / "first.json"})
    assert spans("first.json") == [(r'allreduce "a \"b\""', name) for name in ("NEGOTIATE_ALLREDUCE", "ALLREDUCE")]
    round_, part = (None, "CYCLE_START"), ('allreduce "large"', "ALLREDUCE")
    assert spans("1.json") == [round_, (part[0], "NEGOTIATE_ALLREDUCE"), part, round_, part, round_, part]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["0.json", "1.json", "first.json"]
