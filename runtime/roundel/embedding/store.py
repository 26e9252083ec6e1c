"""A rank's rows of one table: which keys they stand for. The weights and each optimizer state have a Shard of them."""

import copy
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from roundel import telemetry
from roundel.comm import buffers
from roundel.comm.ops.notes import share
from roundel.embedding.initializers import Initializer
from roundel.embedding.kernels import MISSING, NO_ROW, Kernels
from roundel.embedding.keys import Counts, Keys
from roundel.embedding.layout import BY_ROW, REPLICATED, Layout

if TYPE_CHECKING:
    from roundel.embedding.shard import Shard

_FIRST_CAPACITY = 1024

_stores: "weakref.WeakSet[Store]" = weakref.WeakSet()


class TableFullError(RuntimeError):
    """A hashed table would pass its limit. It is raised on every rank, and nothing has been added."""


class Store:
    def __init__(
        self,
        layout: Layout,
        rank: int,
        device: torch.device,
        *,
        initializers: Sequence[Initializer],
        seed: int,
        padded: bool,
    ) -> None:
        self.layout, self.rank, self.device = layout, rank, device
        self.initializers, self.seed, self.padded = initializers, seed, padded
        self.kernels = self._make_kernels(device)
        self.shards: weakref.WeakSet[Shard] = weakref.WeakSet()
        self.starts = layout.starts(rank)
        self.used = 0 if layout.hashed else self.starts[-1]
        self.capacity = _FIRST_CAPACITY if layout.hashed else self.used
        self.arrangement = 0  # Counts the times that keys have changed rows.
        self.held = np.zeros(len(layout.rows), np.int64)  # A hashed table's keys, by slot.
        # For each of its keys: the key, and the slot above the row. See Directory in csrc/embedding/table.h.
        self.directory = self._new_directory(2 * _FIRST_CAPACITY) if layout.hashed else None

    def adopt(self, shard: "Shard") -> None:
        self.shards.add(shard)
        _stores.add(self)
        weakref.finalize(shard, report_sizes).atexit = False
        report_sizes()

    def locate(self, keys: Keys) -> torch.Tensor:
        return self.kernels.locate(keys, self.directory)

    def positions(self, slot: int, held: range) -> slice:
        """Where a fixed slot's keys are, given some of `layout.held`."""
        first = self.starts[slot] + held.start // (self.layout.ranks if self.layout.owners[slot] == BY_ROW else 1)
        return slice(first, first + len(held))

    def check_room(self, keys: Keys) -> torch.Tensor | None:
        """Gives the rows of distinct keys, unless some are new. For a hashed table it is collective."""
        if self.directory is None:
            return self.locate(keys)
        index, new, _, held = self._find_new(keys)
        everyone = np.array(share(held.tolist(), kind="growth of a hashed table"))
        self.check_totals(np.where(np.array(self.layout.owners) == REPLICATED, everyone[0], everyone.sum(0)).tolist())
        return None if len(new) else index

    def check_totals(self, totals: Sequence[int]) -> None:
        for slot, (total, limit) in enumerate(zip(totals, self.layout.rows, strict=True)):
            if total > limit:
                raise TableFullError(
                    f"slot {slot} of a hashed table would hold {total:,} keys, but its limit is {limit:,}. Raise its "
                    "entry in `rows`; a checkpoint loads into the larger table."
                )

    def claim(self, keys: Keys) -> torch.Tensor:
        """Gives the rows of distinct keys, which a hashed table adds if they are new."""
        if self.directory is None:
            return self.locate(keys)
        index, new, slots, held = self._find_new(keys)
        if len(new):
            self._reserve(self.used + len(new))
            rows = torch.arange(self.used, self.used + len(new), device=self.device)
            targets = torch.full_like(index, NO_ROW).index_copy_(0, new, rows)
            for shard in self.shards:
                shard.begin_rows(keys, targets, slice(self.used, self.used + len(new)))
            self.kernels.insert(self.directory, torch.stack([keys.values[new], slots << 32 | rows], 1))
            index.index_copy_(0, new, rows)
            self.used, self.held = self.used + len(new), held
            report_sizes()
        return index

    def keys_by_slot(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """For each slot of a hashed table, this rank's keys and their rows."""
        assert self.directory is not None
        keys, tags = self.directory[self.directory[:, 1] >= 0].unbind(1)
        tags, order = tags.sort()
        sizes = self.held.tolist()
        return list(zip(keys[order].split(sizes), (tags & 0xFFFFFFFF).split(sizes), strict=True))

    def retain(self, kept: torch.Tensor) -> None:
        """Drops a hashed table's rows that are not marked, from every shard."""
        assert self.directory is not None
        if kept.all():
            return
        entries = self.directory[self.directory[:, 1] >= 0]
        entries = entries[kept[entries[:, 1] & 0xFFFFFFFF]]
        slots = entries[:, 1] >> 32
        entries[:, 1] = slots << 32 | (kept.cumsum(0) - 1)[entries[:, 1] & 0xFFFFFFFF]
        for shard in self.shards:
            shard.values[: len(entries)] = shard.values[: self.used][kept]
        self.kernels.insert(self.directory.fill_(-1), entries)
        self.used, self.held = len(entries), np.bincount(slots.cpu().numpy(), minlength=len(self.held))
        self.arrangement += 1
        report_sizes()

    def move(self, device: torch.device) -> None:
        """If there is no room there, nothing has moved."""
        kernels, directory = self._make_kernels(device), None if self.directory is None else self.directory.to(device)
        for shard, values in [(shard, shard.copy_values(device=device)) for shard in self.shards]:
            shard.values = values
        self.kernels, self.directory, self.device = kernels, directory, device

    def __deepcopy__(self, memo: dict[int, Any]) -> "Store":
        other = copy.copy(self)
        other.shards = weakref.WeakSet()
        other.directory = None if self.directory is None else self.directory.clone()
        return other

    def with_contents(self, rows: int, directory: torch.Tensor | None) -> "Store":
        """As it was when it had these. The result can only be read."""
        other = copy.copy(self)
        other.shards, other.used, other.directory = weakref.WeakSet(), rows, directory
        if directory is not None:
            tags = directory[:, 1]
            other.held = np.bincount((tags[tags >= 0] >> 32).numpy(), minlength=len(self.held))
        return other

    def _make_kernels(self, device: torch.device) -> Kernels:
        return Kernels(
            self.layout, self.rank, device, initializers=self.initializers, seed=self.seed, padded=self.padded
        )

    def _new_directory(self, size: int) -> torch.Tensor:
        return buffers.lasting(size, 2, dtype=torch.int64, device=self.device).fill_(-1)

    def _find_new(self, keys: Keys) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, Counts]:
        """Gives the index, the positions and slots of the keys that are missing, and `held` with them added."""
        assert keys.offsets is not None
        index = self.locate(keys)
        new = (index == MISSING).nonzero().view(-1)
        slots = (torch.searchsorted(keys.offsets, new, right=True) - 1) % len(self.held)
        return index, new, slots, self.held + np.bincount(slots.cpu().numpy(), minlength=len(self.held))

    def _reserve(self, rows: int) -> None:
        assert self.directory is not None
        if rows > self.capacity:
            # Memory that the CPU has not written to costs nothing, so there it may grow faster.
            growth = 2 if self.device.type == "cpu" else 1.25
            capacity = max(rows, min(int(growth * rows), self.starts[-1] * 21 // 20))
            for shard in self.shards:
                shard.values = shard.copy_values(capacity=capacity)
            self.capacity = capacity
        if 2 * rows > len(self.directory):
            larger = self._new_directory(1 << (2 * rows - 1).bit_length())
            self.kernels.insert(larger, self.directory)
            self.directory = larger


def report_sizes() -> None:
    """Room that a hashed table has not used yet is left out. On the CPU it takes no memory."""
    rows = size = 0
    for store in list(_stores):
        if shards := list(store.shards):
            rows += store.used
            size += store.used * sum(each.values.nbytes // max(len(each.values), 1) for each in shards)
            size += 0 if store.directory is None else store.directory.nbytes
    telemetry.note(embedding_rows=rows, embedding_bytes=size)
