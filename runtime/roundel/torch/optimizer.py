"""Horovod's DistributedOptimizer."""

import contextlib
from collections.abc import Iterable
from typing import Any, TypeVar

import torch

from roundel.torch.optim import SparseOptimizer, refuse_tables
from roundel.torch.reducer import Reducer

OptimizerT = TypeVar("OptimizerT", bound=torch.optim.Optimizer)


def DistributedOptimizer(
    optimizer: OptimizerT,
    named_parameters: Iterable[tuple[str, torch.Tensor]] | None = None,
    *,
    backward_passes_per_step: int = 1,
) -> OptimizerT:
    """Makes `optimizer` average its gradients over the ranks, and returns it with its state intact.

    Gradients travel in fused buckets while backward is still running, and are averaged when it returns. With
    `backward_passes_per_step` above 1, earlier passes only accumulate. `named_parameters` names tensors in errors.
    """
    if isinstance(optimizer, SparseOptimizer):
        return optimizer  # A table's gradient is averaged on its way to the rows' owners.
    if isinstance(optimizer, torch.optim.LBFGS):
        raise ValueError("LBFGS decides from each rank's own loss, so the ranks would drift apart")
    if hasattr(optimizer, "skip_synchronize"):
        raise ValueError("this optimizer is already distributed")
    if backward_passes_per_step < 1:
        raise ValueError(f"backward_passes_per_step is {backward_passes_per_step}, but it must be 1 or more")
    refuse_tables(optimizer)
    names = {id(parameter): name for name, parameter in named_parameters or ()}
    reducer = Reducer(optimizer, names, passes_per_step=backward_passes_per_step)

    def before_step(_: torch.optim.Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        if closure is None:
            reducer.begin_step()
            return None

        def closure_then_begin() -> Any:
            loss = closure()
            reducer.begin_step()
            return loss

        return args[:1], {**kwargs, "closure": closure_then_begin}

    optimizer.register_step_pre_hook(before_step)
    vars(optimizer).update(
        synchronize=reducer.synchronize,
        skip_synchronize=contextlib.nullcontext,  # A step never averages the same gradients twice.
        __deepcopy__=_refuse_copy,
    )
    return optimizer


def _refuse_copy(memo: object) -> None:
    raise TypeError(
        "a copy of a DistributedOptimizer would stop averaging. Make another, and load this one's state_dict"
    )
