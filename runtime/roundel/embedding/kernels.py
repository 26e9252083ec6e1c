"""The kernels of csrc/embedding/, on tensors. Every tensor here is a contiguous one on the CPU."""

import functools
from dataclasses import dataclass

import torch

from roundel import _native
from roundel.comm import buffers
from roundel.embedding.layout import Layout


@dataclass(frozen=True)
class Groups:
    """Equal addresses, grouped: `distinct[g]` stood at `positions[offsets[g]:offsets[g + 1]]`."""

    distinct: torch.Tensor
    offsets: torch.Tensor
    positions: torch.Tensor


@dataclass(frozen=True)
class Gradient:
    """One row of `values` for each of the distinct, ascending `rows`."""

    rows: torch.Tensor
    values: torch.Tensor
    squares: torch.Tensor  # Each row's sum of squares.
    squared_norm: float


def _matrix(tensor: torch.Tensor) -> tuple[int, int, int]:
    dim = tensor.shape[-1]
    return tensor.data_ptr(), tensor.numel() // dim, dim


@functools.lru_cache(maxsize=1024)
def _arrays(layout: Layout) -> tuple[torch.Tensor, torch.Tensor]:
    return torch.tensor(layout.rows, device="cpu"), torch.tensor(layout.starts, device="cpu")


def initialise(layout: Layout, rank: int, shard: torch.Tensor, *, seed: int, bound: float) -> None:
    rows, starts = _arrays(layout)
    native = rows.data_ptr(), starts.data_ptr(), len(layout.rows), layout.ranks
    _native.initialise(native, rank, seed % 2**64, bound, _matrix(shard), torch.get_num_threads())


def locate(layout: Layout, keys: torch.Tensor) -> tuple[torch.Tensor, int]:
    """Gives the addresses of int64 keys [batch, slots, bag], and the flat position of a bad key, or -1."""
    rows, starts = _arrays(layout)
    batch, slots, bag = keys.shape
    addresses = buffers.empty(keys.numel(), dtype=torch.int64)
    native = rows.data_ptr(), starts.data_ptr(), slots, layout.ranks
    return addresses, _native.locate(native, keys.data_ptr(), batch, bag, addresses.data_ptr(), torch.get_num_threads())


def group(addresses: torch.Tensor, bound: int) -> Groups:
    count = addresses.numel()
    distinct = buffers.empty(count, dtype=torch.int64)
    offsets = buffers.empty(count + 1, dtype=torch.int32)
    positions = buffers.empty(count, dtype=torch.int32)
    scratch = buffers.empty(2 * count, dtype=torch.int64)
    outputs = distinct.data_ptr(), offsets.data_ptr(), positions.data_ptr(), scratch.data_ptr()
    found = _native.group(addresses.data_ptr(), count, bound, *outputs, torch.get_num_threads())
    return Groups(distinct[:found], offsets, positions)


def number_positions(groups: Groups) -> torch.Tensor:
    """For each of the grouped addresses, its place in `groups.distinct`. Padding stays -1."""
    count = groups.positions.numel()
    index = buffers.empty(count, dtype=torch.int64)
    _native.number_positions(
        groups.offsets.data_ptr(), groups.positions.data_ptr(), groups.distinct.numel(), index.data_ptr(), count
    )
    return index


def sum_bags(source: torch.Tensor, index: torch.Tensor, *shape: int, bag: int = 1) -> torch.Tensor:
    """Gives [*shape, dim]: each row is the sum of the rows of `source` that `bag` entries of `index` name."""
    out = buffers.empty(*shape, source.shape[-1])
    _native.sum_bags(_matrix(source), index.data_ptr(), bag, _matrix(out), torch.get_num_threads())
    return out


def sum_groups(source: torch.Tensor, groups: Groups, *, bag: int = 1, scale: float = 1) -> Gradient:
    """Sums the rows of `source` by group. Each row stands for `bag` consecutive positions."""
    count = groups.distinct.numel()
    values, squares = buffers.empty(count, source.shape[-1]), buffers.empty(count)
    members = groups.offsets.data_ptr(), groups.positions.data_ptr()
    squared_norm = _native.sum_groups(
        _matrix(source), *members, bag, scale, _matrix(values), squares.data_ptr(), torch.get_num_threads()
    )
    return Gradient(groups.distinct, values, squares, squared_norm)


def step_sgd(shard: torch.Tensor, gradient: Gradient, *, scale: float, lr: float) -> None:
    rows, values = gradient.rows.data_ptr(), _matrix(gradient.values)
    _native.step_sgd(_matrix(shard), rows, values, scale, lr, torch.get_num_threads())


def step_rowwise_adagrad(
    shard: torch.Tensor, accumulators: torch.Tensor, gradient: Gradient, *, scale: float, lr: float, eps: float
) -> None:
    sparse = gradient.rows.data_ptr(), _matrix(gradient.values), gradient.squares.data_ptr()
    _native.step_rowwise_adagrad(
        _matrix(shard), accumulators.data_ptr(), *sparse, scale, lr, eps, torch.get_num_threads()
    )
