"""Finishes the exchange of gradients before `backward()` returns.

Whatever follows, such as clipping or a GradScaler, then sees on every rank what one process would see. The ranks
first tell each other what their passes touched, since a branch may have been unused on some of them.
"""

import functools
import math
import weakref
from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch.autograd import Variable

from roundel.comm import collectives
from roundel.comm.errors import HorovodInternalError, name_ranks


class Participant(Protocol):
    name: str

    @property
    def due(self) -> bool:
        """Whether this rank has gradients to exchange now."""

    def report(self) -> Any:
        """What the other ranks need to know, as JSON."""

    def settle(self, reports: Sequence[Any]) -> None:
        """Finishes the exchange. Every rank calls it if any was due. A rank with nothing to say reported None."""


class DenseParticipant(Participant, Protocol):
    def gradients(self) -> list[torch.Tensor]: ...


class TableParticipant(Participant, Protocol):
    @property
    def squared_norm(self) -> float:
        """Of this rank's shard of the gradient."""

    def publish(self, norm: float) -> None: ...


optimizers: weakref.WeakValueDictionary[str, DenseParticipant] = weakref.WeakValueDictionary()
tables: weakref.WeakValueDictionary[str, TableParticipant] = weakref.WeakValueDictionary()
_queued: set[int] = set()


def finish_after_this_pass() -> None:
    """For autograd hooks to call."""
    task = torch._C._current_graph_task_id()
    if task not in _queued:
        _queued.add(task)
        Variable._execution_engine.queue_callback(functools.partial(_after_pass, task))


def _after_pass(task: int) -> None:
    _queued.discard(task)
    if any(participant.due for participant in (*optimizers.values(), *tables.values())):
        finish()


@torch.no_grad()
def finish() -> None:
    """Collective."""
    participants: dict[str, Participant] = {**optimizers, **tables}
    mine = {name: (each.due, report) for name, each in participants.items() if (report := each.report()) is not None}
    everyone = collectives.share(mine, kind="end of backward")
    due = sorted({name for theirs in everyone for name, (is_due, _) in theirs.items() if is_due})
    for name in due:
        if name not in participants:
            owners = name_ranks(rank for rank, theirs in enumerate(everyone) if name in theirs)
            raise HorovodInternalError(f"{owners} sent gradients for {name}, which this rank does not have")
        participants[name].settle([theirs[name][1] if name in theirs else None for theirs in everyone])
    if due_tables := [tables[name] for name in due if name in tables]:
        reported = [optimizer for name, optimizer in optimizers.items() if name in mine or name in due]
        _publish_norms(due_tables, [optimizer.gradients() for optimizer in reported])


def _publish_norms(due_tables: list[TableParticipant], dense: list[list[torch.Tensor]]) -> None:
    """A GradScaler judges each optimizer alone. An overflow anywhere is shown to all, so that all skip the step."""
    flat = [gradient for gradients in dense for gradient in gradients]
    overflowed = bool(flat) and not math.isfinite(torch.nn.utils.get_total_norm(flat))
    mine = [int(overflowed), *(table.squared_norm for table in due_tables)]
    dense_overflows, *squares = map(sum, zip(*collectives.share(mine, kind="gradient norm"), strict=True))
    tables_overflowed = not math.isfinite(sum(squares))
    for table, square in zip(due_tables, squares, strict=True):
        table.publish(math.inf if tables_overflowed or dense_overflows else math.sqrt(square))
    if tables_overflowed:
        for gradients in dense:
            for gradient in [gradient for gradient in gradients if gradient.numel()][:1]:
                gradient[(0,) * gradient.dim()] = math.inf
