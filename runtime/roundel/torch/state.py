"""Gives every rank one rank's model and optimizer."""

import hashlib
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from roundel.comm.errors import HorovodInternalError
from roundel.comm.garbage import uncollected
from roundel.comm.group import Group
from roundel.comm.ops import moves, objects
from roundel.comm.ops.notes import share
from roundel.comm.ops.parts import fuse
from roundel.comm.ops.terms import abridge, describe
from roundel.comm.process_sets import ProcessSet, global_process_set
from roundel.embedding.shard import Shard
from roundel.optim.groups import parameters_of
from roundel.torch.eager import eager
from roundel.torch.optim.combined import Combined
from roundel.torch.optim.sparse import SparseOptimizer
from roundel.torch.outline import rebuild, take_apart
from roundel.torch.table_handle import TableHandle

_BROADCAST_BYTES = 64 << 20


@eager
def broadcast_parameters(
    params: Mapping[str, Any] | Iterable[Any], root_rank: int, process_set: ProcessSet = global_process_set
) -> None:
    """Overwrites a state dict's tensors, or named parameters, with the root's. Shards are left alone."""
    items = params.items() if isinstance(params, Mapping) else params
    tensors = {}
    for position, item in enumerate(items):
        name, value = item if isinstance(item, tuple) else (position, item)
        if isinstance(value, torch.Tensor) and not isinstance(value, TableHandle):
            tensors[name, position] = value
        elif not isinstance(value, Shard | TableHandle):
            raise ValueError(f"broadcast_parameters: {name!r} is a {type(value).__name__}, not a tensor")
    keys, group = sorted(tensors), process_set.group()
    share(None, kind="broadcast_parameters", group=group, names=abridge([name for name, _ in keys]))
    _broadcast(group, [tensors[key] for key in keys], root_rank, "parameters")


@eager
@uncollected()
def broadcast_optimizer_state(
    optimizer: torch.optim.Optimizer,
    root_rank: int,
    model: torch.nn.Module | None = None,
    process_set: ProcessSet = global_process_set,
) -> None:
    """Gives every rank the root's state and hyperparameters, whether or not any rank has taken a step.

    A table's optimizer keeps its shards. Horovod needs `model` for sparse gradients; here it is not used.
    """
    if isinstance(optimizer, Combined):
        for each in optimizer.optimizers:
            broadcast_optimizer_state(each, root_rank, model, process_set)
        return
    group = process_set.group()
    root = moves.locate_root(group, root_rank)
    is_root, parameters, own = group.index == root, parameters_of(optimizer), optimizer.state_dict()
    kept = {"state": own.pop("state")} if isinstance(optimizer, SparseOptimizer) else {}
    outline, tensors, digest, failure = None, list[torch.Tensor](), None, None
    try:
        if is_root or _loads_plainly(optimizer):
            outline, tensors = take_apart(own)
            digest = hashlib.sha256(outline).hexdigest() if is_root or _are_apart([*parameters, *tensors]) else None
    except Exception as error:  # It matters only on the root, and then every rank must hear of it.
        failure = error
    sizes = abridge([[list(each.shape) for each in options["params"]] for options in optimizer.param_groups])
    terms = {"optimizer": type(optimizer).__name__, "parameters": sizes, "root": int(root_rank)}
    said = share([digest, str(failure)[:500]], kind="broadcast_optimizer_state", group=group, joinable=False, **terms)
    if said[root][0] is None:
        message = f"broadcast_optimizer_state: rank {root_rank} could not pickle its state: {said[root][1]}"
        raise HorovodInternalError(message) from failure
    if any(theirs != said[root][0] for theirs, _ in said):
        outline = objects.broadcast_object(group, outline, root_rank, name="optimizer state")
    if digest == said[root][0]:  # Only the values can differ, and they need no second home.
        _broadcast(group, tensors, root_rank, "optimizer state")
        if not is_root:  # As a load would. A subclass may derive something from its state here.
            optimizer.__setstate__({"state": optimizer.state, "param_groups": optimizer.param_groups})
        return
    assert outline
    received, tensors = rebuild(outline, next((each.device for each in parameters if each.is_cuda), "cuda"))
    _broadcast(group, tensors, root_rank, "optimizer state")
    groups = optimizer.param_groups  # The script may hold them, and `load_state_dict` makes new ones.
    optimizer.load_state_dict({**received, **kept})
    for held, loaded in zip(groups, optimizer.param_groups, strict=True):
        held.update(loaded)
    optimizer.param_groups = groups
    _undo_casts(optimizer, parameters, received.get("state", {}))


def _loads_plainly(optimizer: torch.optim.Optimizer) -> bool:
    """Its state dict holds the very tensors that it uses, and loading one would only replace them."""
    methods = (
        getattr(getattr(optimizer, name), "__func__", None) is getattr(torch.optim.Optimizer, name)
        for name in ("state_dict", "load_state_dict")
    )
    hooks = (held for name, held in vars(optimizer).items() if "state_dict" in name and name.endswith("_hooks"))
    return all(methods) and not any(hooks)


def _are_apart(tensors: list[torch.Tensor]) -> bool:
    """Whether each can be overwritten with values of its own."""
    is_expanded = any(0 in each.stride() for each in tensors if not each.is_contiguous())
    return not is_expanded and len(set(map(torch.Tensor.data_ptr, tensors))) == len(tensors)


def _broadcast(group: Group, tensors: list[torch.Tensor], root: int, name: str) -> None:
    describe(tensors)
    for run in fuse(tensors, _BROADCAST_BYTES):
        moves.broadcast(group, run, root, name=name).run()


def _undo_casts(optimizer: torch.optim.Optimizer, parameters: list[torch.Tensor], state: dict[int, Any]) -> None:
    """`load_state_dict` gives state its parameter's dtype and device, which the root's may not have."""
    for position, parameter in enumerate(parameters):
        for key, value in state.get(position, {}).items():
            if isinstance(value, torch.Tensor) and key in optimizer.state[parameter]:
                optimizer.state[parameter][key] = value
