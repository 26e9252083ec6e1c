"""Collectives with Horovod's signatures and gradients."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from roundel.comm import collectives
from roundel.comm.collectives import Collective, ReduceOp
from roundel.comm.engine import placement
from roundel.embedding.shard import Shard
from roundel.torch.handle import TableHandle

_BROADCAST_BYTES = 64 << 20


@dataclass(frozen=True)
class Handle:
    """An asynchronous collective. Pass it to `poll` and `synchronize`."""

    collective: Collective
    output: torch.Tensor


def _choose(average: bool | None, op: ReduceOp | None) -> ReduceOp:
    if op is None:
        if isinstance(average, ReduceOp):
            raise TypeError(f"the second argument is `average`; write op={average.name}")
        return ReduceOp.Average if average is None or average else ReduceOp.Sum
    if average is not None:
        raise ValueError("give either op or average, not both")
    if not isinstance(op, ReduceOp):
        raise TypeError(f"op must be roundel's Average, Sum, Min, Max or Product, not {op!r}")
    return op


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().clone() if isinstance(tensor, torch.Tensor) else tensor  # The collective will refuse it.


def allreduce(
    tensor: torch.Tensor, average: bool | None = None, name: str | None = None, *, op: ReduceOp | None = None
) -> torch.Tensor:
    """Gives every rank the same reduction of all ranks' tensors: by default their average."""
    output: torch.Tensor
    if getattr(tensor, "requires_grad", False):
        output = _Allreduce.apply(tensor, name, _choose(average, op))
    else:
        output = allreduce_(_copy(tensor), average, name, op=op)
    return output


def allreduce_(
    tensor: torch.Tensor, average: bool | None = None, name: str | None = None, *, op: ReduceOp | None = None
) -> torch.Tensor:
    collectives.allreduce([tensor], _choose(average, op), name=name or "").run()
    return tensor


def allreduce_async(
    tensor: torch.Tensor, average: bool | None = None, name: str | None = None, *, op: ReduceOp | None = None
) -> Handle:
    """Ranks may start named collectives in any order. Unnamed ones pair up in the order of the calls."""
    return allreduce_async_(_copy(tensor), average, name, op=op)


def allreduce_async_(
    tensor: torch.Tensor, average: bool | None = None, name: str | None = None, *, op: ReduceOp | None = None
) -> Handle:
    return Handle(collectives.allreduce([tensor], _choose(average, op), name=name or "").start(), tensor)


def poll(handle: Handle) -> bool:
    """Whether `synchronize` would return at once."""
    return handle.collective.done


def synchronize(handle: Handle) -> torch.Tensor:
    handle.collective.wait()
    return handle.output


def broadcast(tensor: torch.Tensor, root_rank: int, name: str | None = None) -> torch.Tensor:
    """Gives every rank the root's tensor. The others pass one of the same shape and dtype."""
    output: torch.Tensor = _Broadcast.apply(tensor, root_rank, name)
    return output


def broadcast_(tensor: torch.Tensor, root_rank: int, name: str | None = None) -> torch.Tensor:
    collectives.broadcast([tensor], root_rank, name=name or "").run()
    return tensor


def barrier() -> None:
    collectives.share(None, kind="barrier")


def broadcast_parameters(params: Mapping[str, Any] | Iterable[Any], root_rank: int) -> None:
    """Overwrites a state dict's tensors, or named parameters, with the root's. Shards are left alone."""
    items = params.items() if isinstance(params, Mapping) else params
    tensors = {}
    for position, item in enumerate(items):
        name, value = item if isinstance(item, tuple) else (position, item)
        if isinstance(value, torch.Tensor) and not isinstance(value, TableHandle):
            tensors[name] = value
        elif not isinstance(value, Shard | TableHandle):
            raise ValueError(f"broadcast_parameters: {name!r} is a {type(value).__name__}, not a tensor")
    names = sorted(tensors)
    collectives.share(None, kind="broadcast_parameters", names=collectives.abridge(names))
    for run in collectives.fuse((tensors[name] for name in names), _BROADCAST_BYTES):
        collectives.broadcast(run, root_rank, name="parameters").run()


class _Allreduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, name: str | None, op: ReduceOp) -> torch.Tensor:
        ctx.name, ctx.op = name, op
        return allreduce_(_copy(tensor), name=name, op=op)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        if ctx.op not in (ReduceOp.Average, ReduceOp.Sum):
            raise NotImplementedError(f"allreduce has a gradient for Average and Sum, not for {ctx.op.name}")
        return allreduce(gradient, name=ctx.name and f"{ctx.name} gradient", op=ctx.op), None, None


class _Broadcast(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, root_rank: int, name: str | None) -> torch.Tensor:
        ctx.name, ctx.root_rank = name, root_rank
        return broadcast_(_copy(tensor), root_rank, name)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        mean = allreduce(gradient, name=ctx.name and f"{ctx.name} gradient")
        return mean if placement().rank == ctx.root_rank else torch.zeros_like(mean), None, None
