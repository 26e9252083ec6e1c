"""Where a table's rows live: key k of a slot belongs to rank k % ranks."""

import functools
import itertools
from dataclasses import dataclass

# The kernels pack an address and a position into 63 bits. One bit is left for the shards' padding.
MAX_ROWS = 1 << 35
MAX_KEYS = (1 << 27) - 1  # In one rank's lookup.


@dataclass(frozen=True)
class Layout:
    rows: tuple[int, ...]  # Per slot.
    ranks: int

    @functools.cached_property
    def starts(self) -> tuple[int, ...]:
        """Where each slot begins in a shard, and then the shard's length. It is the same for every rank."""
        return tuple(itertools.accumulate((-(-rows // self.ranks) for rows in self.rows), initial=0))

    @property
    def capacity(self) -> int:
        return self.starts[-1]

    def positions(self, rank: int, slot: int, keys: range) -> slice:
        """Where in its shard a rank holds its part of consecutive keys."""
        begin, end = (self.starts[slot] - (rank - key) // self.ranks for key in (keys.start, keys.stop))
        return slice(begin, end)

    def among(self, rank: int, keys: range) -> slice:
        """Which of consecutive keys are that rank's."""
        return slice((rank - keys.start) % self.ranks, None, self.ranks)
