"""The collectives that only move values, and so take any dtype: broadcast, allgather and alltoall."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from roundel import telemetry
from roundel.comm import buffers
from roundel.comm.errors import name_ranks
from roundel.comm.group import Group
from roundel.comm.matching import Announcement
from roundel.comm.ops import parts
from roundel.comm.ops.collective import Collective, readable
from roundel.comm.ops.parts import Part
from roundel.comm.ops.terms import Description, abridge, describe, tensor_terms
from roundel.comm.transports.interfaces import Tensors, Transport

_UNEVEN = "uneven"


def locate_root(group: Group, root: int) -> int:
    """The position in the group of a rank of the job."""
    ranks = group.members.ranks
    try:
        return ranks.index(operator.index(root))
    except ValueError:
        among = f"the ranks are 0 to {ranks[-1]}" if ranks[-1] == len(ranks) - 1 else f"the set has {name_ranks(ranks)}"
        raise ValueError(f"root_rank is {root}, but {among}") from None


def broadcast(group: Group, tensors: Tensors, root: int, *, name: str = "", priority: int = 0) -> Collective[Tensors]:
    """Overwrites the tensors with the root's."""
    index = locate_root(group, root)
    announcement, cut = _plan_broadcast(name, int(root), priority, describe(tensors), group.size, group.pod_size)
    data = readable(tensors)

    def move(transport: Transport, _: list[str]) -> Any:
        if cut:
            return parts.move(
                cut, lambda part: transport.broadcast(parts.select(data, part), index), data, in_steps=True
            )
        transport.broadcast(data, index)
        return data

    return Collective(group, announcement, data, move).into(data, tensors)


def allgather(
    group: Group, tensors: Tensors, *, name: str = "", priority: int = 0, **terms: str
) -> Collective[Tensors]:
    """Joins the ranks' tensors along dimension 0, in which they may differ. `gathered_rows` tells by how much."""
    announcement = _announce_allgather(name, priority, describe(tensors), **terms)
    sent = readable(tensors)

    def move(transport: Transport, notes: list[str]) -> Tensors:
        telemetry.note_moved(sum([each.nbytes for each in sent]))  # The sequencer counts only a `bulk`.
        results, places = [], []
        for tensor, rows in zip(sent, gathered_rows(notes), strict=True):
            results.append(buffers.empty_for(tensor, sum(rows), *tensor.shape[1:]))
            places.append(results[-1].split_with_sizes(rows))
        transport.allgather(sent, list(zip(*places, strict=True)))
        return results

    return Collective(group, announcement, sent, move)


def gathered_rows(notes: list[str]) -> list[tuple[int, ...]]:
    """From the notes of an allgather: for each tensor, how many rows each rank sent."""
    return list(zip(*[map(int, note.split()) for note in notes], strict=True))


def alltoall(
    group: Group, tensor: torch.Tensor, splits: Sequence[int] | None, *, name: str = "", priority: int = 0
) -> Collective[tuple[torch.Tensor, list[int]]]:
    """Sends each rank its run of rows, by default an equal one. Gives what came, and how many rows from each rank."""
    ((dtype, shape, on_cuda),) = describe([tensor])
    sent_rows = _check_splits(splits, shape[0], group.size) if shape else [0]
    note = str(sent_rows[0]) if len(set(sent_rows)) == 1 else _UNEVEN  # All splits in all notes would be quadratic.
    announcement = _announce_alltoall(name, priority, (dtype, shape and torch.Size((0, *shape[1:])), on_cuda), note)
    (sent,) = readable([tensor if sum(sent_rows) == len(tensor) else tensor[: sum(sent_rows)]])

    def move(transport: Transport, notes: list[str]) -> tuple[torch.Tensor, list[int]]:
        rows = trade_counts(group.cpu, sent_rows) if _UNEVEN in notes else list(map(int, notes))
        telemetry.note_moved(sent.nbytes)
        received = buffers.empty_for(sent, sum(rows), *shape[1:])
        transport.alltoall(sent, sent_rows, received, rows)
        return received, rows

    return Collective(group, announcement, [sent], move)


def trade_counts(transport: Transport, counts: Sequence[int]) -> list[int]:
    """Sends each rank a number, and gives the number that each has sent."""
    outgoing, incoming = (torch.from_numpy(np.array(counts, np.int64)) for _ in range(2))
    transport.alltoall(outgoing, [1] * len(counts), incoming, [1] * len(counts))
    return incoming.tolist()


def _check_splits(splits: Sequence[int] | None, rows: int, ranks: int) -> list[int]:
    if splits is None:
        if rows % ranks:
            raise ValueError(f"alltoall: {rows} rows cannot be shared equally among {ranks} ranks; pass splits")
        return [rows // ranks] * ranks
    counts = list(map(operator.index, splits))
    if len(counts) != ranks or min(counts) < 0 or sum(counts) > rows:
        raise ValueError(
            f"alltoall: splits needs a count for each of {ranks} ranks, none negative and {rows} at most in all, "
            f"not {abridge(counts)}"
        )
    return counts


@functools.lru_cache(maxsize=1024)
def _plan_broadcast(
    name: str, root: int, priority: int, tensors: tuple[Description, ...], ranks: int, pod_size: int
) -> tuple[Announcement, list[Part] | None]:
    terms = {**tensor_terms("broadcast", tensors), "root": root}
    sizes = [(dtype, shape.numel()) for dtype, shape, _ in tensors]
    cut = [] if tensors[0][2] else parts.cut(sizes, parts.part_bytes(ranks, pod_size))
    return Announcement(name, terms, priority=priority, bulk=parts.bulk(sizes)), cut if len(cut) > 1 else None


@functools.lru_cache(maxsize=1024)
def _announce_allgather(name: str, priority: int, tensors: tuple[Description, ...], **terms: str) -> Announcement:
    terms = {**tensor_terms("allgather", tensors, ragged=True), **terms}
    return Announcement(name, terms, " ".join(str(shape[0]) for _, shape, _ in tensors), priority)


@functools.lru_cache(maxsize=1024)
def _announce_alltoall(name: str, priority: int, tensor: Description, note: str) -> Announcement:
    return Announcement(name, tensor_terms("alltoall", [tensor], ragged=True), note, priority)
