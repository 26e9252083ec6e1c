"""Runs the engine's work, which is on torch tensors, as one TensorFlow operation: eagerly or in a graph."""

import functools
import itertools
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import tensorflow as tf
import torch
from tensorflow.python.eager import record

from roundel.comm.errors import HorovodInternalError, RankLostError
from roundel.comm.ops.collective import Collective
from roundel.comm.transports.interfaces import Tensors
from roundel.tensorflow import order
from roundel.tensorflow.devices import to_tensorflow, to_torch, torch_dtype

NO_XLA = (
    "XLA cannot compile Roundel's collectives or tables. Pass jit_compile=False (or Keras' \"auto\"); functions "
    "called from there, such as the dense layers, can still have jit_compile=True."
)


class Spec(NamedTuple):
    """What is known of a result before it exists."""

    dtype: tf.DType
    shape: Any = None


class MismatchError(tf.errors.FailedPreconditionError, HorovodInternalError):  # type: ignore[misc]
    """The ranks disagreed about a collective."""


class ArgumentError(tf.errors.InvalidArgumentError, ValueError, IndexError):  # type: ignore[misc]
    """A tensor's shape or values were refused."""


def verbatim[F: Callable[..., Any]](function: F) -> F:
    """For what scripts call inside a tf.function, which would otherwise rewrite its source, and all that it calls."""
    return cast(F, tf.autograph.experimental.do_not_convert(function))


def as_tensor(value: Any) -> tf.Tensor:
    tensor = tf.convert_to_tensor(value)
    torch_dtype(tensor.dtype)
    return tensor


def cross(
    work: Callable[[Tensors], Tensors], inputs: Sequence[tf.Tensor], results: Sequence[Spec], *, written: int = 0
) -> list[tf.Tensor]:
    """`work` must not keep its results, and a graph keeps it alive for good.

    It may write only to the first `written` inputs, which then come before its results.
    """
    if tf.executing_eagerly():
        return _call(work, written, *inputs)
    if not tf.inside_function():
        raise RuntimeError("Roundel does not run in TensorFlow 1's graphs and sessions: use tf.function")
    if tf.__internal__.get_enclosing_xla_context() is not None:
        raise ValueError(NO_XLA)
    return order.in_turn(lambda: _operation(work, inputs, results, written))[: len(results)]


def collective(
    prepare: Callable[[Tensors], Collective[Any]],
    inputs: Sequence[tf.Tensor],
    specs: Callable[[], Sequence[Spec]],
    *,
    named: bool,
) -> list[tf.Tensor]:
    """In a graph a named one only starts in its turn, so ranks may have written theirs in different orders."""
    results = () if (is_eager := tf.executing_eagerly()) else specs()
    if not named or is_eager:
        return cross(lambda tensors: prepare(tensors).run(), inputs, results)
    # Waiting on a queue takes none of TensorFlow's threads, of which there may be just one.
    with tf.init_scope(), tf.device("CPU"):
        finished = tf.queue.FIFOQueue(-1, [tf.bool], [[]])
    started: dict[int, Collective[Any]] = {}
    tickets = itertools.count()

    def watch(operation: Collective[Any]) -> None:
        operation.settle()
        finished.enqueue(True)

    def start(tensors: Tensors) -> Tensors:
        operation = started[ticket := next(tickets)] = prepare(tensors).start(at_once=False)
        threading.Thread(target=watch, args=(operation,), name="roundel-watch", daemon=True).start()
        return [torch.tensor(ticket)]

    (ticket,) = cross(start, inputs, [Spec(tf.int64, [])])
    with tf.control_dependencies([ticket]):
        signal = finished.dequeue()
    with tf.control_dependencies([signal]):
        outputs = _operation(lambda given: started.pop(int(given[0])).wait(), [ticket], results)
    order.out_of_turn(signal)
    order.out_of_turn(outputs[0])
    return outputs


def differentiable(
    forward: Callable[[], list[tf.Tensor]],
    backward: Callable[[list[tf.Tensor], list[tf.Tensor]], Sequence[tf.Tensor | None]],
    inputs: Sequence[tf.Tensor],
) -> list[tf.Tensor]:
    """`forward` reads `inputs`. From its results and their gradients, `backward` gives those of the first inputs."""
    if is_unwatched():
        return forward()

    def with_gradient(*_: tf.Tensor) -> tuple[list[tf.Tensor], Callable[..., Any]]:
        results = forward()

        def gradient(*given: Any) -> list[tf.Tensor | None]:
            dense = [None if each is None else tf.convert_to_tensor(each) for each in given]
            found = itertools.zip_longest(inputs, backward(results, dense))
            return [each if is_fractional(tensor) else None for tensor, each in found]

        return results, gradient

    return list(tf.custom_gradient(with_gradient)(*inputs))


def is_unwatched() -> bool:
    """Neither a graph nor a tape will ask for the shape or the gradient of what runs now."""
    return tf.executing_eagerly() and not record.could_possibly_record()


def is_fractional(tensor: tf.Tensor) -> bool:
    return bool(tensor.dtype.is_floating or tensor.dtype.is_complex)


def _operation(
    work: Callable[[Tensors], Tensors], inputs: Sequence[tf.Tensor], results: Sequence[Spec], written: int = 0
) -> list[Any]:
    if not results:  # It needs an output to be waited for by.
        return _operation(lambda tensors: [*work(tensors), torch.empty(0)], inputs, [Spec(tf.float32)])
    outputs = tf.py_function(
        functools.partial(_call, work, written), inputs, [each.dtype for each in results], name="roundel"
    )
    for output, spec in zip(outputs, results, strict=True):
        output.set_shape(spec.shape)
    return list(outputs)


def _call(work: Callable[[Tensors], Tensors], written: int, *inputs: tf.Tensor) -> list[tf.Tensor]:
    try:
        return [*inputs[:written], *to_tensorflow(work(to_torch(inputs)))]
    except (RankLostError, tf.errors.OpError):
        raise
    except HorovodInternalError as error:
        raise MismatchError(None, None, str(error)) from None
    except (ValueError, IndexError) as error:
        raise ArgumentError(None, None, str(error)) from None
