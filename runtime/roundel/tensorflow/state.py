"""Gives every rank one rank's variables or objects."""

from collections.abc import Callable, Iterable
from typing import Any

import tensorflow as tf

from roundel.comm.arguments import label
from roundel.comm.ops import objects
from roundel.comm.ops.notes import share
from roundel.comm.process_sets import ProcessSet, global_process_set
from roundel.comm.transports.interfaces import Tensors
from roundel.tensorflow import primitives
from roundel.tensorflow.bridge import as_tensor, cross, verbatim
from roundel.tensorflow.table_handle import table_of

_BROADCAST_BYTES = 64 << 20  # A rank needs a second copy of what it receives.


@verbatim
def broadcast_variables(
    variables: Iterable[Any], root_rank: int, process_set: ProcessSet = global_process_set, inplace: bool = False
) -> None:
    """Overwrites the variables with the root's. Tables are left alone, and `inplace` makes no difference."""
    broadcast_(variables, root_rank, process_set=process_set)


@verbatim
def broadcast_(
    variables: Iterable[Any], root_rank: int, name: str | None = None, process_set: ProcessSet = global_process_set
) -> list[Any]:
    if hasattr(variables, "assign"):
        raise TypeError("a broadcast in place takes a list of variables, not one variable")
    variables, runs, filled = list(variables), list[list[Any]](), _BROADCAST_BYTES
    for variable in variables:
        if not hasattr(variable, "assign"):
            raise ValueError(f"a broadcast in place takes variables, not a {type(variable).__name__}")
        if table_of(variable) is None:
            if filled >= _BROADCAST_BYTES:
                runs.append([])
                filled = 0
            runs[-1].append(variable)
            filled += (variable.shape.num_elements() or 0) * tf.as_dtype(variable.dtype).size
    count = sum(map(len, runs))

    def agree(_: Tensors) -> Tensors:  # One rank's optimizer may have been built, and another's not.
        share(None, kind="broadcast_variables", group=process_set.group(), variables=count)
        return []

    if not name:
        cross(agree, [], [])
    for run in runs:
        values = primitives.broadcast([as_tensor(each) for each in run], root_rank, process_set, label(name))
        for variable, value in zip(run, values, strict=True):
            variable.assign(value)
    return variables


def broadcast_global_variables(root_rank: int) -> None:
    raise RuntimeError("TensorFlow 2 has no global variables: call broadcast_variables(model.variables, root_rank)")


def broadcast_object(
    obj: Any,
    root_rank: int = 0,
    session: None = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    _check_eager("broadcast_object")
    return objects.broadcast_object(process_set.group(), obj, root_rank, name=label(name))


def broadcast_object_fn(
    root_rank: int = 0, session: None = None, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Callable[[Any], Any]:
    return lambda obj: broadcast_object(obj, root_rank, session, name, process_set)


def allgather_object(
    obj: Any, session: None = None, name: str | None = None, process_set: ProcessSet = global_process_set
) -> list[Any]:
    _check_eager("allgather_object")
    return objects.allgather_object(process_set.group(), obj, name=label(name))


def _check_eager(call: str) -> None:
    if not tf.executing_eagerly():
        raise RuntimeError(f"{call} cannot be in a graph, where it would run only as often as each rank traces it")
