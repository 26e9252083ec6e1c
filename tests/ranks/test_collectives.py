import random
import threading

import numpy as np
import pytest
import torch

import roundel.torch as rd
from roundel.comm import engine
from roundel.comm.ops.notes import share
from tests.launch import LAYOUTS, on_ranks

SHAPES = [(), (0,), (1,), (3, 0, 2), (7, 5), (2051,), (33, 1021), (300_007,)]


def contribution(case, rank, shape, dtype):
    return torch.tensor(np.random.default_rng([case, rank]).uniform(-3, 3, shape)).to(dtype)


def sum_every_half_value():
    for dtype in (torch.float16, torch.bfloat16):
        every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
        other = every[torch.randperm(2**16, generator=torch.Generator().manual_seed(0))]
        for a, b in ((every, other), (every, every.roll(1))):
            for op, expected in ((rd.Sum, a.float() + b.float()), (rd.Average, (a.float() + b.float()) / 2)):
                result = rd.allreduce((a, b)[rd.rank()], op=op)
                torch.testing.assert_close(result, expected.to(dtype), rtol=0, atol=0, equal_nan=True)


def test_every_16_bit_value_rounds_as_torch_rounds_it():
    on_ranks("1x2", sum_every_half_value)


def average_extremes():
    assert rd.allreduce(torch.tensor([60000.0], dtype=torch.float16)).item() == 60000
    assert rd.allreduce(torch.tensor([2**63 - 1, -(2**63)])).tolist() == [2**63 - 1, -(2**63)]
    assert rd.allreduce(torch.tensor([127 - rd.rank(), -rd.rank()], dtype=torch.int8)).tolist() == [125, -1]
    for op in (rd.Min, rd.Max):
        assert rd.allreduce(torch.full((400_000,), torch.nan if rd.rank() == 2 else 1.0), op=op).isnan().all()
    assert rd.allreduce(torch.tensor(complex(rd.rank(), 1))).item() == 1.5 + 1j


@pytest.mark.parametrize("layout", ["1x4", "2x2"])
def test_an_average_does_not_overflow_and_a_nan_is_not_dropped(layout):
    on_ranks(layout, average_extremes)


