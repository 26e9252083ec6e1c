from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

from roundel.comm.errors import RankLostError, name_ranks
from roundel.comm.matching import Announcement, Matcher, decode_round, encode_round
from roundel.comm.settings import Placement, read_placement
from roundel.comm.tree import Tree


@given(st.lists(st.sampled_from(["", "a", "b", 'é"\n']), max_size=12), st.integers(1, 4), st.randoms())
def test_a_collective_is_matched_in_the_round_in_which_its_last_rank_announces_it(names, size, random):
    waiting = []
    for rank in range(size):
        seen = Counter()
        order = random.sample(names, len(names))
        waiting.append(
            [Announcement(name, {"kind": "x", "n": seen.update([name]) or seen[name]}, str(rank)) for name in order]
        )
    matcher, announced, matched = Matcher(size), [Counter() for _ in range(size)], Counter()
    while any(waiting):
        round_ = [[mine.pop(0) for _ in range(random.randint(1 if mine else 0, len(mine)))] for mine in waiting]
        for counts, announcements in zip(announced, round_, strict=True):
            counts.update(each.name for each in announcements)
        for match in matcher.add([decode_round(encode_round(each)) for each in round_]):
            assert (match.mismatch, match.notes) == (None, [str(rank) for rank in range(size)])
            matched[match.name] += 1
        assert all(matched[name] == min(counts[name] for counts in announced) for name in names)
    assert not matcher.unmatched


def test_a_long_list_of_ranks_is_cut_short():
    assert name_ranks(range(1000)) == "ranks 0, 1, 2, 3, 4, 5, 6 and 993 more"


def test_a_deep_tree_gives_every_rank_every_message_and_passes_a_loss_on(monkeypatch):
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    store, size = dist.HashStore(), 11

    def rank(number):
        tree = Tree(store, rank=number, size=size, timeout=30, fan_out=2)
        try:
            assert tree.exchange(b"same", lambda: None) == []
            for odd in range(size):
                messages = tree.exchange(b"odd" if number == odd else b"", lambda: None)
                assert messages == [b"odd" if each == odd else b"" for each in range(size)]
            if number != 9:
                with pytest.raises(RankLostError, match=r"^rank 9 has exited$") as raised:
                    tree.exchange(b"", lambda: None)
                tree.abandon(str(raised.value))
        finally:
            tree.hang_up()

    with ThreadPoolExecutor(size) as threads:
        list(threads.map(rank, range(size)))


def test_a_process_is_alone_only_when_nothing_says_otherwise():
    assert read_placement({}) == Placement(rank=0, size=1)
    with pytest.raises(RuntimeError, match="each process would train alone"):
        read_placement({"OMPI_COMM_WORLD_SIZE": "4"})
    with pytest.raises(RuntimeError, match="MASTER_ADDR, MASTER_PORT"):
        read_placement({"WORLD_SIZE": "2", "RANK": "0"})
