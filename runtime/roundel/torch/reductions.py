"""Allreduce and reducescatter, with Horovod's signatures.

A name ending in `_` works in place. The asynchronous forms that do not work in place first copy their input.
"""

from collections.abc import Callable, Iterable
from operator import index

import torch

from roundel.comm.arguments import choose_reduction, label
from roundel.comm.compression import AnyCompressor, NoneCompressor, compress_all, fold_in
from roundel.comm.group import Group
from roundel.comm.ops import reductions, sparse
from roundel.comm.ops.arithmetic import ReduceOp, Reduction
from roundel.comm.ops.collective import Collective
from roundel.comm.process_sets import ProcessSet, global_process_set
from roundel.comm.transports.interfaces import Tensors
from roundel.torch import gradients
from roundel.torch.arguments import as_list, copies, first, separate
from roundel.torch.eager import eager
from roundel.torch.handles import Handle


@eager
def allreduce(
    tensor: torch.Tensor,
    average: bool | None = None,
    name: str | None = None,
    compression: AnyCompressor = NoneCompressor,
    op: ReduceOp | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    *,
    priority: int = 0,
) -> torch.Tensor:
    """Gives every rank the same reduction of all ranks' tensors: by default their average."""
    how = choose_reduction(average, op, prescale_factor, postscale_factor)
    return _blocking(gradients.allreduce, [tensor], how, compression, process_set, name, priority)[0]


@eager
def allreduce_(
    tensor: torch.Tensor,
    average: bool | None = None,
    name: str | None = None,
    op: ReduceOp | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    *,
    priority: int = 0,
) -> torch.Tensor:
    how = choose_reduction(average, op, prescale_factor, postscale_factor)
    reductions.allreduce_one(process_set.group(), tensor, how, label(name), index(priority)).run()
    return tensor


@eager
def allreduce_async(
    tensor: torch.Tensor,
    average: bool | None = None,
    name: str | None = None,
    op: ReduceOp | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    *,
    priority: int = 0,
) -> Handle:
    """Ranks may start named collectives in any order. Unnamed ones pair up in the order of the calls."""
    how = choose_reduction(average, op, prescale_factor, postscale_factor)
    return Handle(reductions.allreduce_one(process_set.group(), copies([tensor])[0], how, label(name), index(priority)))


@eager
def allreduce_async_(
    tensor: torch.Tensor,
    average: bool | None = None,
    name: str | None = None,
    op: ReduceOp | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    *,
    priority: int = 0,
) -> Handle:
    how = choose_reduction(average, op, prescale_factor, postscale_factor)
    return Handle(reductions.allreduce_one(process_set.group(), tensor, how, label(name), index(priority)))


@eager
def grouped_allreduce(
    tensors: Iterable[torch.Tensor],
    average: bool | None = None,
    name: str | None = None,
    compression: AnyCompressor = NoneCompressor,
    op: ReduceOp | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    *,
    priority: int = 0,
) -> list[torch.Tensor]:
    """Reduces the tensors as one collective. Their dtypes may differ."""
    how = choose_reduction(average, op, prescale_factor, postscale_factor)
    return list(_blocking(gradients.allreduce, as_list(tensors), how, compression, process_set, name, priority))


@eager
def grouped_allreduce_(
    tensors: Iterable[torch.Tensor],
    average: bool | None = None,
    name: str | None = None,
    op: ReduceOp | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    *,
    priority: int = 0,
) -> list[torch.Tensor]:
    how = choose_reduction(average, op, prescale_factor, postscale_factor)
    return list(_in_place(separate(as_list(tensors)), how, process_set, name, priority).run())


@eager
def grouped_allreduce_async(
    tensors: Iterable[torch.Tensor],
    average: bool | None = None,
    name: str | None = None,
    op: ReduceOp | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    *,
    priority: int = 0,
) -> Handle:
    how = choose_reduction(average, op, prescale_factor, postscale_factor)
    return Handle(_in_place(copies(as_list(tensors)), how, process_set, name, priority))


@eager
def grouped_allreduce_async_(
    tensors: Iterable[torch.Tensor],
    average: bool | None = None,
    name: str | None = None,
    op: ReduceOp | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    *,
    priority: int = 0,
) -> Handle:
    how = choose_reduction(average, op, prescale_factor, postscale_factor)
    return Handle(_in_place(separate(as_list(tensors)), how, process_set, name, priority))


@eager
def sparse_allreduce_async(
    tensor: torch.Tensor, name: str | None, op: ReduceOp, process_set: ProcessSet = global_process_set
) -> Handle:
    """Call the handle for the result, a sparse tensor that is not coalesced."""
    op = choose_reduction(None, op, 1, 1).op
    return Handle(sparse.sparse_allreduce(process_set.group(), tensor, op, name=label(name)))


@eager
def reducescatter(
    tensor: torch.Tensor,
    name: str | None = None,
    compression: AnyCompressor = NoneCompressor,
    op: ReduceOp = ReduceOp.Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    *,
    priority: int = 0,
) -> torch.Tensor:
    """Gives each rank its run of the reduction's rows. The first ranks get one more if they do not divide evenly."""
    how = choose_reduction(None, op, prescale_factor, postscale_factor)
    return _blocking(gradients.reducescatter, [tensor], how, compression, process_set, name, priority)[0]


@eager
def reducescatter_async(
    tensor: torch.Tensor,
    name: str | None = None,
    op: ReduceOp = ReduceOp.Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    *,
    priority: int = 0,
) -> Handle:
    how = choose_reduction(None, op, prescale_factor, postscale_factor)
    return Handle(_scatter_copies([tensor], how, process_set, name, priority).then(first))


@eager
def grouped_reducescatter(
    tensors: Iterable[torch.Tensor],
    name: str | None = None,
    compression: AnyCompressor = NoneCompressor,
    op: ReduceOp = ReduceOp.Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    *,
    priority: int = 0,
) -> list[torch.Tensor]:
    how = choose_reduction(None, op, prescale_factor, postscale_factor)
    return list(_blocking(gradients.reducescatter, as_list(tensors), how, compression, process_set, name, priority))


@eager
def grouped_reducescatter_async(
    tensors: Iterable[torch.Tensor],
    name: str | None = None,
    op: ReduceOp = ReduceOp.Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    *,
    priority: int = 0,
) -> Handle:
    how = choose_reduction(None, op, prescale_factor, postscale_factor)
    return Handle(_scatter_copies(as_list(tensors), how, process_set, name, priority))


def _blocking(
    collective: Callable[[Group, Tensors, Reduction, str, int], Tensors],
    tensors: Tensors,
    how: Reduction,
    compression: AnyCompressor,
    process_set: ProcessSet,
    name: str | None,
    priority: int,
) -> Tensors:
    compressor, how = fold_in(compression, how)
    if compressor is None:
        return collective(process_set.group(), tensors, how, label(name), index(priority))
    compressed, restore = compress_all(compressor, tensors)
    return restore(collective(process_set.group(), compressed, how, label(name), index(priority)))


def _in_place(
    tensors: Tensors, how: Reduction, process_set: ProcessSet, name: str | None, priority: int
) -> Collective[Tensors]:
    return reductions.allreduce(
        process_set.group(), tensors, how, in_place=True, name=label(name), priority=index(priority)
    )


def _scatter_copies(
    tensors: Tensors, how: Reduction, process_set: ProcessSet, name: str | None, priority: int
) -> Collective[Tensors]:
    return reductions.reducescatter(
        process_set.group(), copies(tensors), how, name=label(name), priority=index(priority)
    )
