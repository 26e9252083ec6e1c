"""The kernels of csrc/embedding/, on contiguous tensors of one device."""

import ctypes
import functools
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from roundel import _native
from roundel.comm import back_ends, buffers
from roundel.comm.transports.packing import DTYPES
from roundel.embedding.initializers import Initializer
from roundel.embedding.keys import Counts, Keys
from roundel.embedding.layout import Layout

NO_ROW, MISSING = -1, -2  # In an index: padding or another rank's key, and a key that a hashed table lacks.
NONE_BAD = 2**62

_SLOT = struct.Struct("=qqiiff")


class Groups(NamedTuple):
    """A lookup's distinct keys, by owner and then by slot. Number g stood at positions[offsets[g]:offsets[g + 1]]."""

    keys: torch.Tensor
    counts: Counts  # [ranks + 1, slots]. The last row is for replicated slots.
    offsets: torch.Tensor
    positions: torch.Tensor
    numbers: torch.Tensor | None  # Each position's group.
    bad: int  # The first position whose key is outside its slot, or NONE_BAD.


class Sums(NamedTuple):
    values: torch.Tensor
    squares: torch.Tensor | None = None  # Each row's sum of squares.
    squared_norm: float = 0.0


class Kernels:
    """For one table's shard on one device. On a GPU they run on the current stream."""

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
        self._layout, self._device = layout, device
        self._native = back_ends.kernels_for(device, "a table")
        slots = zip(layout.rows, layout.starts(rank), layout.owners, initializers, strict=False)
        packed = b"".join(_SLOT.pack(*slot, each.is_normal, each.centre, each.spread) for *slot, each in slots)
        self._slots = torch.frombuffer(bytearray(packed), dtype=torch.int64).to(device, copy=True)
        self._table = self._slots.data_ptr(), len(layout.rows), layout.ranks, rank, layout.hashed, padded, seed % 2**64
        self._unread = self._slots.new_zeros(())
        self._place = functools.partial(back_ends.place, device)
        self.empty: Callable[..., torch.Tensor] = (
            buffers.empty if self._slots.is_cpu else functools.partial(_empty_on, device)
        )

    def locate(self, keys: Keys, directory: torch.Tensor | None, *, bad: int = 0) -> torch.Tensor:
        """Gives the index."""
        index, bad = self.empty(keys.values.numel(), dtype=torch.int64), bad or self._unread.data_ptr()
        self._native.locate(self._place(), self._table, _entries(directory), _keys(keys), index.data_ptr(), bad)
        return index

    def locate_checking(self, keys: Keys) -> tuple[torch.Tensor, int]:
        """For a fixed table. Also gives what `Groups.bad` holds, for which the host waits on a GPU."""
        if self._slots.is_cpu:
            here = ctypes.c_int64(NONE_BAD)
            return self.locate(keys, None, bad=ctypes.addressof(here)), here.value
        there = self._slots.new_full((), NONE_BAD)
        return self.locate(keys, None, bad=there.data_ptr()), int(there)

    def initialise(self, keys: Keys, targets: torch.Tensor, out: torch.Tensor) -> None:
        self._native.initialise(self._place(), self._table, _keys(keys), targets.data_ptr(), _matrix(out))

    def insert(self, directory: torch.Tensor, added: torch.Tensor) -> None:
        self._native.insert(self._place(), _entries(directory), _entries(added))

    def group(self, keys: Keys, *, with_index: bool) -> Groups:
        """On a GPU the host waits once, for the counts."""
        count, segments = len(keys.values), (self._layout.ranks + 1) * len(self._layout.rows)
        if count >= 2**31:
            raise ValueError(f"{count:,} keys' gradients reached one rank in one step, but it can take {2**31 - 1:,}")
        distinct, members = self.empty(count, dtype=torch.int64), self.empty(2 * count + 1, dtype=torch.int32)
        index = self.empty(count, dtype=torch.int64) if with_index else None
        offsets, positions = members.split_with_sizes([count + 1, count])
        outputs = distinct.data_ptr(), offsets.data_ptr(), positions.data_ptr()
        if self._native is _native.cpu:
            figures, scratch = np.full(segments + 1, NONE_BAD), self.empty(4 * count)
            at = figures.__array_interface__["data"][0]
            grouped = *outputs, at, _address(index)
            self._native.group(self._place(), self._table, _keys(keys), grouped, scratch.data_ptr(), at + 8 * segments)
        else:
            figures = self._group_by_sorting(keys, segments, outputs, index).cpu().numpy()
        counts = figures[:-1].reshape(self._layout.ranks + 1, -1)
        return Groups(distinct[: int(counts.sum())], counts, offsets, positions, index, int(figures[-1]))

    def sum_bags(
        self, source: torch.Tensor, index: Keys, weights: torch.Tensor | None, out: torch.Tensor
    ) -> torch.Tensor:
        """`index` has a row of `source` in place of each key."""
        self._native.sum_bags(self._place(), _matrix(source), _keys(index), _address(weights), _matrix(out))
        return out

    def sum_groups(
        self,
        source: torch.Tensor,
        groups: Groups,
        *,
        bag: int | torch.Tensor = 1,
        weights: torch.Tensor | None = None,
        scale: float = 1,
        dtype: torch.dtype = torch.float32,
        counted: int | None = None,
    ) -> Sums:
        """A row of `source` stands for `bag` positions, or `bag` has each position's row.

        With `counted`, it also gives the squares, and their total over that many rows.
        """
        values = self.empty(len(groups.keys), source.shape[-1], dtype=dtype)
        squares = None if counted is None else self.empty(len(groups.keys))
        sources = (0, max(bag, 1)) if isinstance(bag, int) else (bag.data_ptr(), 1)
        members = groups.offsets.data_ptr(), groups.positions.data_ptr(), *sources
        given = self._place(), _matrix(source), members, _address(weights), scale, _matrix(values), _address(squares)
        if self._native is _native.cpu:
            return Sums(values, squares, self._native.sum_groups(*given, counted or 0))
        pieces = self.empty(2 * -(-len(groups.positions) // _native.PIECE), source.shape[-1])
        self._native.sum_groups(*given, _matrix(pieces))
        return Sums(values, squares, 0 if squares is None else squares[:counted].sum(dtype=torch.float64).item())

    def update(
        self,
        rule: tuple[Any, ...],
        shard: torch.Tensor,
        state: Sequence[torch.Tensor | None],
        rows: torch.Tensor,
        sums: Sums,
        *,
        everywhere: int = 0,
    ) -> None:
        """With `everywhere`, that many rows of the shard are updated, those not among `rows` by zeros."""
        if everywhere:
            numbers = torch.arange(len(rows), device=self._device)
            rows = self.empty(everywhere, dtype=torch.int64).fill_(NO_ROW).index_copy_(0, rows, numbers)
        gradient = _matrix(sums.values), _address(sums.squares), rows.data_ptr(), everywhere
        given = self._place(), rule, _matrix(shard), tuple(map(_address, state)), gradient
        if self._native is _native.cpu:
            self._native.update(*given)
        else:
            factors = self.empty(len(sums.values), 3)
            self._native.update(*given, factors.data_ptr())

    def _group_by_sorting(
        self, keys: Keys, segment_count: int, outputs: tuple[int, int, int], index: torch.Tensor | None
    ) -> torch.Tensor:
        """Gives the counts, and then the first bad position."""
        count, given = len(keys.values), (self._place(), self._table, _keys(keys))
        segments, heads = self.empty(count, dtype=torch.int32), self.empty(count, dtype=torch.int32)
        sort_keys, figures = self.empty(count, dtype=torch.int64), self._slots.new_zeros(segment_count + 1)
        stride = 0 if self._layout.hashed else max(self._layout.rows)
        bad = figures[-1:].fill_(NONE_BAD)
        self._native.classify(*given, stride, segments.data_ptr(), sort_keys.data_ptr(), bad.data_ptr())
        # A radix sort takes half as long over half the bits.
        order = (sort_keys.int() if 0 < stride * (segment_count + 1) < 2**31 else sort_keys).argsort(stable=True)
        if self._layout.hashed:
            order = order[segments[order].argsort(stable=True)]
        self._native.mark_heads(*given, segments.data_ptr(), order.data_ptr(), heads.data_ptr())
        numbers = heads.cumsum(0, dtype=torch.int32)
        grouped = *outputs, figures.data_ptr(), _address(index)
        self._native.group(*given, segments.data_ptr(), order.data_ptr(), numbers.data_ptr(), grouped)
        return figures


def _empty_on(device: torch.device, *shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device=device)


def _address(tensor: torch.Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _entries(directory: torch.Tensor | None) -> tuple[int, int]:
    return (0, 0) if directory is None else (directory.data_ptr(), len(directory))


def _keys(keys: Keys) -> tuple[int, int, int, int, int]:
    return keys.values.data_ptr(), keys.values.numel(), keys.bags, keys.bag, _address(keys.offsets)


def _matrix(tensor: torch.Tensor) -> tuple[int, int, int, _native.Dtype]:
    dim = tensor.shape[-1]
    return tensor.data_ptr(), tensor.numel() // dim, dim, DTYPES[tensor.dtype]
