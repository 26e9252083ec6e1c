"""Adaptive summation: what is orthogonal in two vectors is added, and what is parallel is averaged."""

import itertools
import sys

import numpy as np
import torch

from roundel import _native
from roundel._native import Combine
from roundel.comm import buffers
from roundel.comm.group import Group
from roundel.comm.transports.interfaces import Transport, complete
from roundel.comm.transports.packing import DTYPES

_NEGLIGIBLE = sys.float_info.min**0.5


def adasum(group: Group, transport: Transport, sent: torch.Tensor, received: torch.Tensor, counts: list[int]) -> None:
    """For each of the tensors that the flat `sent` holds. Neighbours combine first, and an odd one out waits a turn.

    Each rank works on one slice of every rank's values, so only the dot products are traded between levels. GPUs of
    one pod are averaged first, as in Horovod.
    """
    least, more = divmod(sent.numel(), group.size)
    widths = [least + (rank < more) for rank in range(group.size)]
    first, width = sum(widths[: group.index]), widths[group.index]
    rows = buffers.empty_for(sent, group.size, width)
    transport.alltoall(sent, widths, rows.view(-1), [width] * group.size)
    if rows.itemsize < 4:
        rows = rows.float()
    if sent.is_cuda:
        rows = rows.unflatten(0, (-1, group.pod_size)).mean(1)
    bounds = [min(max(at - first, 0), width) for at in itertools.accumulate(counts, initial=0)]
    lengths = [end - start for start, end in itertools.pairwise(bounds)]
    level = rows.unbind()
    while len(level) > 1:
        pairs = list(zip(level[::2], level[1::2], strict=False))
        dots = (products_in_torch if sent.is_cuda else products_on_cpu)(pairs, bounds)
        complete(transport.allreduce([dots], [dots], Combine.sum, 1))
        for pair, of_tensors in zip(pairs, dots.tolist(), strict=True):
            parts = (each.split_with_sizes(lengths) for each in pair)
            for a, b, length, (a_square, cross, b_square) in zip(*parts, lengths, of_tensors, strict=True):
                if length:
                    a.mul_(_weight(cross, a_square)).add_(b, alpha=_weight(cross, b_square))
        level = level[::2]
    shares = received.split_with_sizes(widths)
    transport.allgather([level[0].to(received.dtype)], [[share] for share in shares])


def products_on_cpu(pairs: list[tuple[torch.Tensor, torch.Tensor]], bounds: list[int]) -> torch.Tensor:
    """In float64, for each pair and each run between two bounds: a.a, a.b and b.b."""
    found = [_native.dot_products(DTYPES[a.dtype], a.data_ptr(), b.data_ptr(), bounds) for a, b in pairs]
    return torch.from_numpy(np.array(found))


def products_in_torch(pairs: list[tuple[torch.Tensor, torch.Tensor]], bounds: list[int]) -> torch.Tensor:
    dots = pairs[0][0].new_zeros(len(pairs), len(bounds) - 1, 3, dtype=torch.float64)
    for (pair, both), (run, (start, end)) in itertools.product(enumerate(pairs), enumerate(itertools.pairwise(bounds))):
        if start < end:
            a, b = (each[start:end].double() for each in both)
            dots[pair, run] = torch.stack([a @ a, a @ b, b @ b])
    return dots


def _weight(cross: float, square: float) -> float:
    """It is held within float32's range."""
    return 1 if square < _NEGLIGIBLE else min(max(1 - cross / square / 2, -1e38), 1e38)
