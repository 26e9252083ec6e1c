"""Allreduce and reducescatter."""

import functools
import json
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from roundel._native import Combine
from roundel.comm import buffers
from roundel.comm.group import Group
from roundel.comm.matching import Announcement
from roundel.comm.operation import Operation, Steps
from roundel.comm.ops import arithmetic, parts
from roundel.comm.ops.adasum import adasum
from roundel.comm.ops.arithmetic import Arithmetic, ReduceOp, Reduction
from roundel.comm.ops.collective import Collective, note_written, readable
from roundel.comm.ops.parts import Part
from roundel.comm.ops.terms import Description, describe, name_dtype, tensor_terms
from roundel.comm.transports.interfaces import Finish, Tensors, Transport, complete
from roundel.comm.transports.packing import flatten

_SMALL_BYTES = 64 << 10
_GIVE_WRITTEN = (lambda tensors: note_written(tensors)[0],)


class _Plan(NamedTuple):
    announcement: Announcement
    parts: list[Part]
    arithmetic: dict[torch.dtype, Arithmetic]
    shortcut: Arithmetic | None  # When one call of the transport does it all.
    kinship: tuple[torch.dtype, Combine, float] | None  # When that call is small, and on the CPU.


class _Work(NamedTuple):
    group: Group
    plan: _Plan
    how: Reduction
    sent: Tensors
    received: Tensors
    is_absent: bool  # This rank has joined.


class _Direct(Collective[Tensors]):
    """One call of the CPU's transport, in place."""

    __slots__ = ()

    def __init__(self, group: Group, plan: _Plan, rules: Arithmetic, tensors: Tensors) -> None:
        Operation.__init__(self, plan.announcement, functools.partial(_move_whole, rules, tensors, tensors, group.cpu))
        self._sequencer, self._after = group.sequencer, _GIVE_WRITTEN
        self.kin = plan.kinship and (plan.kinship, tensors, tensors)


def allreduce(
    group: Group, tensors: Tensors, how: Reduction, *, in_place: bool, name: str = "", priority: int = 0
) -> Collective[Tensors]:
    """Tensors that are reduced in place must not overlap."""
    descriptions = describe(tensors)
    plan = _plan("allreduce", name, how, priority, descriptions, group.size, group.pod_size)
    sent = readable(tensors)
    if not in_place and (sent is tensors or all(tensor.is_contiguous() for tensor in tensors)):
        return _allreduce(group, plan, how, sent, [buffers.empty_like(tensor) for tensor in sent])
    if in_place:
        return _allreduce(group, plan, how, sent, sent).into(sent, tensors)
    results = [torch.empty_like(tensor) for tensor in tensors]  # They keep a layout such as channels_last.
    return _allreduce(group, plan, how, sent, written := readable(results)).into(written, results)


def allreduce_one(group: Group, tensor: torch.Tensor, how: Reduction, name: str, priority: int) -> Collective[Any]:
    """In place, and gives the tensor. A small one is mostly Python, so this commonest of calls has a shorter way."""
    tensors = [tensor]
    plan = _plan("allreduce", name, how, priority, describe(tensors), group.size, group.pod_size)
    if plan.shortcut and tensor.is_cpu and tensor.is_contiguous() and not tensor.requires_grad:
        return _Direct(group, plan, plan.shortcut, tensors)
    return allreduce(group, tensors, how, in_place=True, name=name, priority=priority).then(operator.itemgetter(0))


def stand_in(group: Group, announcement: Announcement, device: torch.device) -> Collective[Tensors]:
    """Takes part in the other ranks' allreduce, and changes nothing but the divisor of an average."""
    (op, prescale, postscale, wire), sizes = json.loads(announcement.note)
    how = Reduction(ReduceOp[op], prescale, postscale, getattr(torch, wire, None))
    tensors = [torch.zeros(count, dtype=getattr(torch, dtype), device=device) for dtype, count in sizes]
    plan = _plan("allreduce", announcement.name, how, 0, describe(tensors), group.size, group.pod_size)
    return _allreduce(group, plan._replace(shortcut=None, kinship=None), how, tensors, tensors, is_absent=True)


def reducescatter(
    group: Group, tensors: Tensors, how: Reduction, *, name: str = "", priority: int = 0
) -> Collective[Tensors]:
    """Each rank gets a run of each reduction's rows. The first ranks get one more if they do not divide evenly."""
    if how.op is ReduceOp.Adasum:
        raise ValueError("reducescatter does not take Adasum")
    plan = _plan("reducescatter", name, how, priority, describe(tensors), group.size, group.pod_size)
    tensors = readable(tensors)
    shares = list(zip(*[tensor.tensor_split(group.size) for tensor in tensors], strict=True))
    results = [buffers.empty_like(share) for share in shares[group.index]]

    def move(transport: Transport, _: list[str]) -> Tensors:
        for part in plan.parts:
            sent, received = [parts.select(share, part) for share in shares], parts.select(results, part)
            rules = plan.arithmetic[received[0].dtype]
            if rules.is_direct:
                transport.reducescatter(sent, received, rules.combine, rules.scale)
            else:
                sent = [[rules.encode(share)] for share in sent]
                transport.reducescatter(sent, sent[group.index], rules.combine, rules.scale)
                rules.decode(sent[group.index][0], received)
        return results

    return Collective(group, plan.announcement, [*tensors, *results], move)


