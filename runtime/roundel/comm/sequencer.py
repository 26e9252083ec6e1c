"""Launches collectives in one order on all ranks, whatever order each rank submits them in.

The ranks meet in rounds. In a round each says what it has submitted since the last, and each then launches
whatever all have now announced. A rank comes to a round only while it has something pending, so there is no
cycle time and an idle job costs nothing.
"""

import contextlib
import heapq
import itertools
import threading
import time
from collections import deque
from collections.abc import Callable
from types import GeneratorType
from typing import Any

import torch

from roundel import telemetry
from roundel._native import PeerLost
from roundel.comm import timeline
from roundel.comm.errors import HorovodInternalError, RankLostError
from roundel.comm.matching import JOIN, Match, Matcher, decode_round, encode_round
from roundel.comm.members import Members
from roundel.comm.operation import Join, Operation
from roundel.comm.settings import Patience
from roundel.comm.stalls import StallWatch
from roundel.comm.transports.interfaces import Link, complete
from roundel.telemetry import block

_LONGEST_BURST_SECONDS = 0.1
_DOZE_SECONDS = 0.001
_BYTES_PER_ROUND = 4 << 20
_NO_NEWS = b""
_STUCK = b" "  # No news either, and this rank has been blocked for so long that it expects none.


class Sequencer:
    def __init__(
        self,
        channel: Link,
        members: Members,
        patience: Patience,
        watch: StallWatch | None,
        on_failure: Callable[[], None],
        *,
        fuses: bool,
    ) -> None:
        """It `fuses` only over a transport whose sums do not depend on what else travels with them."""
        self._fuses = fuses
        self._on_failure = on_failure
        self._channel = channel
        self._rank, self._size = members.rank, members.size
        self._patience = patience
        self._watch = watch
        self._figures = block.Block(bytearray(block.SIZE)).values if patience.is_background else telemetry.figures()
        self._matcher = Matcher(members.ranks)
        self._submitted: deque[Operation[Any]] = deque()
        self._pending: dict[Operation[Any], None] = {}  # Announced and not finished; oldest first.
        self._unmatched: dict[str, deque[Operation[Any]]] = {}  # Those that wait for another rank, by key.
        self._ready: list[tuple[int, int, Operation[Any]]] = []  # A heap of the rest, the same on every rank.
        self._matches = itertools.count()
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

    def enqueue(self, operation: Operation[Any]) -> None:
        """It may not start until something is submitted or waited for."""
        if timeline.current:
            timeline.current.follow(operation)
        self._submitted.append(operation)

    def submit(self, operation: Operation[Any]) -> None:
        self.enqueue(operation)
        if not self._wake.is_set():
            self._wake.set()

    def wait[T](self, operation: Operation[T]) -> T:
        if not operation.done:
            self.refuse_reentry()
            self._complete(operation)
        if operation.error:
            raise operation.error
        return operation.result

    def run[T](self, operation: Operation[T]) -> T:
        if self._driver is not None:
            self.refuse_reentry()
        self.enqueue(operation)
        self._complete(operation)
        if operation.error:
            raise operation.error
        return operation.result

    def trade(self, message: bytes) -> list[bytes]:
        """Gives every rank's message. Only an operation that is running may call it."""
        self._rounds += 1
        return self._channel.exchange(message, self._while_ranks_are_away) or [message] * self._size

    def close(self) -> None:
        """Returns once no round is under way. What the ranks have not all announced by then fails."""
        self._closing = True
        self._wake.set()
        self._thread.join()
        with self._driving:
            self._break(f"rank {self._rank} has exited or called shutdown()")

    def disown(self) -> None:
        """In a forked child, which has none of the threads."""
        self._failure, self._driving, self._driver = (
            "a child process of a rank cannot run collectives",
            threading.Lock(),
            None,
        )

    def refuse_reentry(self) -> None:
        if self._driver == threading.get_ident():
            raise RuntimeError(
                "a collective was started in the middle of another, probably by a signal handler. Set a flag in the "
                "handler, and act on it in the training loop."
            )

    def _complete(self, operation: Operation[Any]) -> None:
        """The caller drives the rounds itself when it can, which saves two thread switches."""
        if torch.is_inference_mode_enabled():  # What others' operations allocate must not depend on who drives.
            with torch.inference_mode(False):
                self._complete(operation)
            return
        operation.awaited, started = True, time.monotonic()
        if not self._driving.acquire(False):
            self._wake.set()
            operation.sleep_until_done()
            self._figures[block.WAITED] += time.monotonic() - started
            return
        self._driver = threading.get_ident()
        try:
            while not operation.done:
                self._advance()
        finally:
            self._driver = None
            self._driving.release()
            self._figures[block.WAITED] += time.monotonic() - started
            if self._submitted or self._pending:
                self._wake.set()

    def _serve(self) -> None:
        while True:
            self._wake.wait()
            self._let_a_burst_end()
            self._wake.clear()
            is_last = self._closing
            # A script that is driving wakes this thread again for whatever it leaves.
            if (is_last or self._submitted or self._pending) and self._driving.acquire(is_last):
                try:
                    while self._submitted or self._pending:
                        self._advance()
                finally:
                    self._driving.release()
            else:  # The script waits at once for what it starts. Being woken for each call would only slow it.
                time.sleep(_DOZE_SECONDS)
            if is_last:
                return

    def _let_a_burst_end(self) -> None:
        """While the script starts one small allreduce after another, a round for each few would only slow it."""
        seen, deadline = 0, time.monotonic() + _LONGEST_BURST_SECONDS
        with contextlib.suppress(IndexError):  # The script may take them, to drive the round itself.
            while self._submitted[-1].kin and seen < (seen := len(self._submitted)) and time.monotonic() < deadline:
                time.sleep(0.0002)

    def _advance(self) -> None:
        if self._failure:
            self._break(self._failure)
            return
        try:
            self._round()
            self._launch()
        except (RankLostError, PeerLost) as error:
            telemetry.note_peer_lost()
            self._on_failure()
            self._break(str(error))
        except BaseException as error:
            self._on_failure()
            self._break(f"rank {self._rank} failed in a collective: {type(error).__name__}: {error}", error)
            if not isinstance(error, Exception):
                raise

    def _round(self) -> None:
        if len(self._submitted) == 1:  # Any blocking call comes this way, and comprehensions are slow.
            news = [self._submitted.popleft()]
            self._pending[news[0]] = None
            message = news[0].announcement.encoded
        else:
            news = [self._submitted.popleft() for _ in range(len(self._submitted))]
            self._pending.update(dict.fromkeys(news))
            message = encode_round([operation.announcement for operation in news]) or self._quiet_message()
        self._rounds += 1
        messages = self._channel.exchange(message, self._while_ranks_are_away)
        if timeline.current:
            timeline.current.mark_round()
        if news and not (messages or self._matcher.unmatched):  # The usual case: all ranks said the same.
            self._quiet_since = None
            for operation in news:
                self._admit(operation, [operation.announcement.note] * self._size, operation.announcement.priority)
            return
        for operation in news:
            self._unmatched.setdefault(operation.announcement.key, deque()).append(operation)
        self._match(messages or [message] * self._size)

    def _match(self, messages: list[bytes]) -> None:
        decoded = {message: decode_round(message) for message in set(messages)}
        if self._ready or any(decoded.values()):
            self._quiet_since = None
            for match in self._matcher.add([decoded[message] for message in messages]):
                self._accept(match)
        elif decoded.keys() == {_STUCK}:
            self._quiet_since = None
            reason = self._matcher.give_up()
            for key in set(self._unmatched) - {JOIN}:
                for operation in self._unmatched.pop(key):
                    del self._pending[operation]
                    operation.finish(HorovodInternalError(reason))
        else:
            self._pause()

    def _accept(self, match: Match) -> None:
        if self._rank in match.announced:
            queue = self._unmatched[match.first.key]
            operation = queue.popleft()
            if not queue:
                del self._unmatched[match.first.key]
        elif match.mismatch:
            return
        else:
            join = self._unmatched[JOIN][0]
            assert isinstance(join, Join)
            operation = join.stand_in(match.first)
            self._pending[operation] = None
        if match.mismatch:
            del self._pending[operation]
            operation.finish(HorovodInternalError(match.mismatch))
        else:
            self._admit(operation, match.notes, match.priority)

    def _admit(self, operation: Operation[Any], notes: list[str], priority: int) -> None:
        operation.notes = notes
        heapq.heappush(self._ready, (-priority, next(self._matches), operation))

    def _launch(self) -> None:
        """Runs what is ready, but only so much of it: the next round may bring something more urgent."""
        bulk = 0
        while self._ready and bulk < _BYTES_PER_ROUND:
            operation = self._ready[0][2]
            if operation.kin and len(self._ready) > 1 and self._fuses and "" not in operation.notes:
                bulk += self._launch_kin(operation.kin[0])
                continue
            result = operation.steps or operation.work(operation.notes)
            if type(result) is GeneratorType:
                operation.steps = result
                try:
                    next(result)
                    return
                except StopIteration as end:
                    result = end.value
            operation.result = result
            heapq.heappop(self._ready)
            del self._pending[operation]
            operation.finish()
            bulk += operation.announcement.bulk
            self._figures[block.MOVED] += operation.announcement.bulk

    def _launch_kin(self, kinship: tuple[Any, Any, float]) -> int:
        """Runs the next small allreduces as one, unless a rank has joined. Gives their bytes."""
        operations, sent, received, bulk = [], list[Any](), list[Any](), 0
        while self._ready and bulk < _BYTES_PER_ROUND:
            operation = self._ready[0][2]
            if not operation.kin or operation.kin[0] != kinship or "" in operation.notes:
                break
            operations.append(heapq.heappop(self._ready)[2])
            sent += operation.kin[1]
            received += operation.kin[2]
            operation.result = operation.kin[2]
            bulk += operation.announcement.bulk
        with timeline.current.follow_fused(operations) if timeline.current else contextlib.nullcontext():
            complete(self._channel.allreduce(sent, received, *kinship[1:]))
        for operation in operations:
            del self._pending[operation]
            operation.finish()
        self._figures[block.MOVED] += bulk
        return bulk

    def _quiet_message(self) -> bytes:
        overdue = self._quiet_since is not None and time.monotonic() - self._quiet_since > self._patience.deadlock
        return _STUCK if overdue and any(operation.awaited for operation in self._pending) else _NO_NEWS

    def _pause(self) -> None:
        """Every rank has announced something that another has not, and none has more to say yet."""
        if self._quiet_since is None:
            self._quiet_since, self._last_news = time.monotonic(), self._rounds
        if (oldest := self._check_wait()) and self._watch:
            missing = self._matcher.missing(oldest.announcement.key)
            self._watch.while_missing(oldest.announcement.title, lambda: missing, meeting=f"since {self._last_news}")
        if not self._submitted:
            time.sleep(min(0.02, (time.monotonic() - self._quiet_since) / 16))

    def _while_ranks_are_away(self) -> None:
        oldest = self._check_wait()
        if self._watch:
            self._watch.while_away(oldest.announcement.title if oldest else None, meeting=str(self._rounds))

    def _check_wait(self) -> Operation[Any] | None:
        """Gives the operation to name, should this wait turn out to be a stall."""
        self._figures[block.WAITING_AT] = time.monotonic()
        if self._closing and not self._ready:
            raise RuntimeError("it exited or called shutdown() before the other ranks had joined in")
        return next((each for each in self._pending if not (isinstance(each, Join) and each.patient)), None)

    def _break(self, reason: str, cause: BaseException | None = None) -> None:
        if self._failure is None:
            self._failure = reason
            self._channel.abandon(reason)
        self._ready.clear()
        self._unmatched.clear()
        while self._submitted or self._pending:
            operation = self._pending.popitem()[0] if self._pending else self._submitted.popleft()
            error = RankLostError(f"{operation.announcement.title}: {self._failure}")
            error.__cause__ = cause
            operation.finish(error)
