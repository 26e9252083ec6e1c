"""The collectives on lists of dense tensors, with static shapes and Horovod's gradients. See docs/collectives.md."""

from collections.abc import Callable, Sequence

import tensorflow as tf
import torch

from roundel.comm import buffers, engine
from roundel.comm.arguments import check_linear, gradient_of
from roundel.comm.ops import moves, reductions
from roundel.comm.ops.arithmetic import ReduceOp, Reduction
from roundel.comm.ops.collective import Collective, snapshot
from roundel.comm.process_sets import ProcessSet
from roundel.comm.transports.interfaces import Tensors
from roundel.tensorflow.bridge import Spec, collective, differentiable, is_fractional, is_unwatched
from roundel.tensorflow.fusion import is_small

_AVERAGE = Reduction(ReduceOp.Average)

Values = Sequence[tf.Tensor]


def allreduce(tensors: Values, how: Reduction, members: ProcessSet, name: str) -> list[tf.Tensor]:
    def prepare(sent: Tensors) -> Collective[Tensors]:
        return reductions.allreduce(members.group(), sent, how, in_place=False, name=name)

    def backward(_: Values, gradients: Values) -> Values:
        check_linear("allreduce", how)
        return allreduce(_filled(gradients, tensors), how, members, gradient_of(name))

    return _run(prepare, tensors, lambda: list(map(_like, tensors)), name, backward)


def reducescatter(tensors: Values, how: Reduction, members: ProcessSet, name: str) -> list[tf.Tensor]:
    group = members.group()

    def backward(results: Values, gradients: Values) -> Values:
        check_linear("reducescatter", how)
        factor = how.prescale * how.postscale * (group.size if how.op is ReduceOp.Sum else 1)
        return allgather([each * factor for each in _filled(gradients, results)], members, gradient_of(name))

    def share(rows: int | None) -> int | None:
        return None if rows is None else rows // group.size + (group.index < rows % group.size)

    def specs() -> list[Spec]:
        return [with_rows(each, share(each.shape[0] if each.shape.rank else None)) for each in tensors]

    return _run(
        lambda sent: reductions.reducescatter(members.group(), sent, how, name=name), tensors, specs, name, backward
    )


def allgather(tensors: Values, members: ProcessSet, name: str) -> list[tf.Tensor]:
    needs_starts = not is_unwatched()

    def prepare(sent: Tensors) -> Collective[Tensors]:
        group = members.group()
        gather = moves.allgather(group, sent, name=name)

        def with_starts(gathered: Tensors) -> Tensors:
            return [*gathered, torch.tensor([sum(rows[: group.index]) for rows in moves.gathered_rows(gather.notes)])]

        return gather.then(with_starts) if needs_starts else gather

    def backward(results: Values, gradients: Values) -> Values:
        means = allreduce(_filled(gradients[:-1], results[:-1]), _AVERAGE, members, gradient_of(name))
        starts = tf.unstack(results[-1])
        return [
            mean[start : start + tf.shape(mine, tf.int64)[0]]
            for mean, start, mine in zip(means, starts, tensors, strict=True)
        ]

    def specs() -> list[Spec]:
        return [*(with_rows(each, None) for each in tensors), Spec(tf.int64, [len(tensors)])]

    return _run(prepare, tensors, specs, name, backward)[: len(tensors)]


def broadcast(tensors: Values, root: int, members: ProcessSet, name: str) -> list[tf.Tensor]:
    moves.locate_root(members.group(), root)
    is_root = engine.placement().rank == root

    def prepare(sent: Tensors) -> Collective[Tensors]:
        copies = snapshot(sent) if is_root else [buffers.empty_like(each) for each in sent]
        return moves.broadcast(members.group(), copies, root, name=name)

    def send(sent: Tensors) -> Collective[Tensors]:
        return moves.broadcast(members.group(), sent, root, name=name).then(lambda _: [torch.empty(0)])

    def forward() -> list[tf.Tensor]:
        if not is_root or all(is_small(each.shape, each.dtype) for each in tensors):
            return collective(prepare, tensors, lambda: list(map(_like, tensors)), named=bool(name))
        done = collective(send, tensors, lambda: [Spec(tf.float32)], named=bool(name))
        # A tensor never changes, so the root needs no copy. As on other ranks it gets new ones, of unknown value.
        return list(tf.raw_ops.IdentityN(input=[*tensors, *done])[:-1])

    def backward(_: Values, gradients: Values) -> Values:
        means = allreduce(_filled(gradients, tensors), _AVERAGE, members, gradient_of(name))
        return means if is_root else [tf.zeros_like(each) for each in means]

    return differentiable(forward, backward, tensors)


def alltoall(tensor: tf.Tensor, splits: tf.Tensor | None, members: ProcessSet, name: str) -> list[tf.Tensor]:
    """Gives what came, and how many rows from each rank."""

    def prepare(given: Tensors) -> Collective[Tensors]:
        counts = None if splits is None else given[1].reshape(-1).tolist()
        exchange = moves.alltoall(members.group(), given[0], counts, name=name)
        return exchange.then(lambda result: [result[0], torch.tensor(result[1], dtype=torch.int32)])

    def backward(results: Values, gradients: Values) -> Values:
        back, _ = alltoall(_filled(gradients[:1], results[:1])[0], results[1], members, gradient_of(name))
        return [tf.concat([back, tf.zeros_like(tensor[tf.shape(back)[0] :], back.dtype)], 0)]

    def specs() -> list[Spec]:
        return [with_rows(tensor, None), Spec(tf.int32, [members.group().size])]

    return _run(prepare, [tensor] if splits is None else [tensor, splits], specs, name, backward)


def _run(
    prepare: Callable[[Tensors], Collective[Tensors]],
    inputs: Values,
    specs: Callable[[], Sequence[Spec]],
    name: str,
    backward: Callable[[Values, Values], Values],
) -> list[tf.Tensor]:
    return differentiable(lambda: collective(prepare, inputs, specs, named=bool(name)), backward, inputs)


def _like(tensor: tf.Tensor) -> Spec:
    return Spec(tensor.dtype, tensor.shape)


def with_rows(tensor: tf.Tensor, rows: int | None) -> Spec:
    return Spec(tensor.dtype, [rows, *tensor.shape[1:]] if tensor.shape.rank else None)


def _filled(gradients: Values, like: Values) -> Values:
    """Integers have no gradient, but keep their place in a list."""
    return [
        gradient if gradient is not None and is_fractional(tensor) else tf.zeros_like(tensor, tf.float32)
        for gradient, tensor in zip(gradients, like, strict=True)
    ]
