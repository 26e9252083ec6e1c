"""Horovod's DistributedOptimizer."""

import contextlib
import functools
import sys
import traceback
import weakref
from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch

from roundel.comm.arguments import check_passes, predivide
from roundel.comm.codecs import Codec
from roundel.comm.compression import AnyCompressor, NoneCompressor, for_gradients
from roundel.comm.ops.arithmetic import ReduceOp
from roundel.comm.process_sets import ProcessSet, global_process_set
from roundel.optim.groups import parameters_of
from roundel.torch.buckets import Groups, read_groups
from roundel.torch.deltas import DeltaCombiner
from roundel.torch.eager import eager
from roundel.torch.optim.sparse import SparseOptimizer
from roundel.torch.reducer import Options, Reducer
from roundel.torch.table_handle import TableHandle, refuse_tables


def DistributedOptimizer[OptimizerT: torch.optim.Optimizer](
    optimizer: OptimizerT,
    named_parameters: Iterable[tuple[str, torch.Tensor]] | None = None,
    compression: AnyCompressor | Codec = NoneCompressor,
    backward_passes_per_step: int = 1,
    op: ReduceOp = ReduceOp.Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: Groups | None = None,
    sparse_as_dense: bool = False,
    process_set: ProcessSet = global_process_set,
) -> OptimizerT:
    """Makes `optimizer` reduce its gradients over the ranks, and returns it with its state intact.

    Gradients travel in fused buckets, and are reduced when `backward()` returns. With `backward_passes_per_step`
    above 1, earlier passes only accumulate. With `named_parameters`, ranks pair parameters up by name.
    """
    if not isinstance(process_set, ProcessSet):
        raise TypeError(f"process_set takes what add_process_set() gives, not {type(process_set).__name__}")
    process_set.check_added()
    parameters = parameters_of(optimizer)
    has_tables = getattr(optimizer, "takes_tables", False) and any(isinstance(each, TableHandle) for each in parameters)
    if has_tables and (op is not ReduceOp.Average or process_set.process_set_id):
        raise ValueError("a table's gradient is always the average over all ranks: leave op and process_set out")
    if isinstance(optimizer, SparseOptimizer):
        return optimizer  # That happens on its way to the rows' owners.
    if isinstance(optimizer, torch.optim.LBFGS):
        raise ValueError("LBFGS decides from each rank's own loss, so the ranks would drift apart")
    if any(hasattr(each, "skip_synchronize") for each in (optimizer, *getattr(optimizer, "optimizers", ()))):
        raise ValueError("this optimizer is already distributed")
    refuse_tables(optimizer)
    passes = check_passes(backward_passes_per_step)
    how = predivide(op, gradient_predivide_factor)
    compressor, how = for_gradients(compression, how, among_all_ranks=not process_set.process_set_id)
    if how.op is ReduceOp.Product:
        raise ValueError("DistributedOptimizer takes Average, Sum, Adasum, Min or Max, not Product")
    names = _read_names(named_parameters)
    trained = [each for each in parameters if each.requires_grad and not isinstance(each, TableHandle)]
    lists = read_groups(num_groups if groups is None else groups, trained, names)
    options = Options(how, compressor, names, lists, sparse_as_dense, process_set)

    # A rank outside the process set keeps these, and trains alone.
    added: dict[str, Any] = {"synchronize": lambda: None, "skip_synchronize": contextlib.nullcontext}
    added |= {"op": op, "gradient_predivide_factor": gradient_predivide_factor, "process_set": process_set}
    reducer = None
    if process_set.included():
        reducer = (DeltaCombiner if op is ReduceOp.Adasum else Reducer)(optimizer, options, passes_per_step=passes)
        optimizer.register_step_pre_hook(functools.partial(_before_step, reducer))
        optimizer.register_step_post_hook(functools.partial(_after_step, reducer))
        added |= {"synchronize": reducer.synchronize, "skip_synchronize": reducer.skip_synchronize}
    me = weakref.proxy(optimizer)  # With no cycle, a dropped optimizer frees its state at once.
    add_group = weakref.WeakMethod(optimizer.add_param_group)

    def set_backward_passes_per_step(passes: int) -> None:
        me.backward_passes_per_step = check_passes(passes)
        if reducer:
            reducer.passes_per_step = passes

    def add_param_group(param_group: dict[str, Any]) -> None:
        add_group()(param_group)  # type: ignore[misc]
        if reducer:
            reducer.adopt_parameters()

    vars(optimizer).update(
        added,
        backward_passes_per_step=passes,
        set_backward_passes_per_step=set_backward_passes_per_step,
        add_param_group=add_param_group,
        __deepcopy__=_refuse_copy,
    )
    return optimizer


def _is_nested(optimizer: torch.optim.Optimizer) -> bool:
    """torch runs the hooks again when a subclass calls `super().step()`."""
    if not any(getattr(vars(base).get("step"), "hooked", False) for base in type(optimizer).__mro__[1:]):
        return False
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()) if frame.f_code.co_name == "wrapper")
    return sum(frame.f_locals.get("self") is optimizer for frame in frames) > 1


@eager
def _after_step(reducer: Reducer, optimizer: torch.optim.Optimizer, *_: object) -> None:
    if not _is_nested(optimizer):
        reducer.end_step()


@eager
def _before_step(
    reducer: Reducer, optimizer: torch.optim.Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    if _is_nested(optimizer):
        return None
    closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
    if closure is None:
        reducer.begin_step()
        return None

    @eager
    def closure_then_begin() -> Any:
        loss = closure()
        reducer.begin_step()
        return loss

    return args[:1], {**kwargs, "closure": closure_then_begin}


def _read_names(named_parameters: Iterable[tuple[str, torch.Tensor]] | None) -> dict[int, str]:
    """A name that repeats, as when two models' are chained, is told apart by how often it has come."""
    names, seen = {}, Counter[str]()
    for pair in () if named_parameters is None else named_parameters:
        if not isinstance(pair, tuple | list):
            raise ValueError("named_parameters takes (name, parameter) pairs, as model.named_parameters() gives")
        name, parameter = pair
        seen[name] += 1
        names[id(parameter)] = str(name) if seen[name] == 1 else f"{name} #{seen[name]}"
    return names


def _refuse_copy(memo: object) -> None:
    raise TypeError(
        "a copy of a DistributedOptimizer would stop averaging. Make another, and load this one's state_dict"
    )
