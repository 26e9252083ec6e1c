"""Launches collectives in one order on all ranks, whatever order each rank submits them in.

The ranks meet in rounds. In a round each says what it has submitted since the last, and each then launches
whatever all have now announced. A rank comes to a round only while it has something pending, so there is no
cycle time and an idle job costs nothing.
"""

import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from roundel import telemetry
from roundel._native import PeerLost
from roundel.comm.errors import HorovodInternalError, RankLostError
from roundel.comm.interfaces import Channel
from roundel.comm.matching import Announcement, Matcher, decode_round, encode_round
from roundel.comm.settings import Patience, Placement
from roundel.comm.stalls import StallWatch

T = TypeVar("T")

_NO_NEWS = b"[]"
_STUCK = b"[ ]"  # No news either, and this rank has been blocked for so long that it expects none.


class Operation(Generic[T]):
    """A collective of this rank. `run` gets every rank's note.

    An exception from `run` leaves the ranks out of step and ends the engine. A refusal that all ranks reach
    together is better returned.
    """

    __slots__ = ("announcement", "awaited", "done", "error", "finished", "result", "run")

    def __init__(self, announcement: Announcement, run: Callable[[list[str]], T]) -> None:
        self.announcement = announcement
        self.run = run
        self.result: T
        self.error: BaseException | None = None
        self.done = False
        self.awaited = False
        self.finished = threading.Lock()  # Held until done; far cheaper to make than an Event.
        self.finished.acquire()

    def finish(self, error: BaseException | None = None) -> None:
        self.error = error
        self.done = True
        self.finished.release()


class Sequencer:
    def __init__(self, channel: Channel, place: Placement, patience: Patience, watch: StallWatch | None) -> None:
        self._channel = channel
        self._place = place
        self._patience = patience
        self._watch = watch
        self._matcher = Matcher(place.size)
        self._submitted: deque[Operation[Any]] = deque()
        self._announced: list[Operation[Any]] = []
        self._rounds = 0
        self._last_news = 0
        self._quiet_since: float | None = None
        self._closing = False
        self._failure: str | None = None
        self._driving = threading.Lock()
        self._driver: int | None = None  # The caller's thread, while that drives.
        self._wake = threading.Event()
        self._thread = threading.Thread(target=self._serve, name="roundel-sequencer", daemon=True)
        self._thread.start()

    def submit(self, operation: Operation[Any]) -> None:
        self._submitted.append(operation)
        self._wake.set()

    def wait(self, operation: Operation[T]) -> T:
        if not operation.done:
            self._refuse_reentry()
            operation.awaited = True
            self._wake.set()
            with operation.finished:
                pass
        if operation.error:
            raise operation.error
        return operation.result

    def run(self, operation: Operation[T]) -> T:
        """Submits and waits. The caller drives the rounds itself when it can, which saves two thread switches."""
        self._refuse_reentry()
        operation.awaited = True
        self._submitted.append(operation)
        if self._driving.acquire(blocking=False):
            self._driver = threading.get_ident()
            try:
                while not operation.done:
                    self._advance()
            finally:
                self._driver = None
                self._driving.release()
                if self._submitted or self._announced:
                    self._wake.set()
        return self.wait(operation)

    def close(self) -> None:
        """Returns once no round is under way. What is still pending fails."""
        self._refuse_reentry()
        self._closing = True
        self._wake.set()
        self._thread.join()
        with self._driving:
            self._break(f"rank {self._place.rank} has exited or called shutdown()")

    @property
    def has_failed(self) -> bool:
        return self._failure is not None

    def _refuse_reentry(self) -> None:
        if self._driver == threading.get_ident():
            raise RuntimeError(
                "a collective was started in the middle of another, probably by a signal handler. Set a flag in the "
                "handler, and act on it in the training loop."
            )

    def _serve(self) -> None:
        while True:
            self._wake.wait()
            self._wake.clear()
            with self._driving:
                while self._submitted or self._announced:
                    self._advance()
            if self._closing:
                return

    def _advance(self) -> None:
        if self._failure:
            self._break(self._failure)
            return
        try:
            self._round()
        except (RankLostError, PeerLost) as error:
            telemetry.note_peer_lost()
            self._break(str(error))
        except BaseException as error:
            self._break(f"rank {self._place.rank} failed in a collective: {type(error).__name__}: {error}", error)
            if not isinstance(error, Exception):
                raise

    def _round(self) -> None:
        news = [self._submitted.popleft() for _ in range(len(self._submitted))]
        self._announced += news
        message = encode_round([operation.announcement for operation in news]) if news else self._quiet_message()
        self._rounds += 1
        messages = self._channel.exchange(message, self._while_ranks_are_away)
        if news and not messages and not self._matcher.unmatched:  # The usual case: all ranks said the same.
            self._quiet_since = None
            for operation in news:
                self._launch(operation, [operation.announcement.note] * self._place.size)
        else:
            self._match(messages or [message] * self._place.size)

    def _match(self, messages: list[bytes]) -> None:
        decoded = {message: decode_round(message) for message in set(messages)}
        if any(decoded.values()):
            self._quiet_since = None
            for match in self._matcher.add([decoded[message] for message in messages]):
                operation = next(each for each in self._announced if each.announcement.name == match.name)
                if match.mismatch:
                    self._announced.remove(operation)
                    operation.finish(HorovodInternalError(match.mismatch))
                else:
                    self._launch(operation, match.notes)
        elif decoded.keys() == {_STUCK}:
            self._quiet_since = None
            reason = self._matcher.give_up()
            while self._announced:
                self._announced.pop().finish(HorovodInternalError(reason))
        else:
            self._pause()

    def _launch(self, operation: Operation[Any], notes: list[str]) -> None:
        operation.result = operation.run(notes)
        self._announced.remove(operation)
        operation.finish()

    def _quiet_message(self) -> bytes:
        overdue = self._quiet_since is not None and time.monotonic() - self._quiet_since > self._patience.deadlock
        return _STUCK if overdue and any(operation.awaited for operation in self._announced) else _NO_NEWS

    def _pause(self) -> None:
        """Every rank has announced something that another has not, and none has more to say yet."""
        if self._quiet_since is None:
            self._quiet_since, self._last_news = time.monotonic(), self._rounds
        self._check_open()
        oldest = self._announced[0].announcement
        if self._watch:
            missing = self._matcher.missing(oldest.name)
            self._watch.while_missing(oldest.title, lambda: missing, meeting=f"since {self._last_news}")
        if not self._submitted:
            time.sleep(min(0.02, (time.monotonic() - self._quiet_since) / 16))

    def _while_ranks_are_away(self) -> None:
        self._check_open()
        if self._watch:
            self._watch.while_away(self._announced[0].announcement.title, meeting=str(self._rounds))

    def _check_open(self) -> None:
        if self._closing:
            raise RuntimeError("it exited or called shutdown() before the other ranks had joined in")

    def _break(self, reason: str, cause: BaseException | None = None) -> None:
        if self._failure is None:
            self._failure = reason
            self._channel.abandon(reason)
        while self._submitted:
            self._announced.append(self._submitted.popleft())
        while self._announced:
            operation = self._announced.pop()
            error = RankLostError(f"{operation.announcement.title}: {self._failure}")
            error.__cause__ = cause
            operation.finish(error)