def _allreduce(
    group: Group, plan: _Plan, how: Reduction, sent: Tensors, received: Tensors, is_absent: bool = False
) -> Collective[Tensors]:
    move: Callable[[Transport, list[str]], Any]
    if plan.shortcut:
        move = functools.partial(_move_whole, plan.shortcut, sent, received)
    else:
        move = functools.partial(_move_parts, _Work(group, plan, how, sent, received, is_absent))
    collective: Collective[Tensors] = Collective(
        group, plan.announcement, sent if received is sent else [*sent, *received], move
    )
    collective.kin = plan.kinship and (plan.kinship, sent, received)
    return collective


def _move_whole(rules: Arithmetic, sent: Tensors, received: Tensors, transport: Transport, _: list[str]) -> Tensors:
    if finish := transport.allreduce(sent, received, rules.combine, rules.scale):
        finish()
    return received


def _move_parts(work: _Work, transport: Transport, _: list[str]) -> Tensors | Steps[Tensors]:
    begin = functools.partial(_begin, work, transport)
    return parts.move(work.plan.parts, begin, work.received, in_steps=not work.sent[0].is_cuda)


def _begin(work: _Work, transport: Transport, part: Part) -> Finish:
    group, plan, how, all_sent, all_received, is_absent = work
    sent = parts.select(all_sent, part)
    received = sent if all_received is all_sent else parts.select(all_received, part)
    rules = plan.arithmetic[sent[0].dtype]
    if how.op is ReduceOp.Adasum:
        counts = [tensor.numel() for tensor in sent]
        if rules.is_direct and len(sent) == 1:
            adasum(group, transport, flatten(sent[0]), flatten(received[0]), counts)
        else:
            adasum(group, transport, flat := rules.encode(sent), flat, counts)
            rules.decode(flat, received)
        return None
    staged = sent if rules.is_direct else [rules.encode(sent)]
    for tensor in staged if is_absent else ():
        tensor.fill_(rules.neutral(tensor.dtype))
    if rules.is_direct:
        return transport.allreduce(sent, received, rules.combine, rules.scale)
    crossing = transport.allreduce(staged, staged, rules.combine, rules.scale)

    def finish() -> None:
        complete(crossing)
        with torch.inference_mode():  # The part may have been begun in that mode, on another thread.
            rules.decode(staged[0], received)

    return finish


@functools.lru_cache(maxsize=32768)
def _plan(
    kind: str, name: str, how: Reduction, priority: int, tensors: tuple[Description, ...], ranks: int, pod_size: int
) -> _Plan:
    """Names may be new at every step, and then only this part is done again."""
    plan = _plan_unnamed(kind, how, tensors, ranks, pod_size)
    said = plan.announcement
    return _Plan(Announcement(name, said.terms, said.note, priority, said.joinable, said.bulk), *plan[1:])


@functools.lru_cache(maxsize=4096)
def _plan_unnamed(kind: str, how: Reduction, tensors: tuple[Description, ...], ranks: int, pod_size: int) -> _Plan:
    is_allreduce = kind == "allreduce"
    settings = [how.op.name, float(how.prescale), float(how.postscale), name_dtype(how.wire)]
    terms = {
        **tensor_terms(kind, tensors, by_rows=not is_allreduce),
        **dict(zip(("op", "prescale_factor", "postscale_factor", "compression"), settings, strict=True)),
    }
    sizes, on_cuda = [(dtype, shape.numel()) for dtype, shape, _ in tensors], tensors[0][2]
    recipe = json.dumps([settings, [(name_dtype(dtype), count) for dtype, count in sizes]]) if is_allreduce else ""
    announcement = Announcement("", terms, recipe, joinable=is_allreduce, bulk=parts.bulk(sizes))
    try:
        rules = {dtype: arithmetic.choose(how, dtype, ranks, on_cuda, pod_size == ranks) for dtype, _ in sizes}
    except ValueError as error:
        raise ValueError(f"{kind}: {error}") from None
    is_whole = on_cuda or not is_allreduce or how.op is ReduceOp.Adasum  # NCCL does its own cutting.
    cut = parts.cut(sizes, math.inf if is_whole else parts.part_bytes(ranks, pod_size))
    only = rules[sizes[0][0]] if len(cut) == 1 and how.op is not ReduceOp.Adasum else None
    shortcut = only if only and only.is_direct else None
    is_small = not on_cuda and announcement.bulk <= _SMALL_BYTES
    return _Plan(
        announcement,
        cut,
        rules,
        shortcut,
        (sizes[0][0], shortcut.combine, shortcut.scale) if shortcut and is_small else None,
    )
