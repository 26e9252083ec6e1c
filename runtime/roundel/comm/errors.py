"""The error that collectives raise, and how it speaks of ranks."""

from collections.abc import Iterable

_MOST_NAMED = 8


class HorovodInternalError(RuntimeError):
    """A collective failed: the ranks disagreed about it, or one of them is gone."""


class RankLostError(HorovodInternalError):
    """Another rank exited, failed or never came. No further collective can run."""


def name_ranks(ranks: Iterable[int]) -> str:
    """Gives "rank 2", or "ranks 0, 1 and 3"."""
    names = [str(rank) for rank in sorted(ranks)]
    if len(names) == 1:
        return f"rank {names[0]}"
    if len(names) > _MOST_NAMED:
        names[_MOST_NAMED - 1 :] = [f"{len(names) - _MOST_NAMED + 1} more"]
    return f"ranks {', '.join(names[:-1])} and {names[-1]}"