def broadcast_from_each():
    for root in range(rd.size()):
        for case, shape in enumerate(SHAPES):
            dtype = [torch.float32, torch.bool, torch.int16, torch.complex64][(case + root) % 4]
            mine = contribution(case, rd.rank(), shape, dtype)
            assert torch.equal(rd.broadcast(mine, root), contribution(case, root, shape, dtype))
            assert torch.equal(mine, contribution(case, rd.rank(), shape, dtype))

    def build(seed):
        torch.manual_seed(seed)
        model = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.BatchNorm2d(4), torch.nn.Linear(6, 2).double())
        model[:2](torch.randn(2, 3, 8, 8))
        return model.to(memory_format=torch.channels_last)

    model = build(rd.rank())
    rd.broadcast_parameters(model.state_dict(), root_rank=rd.size() - 1)
    torch.testing.assert_close(model.state_dict(), build(rd.size() - 1).state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_broadcast_gives_the_roots_values(layout):
    on_ranks(layout, broadcast_from_each)


def differentiate():
    """Rank r weighs each output by r + 1."""
    me, gradients = rd.rank(), []
    for rows, call in [
        (1, lambda x: rd.allreduce(x, op=rd.Sum, prescale_factor=2)),
        (1, lambda x: rd.allreduce(x, compression=rd.Compression.fp16)),
        (1, lambda x: rd.grouped_allreduce([torch.ones(1, dtype=torch.int64), x, x * 2])[2]),
        (1, lambda x: rd.broadcast(x, 1)),
        (1 + me, rd.allgather),
        (1 + me, lambda x: torch.cat(rd.grouped_allgather([x, x]))),
        (3, lambda x: rd.alltoall(x, [1, 1])[0]),
        (3, rd.reducescatter),
        (3, lambda x: rd.grouped_reducescatter([x], op=rd.Sum, postscale_factor=0.5)[0]),
    ]:
        x = torch.ones(rows, requires_grad=True)
        call(x).mul_(me + 1).sum().backward()
        gradients.append(x.grad.tolist())
    (first,) = torch.autograd.grad(rd.allreduce(x**2, op=rd.Sum).sum(), x, create_graph=True)
    assert torch.autograd.grad(first.sum(), x)[0].tolist() == [4] * 3
    saved = torch.ones(3)
    product = (x * saved).sum()
    rd.allreduce_(saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()
    return gradients


def test_collectives_have_horovods_gradients():
    first, second = on_ranks("1x2", differentiate)
    assert first == [[6], [1.5], [3], [0], [1.5], [3], [1, 2, 0], [1, 1, 2], [1, 1, 2]]
    assert second == [*first[:3], [1.5], [1.5, 1.5], [3, 3], *first[6:]]


def trade_objects():
    me = rd.rank()
    assert rd.broadcast_object((lambda x: x + me) if me == 1 else None, 1)(10) == 11
    gathered = rd.allgather_object({"text": "é" * 1_000_000 * me, "tensor": torch.tensor(me)})
    assert [(len(each["text"]), each["tensor"]) for each in gathered] == [(1_000_000 * n, n) for n in range(rd.size())]
    with pytest.raises(rd.HorovodInternalError, match="rank 1 could not pickle"):
        rd.allgather_object(threading.Lock() if me == 1 else None)
    assert rd.broadcast_object(me) == 0


@pytest.mark.parametrize("layout", ["1x3", "2x2"])
def test_objects_travel_and_one_that_cannot_raises_on_every_rank(layout):
    on_ranks(layout, trade_objects)


def test_the_build_is_described_without_init():
    assert rd.gloo_built() and not (rd.mpi_built() or rd.mpi_enabled() or rd.ccl_built() or rd.rocm_built())
    assert bool(rd.nccl_built()) == rd.cuda_built() == torch.backends.cuda.is_built()


def submit_in_own_order():
    """Spies on the transport, below the sequencer: a size tells one collective from another."""
    transport, launched = engine.world().cpu, []
    for kind in ("allreduce", "broadcast", "alltoall"):
        real = getattr(transport, kind)

        def spy(data, *rest, kind=kind, real=real):
            launched.extend([kind] if kind == "alltoall" else [(kind, each.numel()) for each in data])
            return real(data, *rest)

        setattr(transport, kind, spy)

    table = rd.ShardedEmbedding([50], 4)
    layer = torch.nn.Linear(4, 300)
    optimizer = rd.DistributedOptimizer(torch.optim.SGD(layer.parameters(), lr=0.1))
    shuffle = random.Random(rd.rank())
    for _ in range(10):
        handles = {}
        sizes = shuffle.sample(range(1, 21), 20)
        cut = shuffle.randrange(20)
        for size in sizes[:cut]:
            handles[size] = rd.allreduce_async(torch.full((size,), float(size)), name=f"t{size}", op=rd.Sum)
        rd.broadcast(torch.zeros(99), 0)
        layer(table(torch.tensor([[rd.rank()]]))).sum().backward()
        optimizer.step()
        for size in sizes[cut:]:
            handles[size] = rd.allreduce_async(torch.full((size,), float(size)), name=f"t{size}", op=rd.Sum)
        for size, handle in handles.items():
            assert rd.synchronize(handle).tolist() == [size * rd.size()] * size
            assert rd.poll(handle)
    return launched


@pytest.mark.parametrize("layout", ["1x3", "2x2"])
def test_all_ranks_launch_their_collectives_in_one_order(layout):
    first, *others = on_ranks(layout, submit_in_own_order)
    assert len(first) == 10 * (20 + 1 + 2 + 6)  # Named ones, broadcast, two gradients, the table's exchanges.
    assert all(other == first for other in others)


def share_long_values():
    assert share("x" * 2_500_000 * rd.rank(), kind="test") == ["x" * 2_500_000 * n for n in range(rd.size())]
    same = "y" * 1_500_000
    assert share(same, kind="test") == [same] * rd.size()


@pytest.mark.parametrize("layout", ["1x3", "2x1"])
def test_a_message_may_be_longer_than_the_shared_window(layout):
    on_ranks(layout, share_long_values)


def use_torch_distributed_too(first):
    for which in (first, {"torch": "roundel", "roundel": "torch"}[first]):
        rd.init() if which == "roundel" else torch.distributed.init_process_group("gloo")
    total = torch.ones(1)
    torch.distributed.all_reduce(total)
    rd.shutdown()
    assert not rd.is_initialized()
    rd.init()
    result = rd.allreduce(total, op=rd.Sum).item()
    torch.distributed.destroy_process_group()
    return result


@pytest.mark.parametrize("first", ["torch", "roundel"])
def test_it_runs_beside_torch_distributed_and_can_start_again(first):
    assert on_ranks("2x1", use_torch_distributed_too, first, init=False) == [4, 4]


def reduce_a_burst():
    torch.manual_seed(rd.rank())
    tensors = [
        torch.randn(1 + number % 900).to(torch.float64 if number % 50 else torch.float16) for number in range(600)
    ]
    ops = [rd.Max if number % 70 == 3 else rd.Average for number in range(600)]
    one_by_one = [rd.allreduce(tensor, op=op) for tensor, op in zip(tensors, ops, strict=True)]
    order = range(600) if rd.rank() else reversed(range(600))
    handles = {at: rd.allreduce_async(tensors[at], name=str(at), op=ops[at]) for at in order}
    return all(rd.synchronize(handles[at]).equal(one_by_one[at]) for at in range(600))


@pytest.mark.parametrize("layout", ["1x3", "3x1", "2x2"])
def test_small_allreduces_that_happen_to_travel_together_give_the_same_bits(layout):
    assert all(on_ranks(layout, reduce_a_burst))


def move_more_than_the_cache_holds():
    """The lengths and addresses are odd, and the first large calls try both kinds of store."""
    me, size, count = rd.rank(), rd.size(), 18_000_037
    everyone = [torch.randint(256, (count + rank,), generator=torch.manual_seed(rank)).byte() for rank in range(size)]
    assert rd.allgather(everyone[me][1:]).equal(torch.cat([each[1:] for each in everyone]))
    assert rd.broadcast_(everyone[me].clone()[3:count], 1).equal(everyone[1][3:count])
    doubled, splits = [each.repeat(2) for each in everyone], [2 * count - 999 * size] + [999] * (size - 1)
    expected = torch.cat([each[: sum(splits)].split(splits)[me] for each in doubled])
    assert rd.alltoall(doubled[me], splits)[0].equal(expected)
    kept = [splits[-rank:] + splits[:-rank] for rank in range(size)]  # Each keeps nearly all.
    expected = torch.cat([each[: sum(splits)].split(own)[me] for each, own in zip(doubled, kept, strict=True)])
    assert rd.alltoall(doubled[me], kept[me])[0].equal(expected)
    largest = torch.stack([each[:count] for each in everyone]).amax(0)
    assert rd.allreduce(everyone[me][:count], op=rd.Max).equal(largest)
    assert rd.reducescatter(everyone[me][:count], op=rd.Max).equal(largest.tensor_split(size)[me])


@pytest.mark.parametrize("layout", ["1x2", "1x3"])
def test_tensors_that_outgrow_the_cache_arrive_whole(layout):
    on_ranks(layout, move_more_than_the_cache_holds, cores=4)
