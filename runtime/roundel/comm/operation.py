"""What the sequencer launches."""

import threading
from collections.abc import Callable, Generator, Sequence
from typing import Any

from roundel.comm.matching import Announcement

type Steps[T] = Generator[None, None, T]
# Of a small allreduce that may share one call of the transport with others: what they must have in common, which is
# its dtype, combination and scale; and then the tensors that it sends and receives.
Kin = tuple[tuple[Any, Any, float], Sequence[Any], Sequence[Any]]


class Operation[T]:
    """A collective of this rank. `work` gets every rank's note.

    A long one gives a generator, which yields as often on every rank: a more urgent operation may go in between.
    An exception from `work` leaves the ranks out of step and ends the engine. A refusal that all ranks reach together
    is better returned.
    """

    __slots__ = (
        "_sleepers",
        "announcement",
        "awaited",
        "done",
        "error",
        "kin",
        "notes",
        "result",
        "steps",
        "submitted_at",
        "work",
    )

    def __init__(self, announcement: Announcement, work: Callable[[list[str]], T | Steps[T]]) -> None:
        self.announcement = announcement
        self.work = work
        self.notes: list[str]
        self._sleepers: list[threading.Lock] = []
        self.steps: Steps[T] | None = None
        self.result: T
        self.error: BaseException | None = None
        self.done = False
        self.awaited = False
        self.kin: Kin | None = None
        self.submitted_at = 0.0  # Set only while a timeline is recorded.

    def finish(self, error: BaseException | None = None) -> None:
        self.error = error
        self.steps = self.kin = None
        del self.work  # With the buffers that it holds.
        self.done = True
        for sleeper in self._sleepers:
            sleeper.release()

    def sleep_until_done(self) -> None:
        """Most operations are never slept on, so they have no lock or event of their own."""
        sleeper = threading.Lock()
        sleeper.acquire()
        self._sleepers.append(sleeper)
        if not self.done:
            sleeper.acquire()


class Join(Operation[int]):
    """Lasts until every rank has joined. Meanwhile `stand_in` gives this rank's part in the others' collectives.

    A `patient` one does not count the others' silence as a stall: they may be busy in another process set.
    """

    __slots__ = ("patient", "stand_in")

    def __init__(
        self, announcement: Announcement, stand_in: Callable[[Announcement], Operation[Any]], *, patient: bool
    ) -> None:
        super().__init__(announcement, lambda notes: int(notes[-1]))
        self.stand_in = stand_in
        self.patient = patient
        self.awaited = True
