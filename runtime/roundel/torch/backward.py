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
    steps: int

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
def finish(*, stepping: bool = False) -> None:
    """Collective. `stepping` says that an optimizer is calling, so the script has had its say on the gradients."""
    participants: dict[str, Participant] = {**optimizers, **tables}
    mine = {name: (each.due, report) for name, each in participants.items() if (report := each.report()) is not None}
    steps = {name: each.steps for name, each in participants.items()}
    shared = collectives.share((mine, steps, stepping), kind="end of backward")
    everyone, all_steps, all_stepping = zip(*shared, strict=True)
    due = sorted({name for theirs in everyone for name, (is_due, _) in theirs.items() if is_due})
    for name in due:
        _check_steps(name, [theirs.get(name) for theirs in all_steps])
        participants[name].settle([theirs[name][1] if name in theirs else None for theirs in everyone])
    if due and len(set(all_stepping)) > 1:
        late = name_ranks(rank for rank, is_stepping in enumerate(all_stepping) if is_stepping)
        raise HorovodInternalError(
            f"{late} reached step() while the others were in backward(), so they could clip or scale differently. "
            "A rank with fewer backward passes must call optimizer.synchronize() where the others finish theirs."
        )
    if due_tables := [tables[name] for name in due if name in tables]:
        reported = [optimizer for name, optimizer in optimizers.items() if name in mine or name in due]
        _publish_norms(due_tables, [optimizer.gradients() for optimizer in reported])


def _check_steps(name: str, steps: list[int | None]) -> None:
    for rank, count in enumerate(steps):
        if count is None:
            raise HorovodInternalError(f"rank {rank} does not have {name}; every rank must make them in one order")
        if count != steps[0]:
            raise HorovodInternalError(
                f"{name} has taken {steps[0]} steps on rank 0, and {count} on rank {rank}. Ranks must step together, "
                "after the same number of backward passes."
            )


def _publish_norms(due_tables: list[TableParticipant], dense: list[list[torch.Tensor]]) -> None:
    """A GradScaler judges each optimizer alone. An overflow anywhere is shown to all, so that all skip the step."""
    flat = [gradient for gradients in dense for gradient in gradients]
    # The norm is the quick test, but in 16 bits it can overflow by itself.
    suspect = bool(flat) and not math.isfinite(torch.nn.utils.get_total_norm(flat))
    overflowed = suspect and not all(gradient.isfinite().all() for gradient in flat)
    mine = [int(overflowed), *(table.squared_norm for table in due_tables)]
    dense_overflows, *squares = map(sum, zip(*collectives.share(mine, kind="gradient norm"), strict=True))
    tables_overflowed = not math.isfinite(sum(squares))
    for table, square in zip(due_tables, squares, strict=True):
        table.publish(math.inf if tables_overflowed or dense_overflows else math.sqrt(square))
    if tables_overflowed:
        for gradients in dense:
            for gradient in [gradient for gradient in gradients if gradient.numel()][:1]:
                gradient[(0,) * gradient.dim()] = math.inf
