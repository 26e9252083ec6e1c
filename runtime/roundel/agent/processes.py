"""One worker's ranks, as processes."""

import contextlib
import functools
import os
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Collection, Mapping, Sequence

from roundel.agent.coordinator import Dated
from roundel.agent.logs import Relay
from roundel.agent.protocol import Failure, as_text
from roundel.telemetry.block import Block

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
# An older traceback is taken for one that the script handled: before its own exit, or before it was stopped.
_TEARDOWN_SECONDS, _JUST_RAISED_SECONDS = 30.0, 3.0


def adopt_orphans() -> None:
    """Makes an agent outside a pod behave as PID 1 does in one, and stop when whoever started it dies."""
    prctl = _prctl()
    prctl(_PR_SET_CHILD_SUBREAPER, 1)
    prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)


def _prctl() -> Callable[[int, int], object]:
    import ctypes  # Some images lack it, and in a pod it is never needed.

    return ctypes.CDLL(None).prctl


def reap_orphans(own: Collection[int]) -> None:
    """PID 1 inherits every process whose parent has exited."""
    with contextlib.suppress(ChildProcessError):
        while (found := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)) and found.si_pid not in own:
            os.waitpid(found.si_pid, 0)


class Rank:
    """A process group: signals also reach what the command has started, as under `bash -c`."""

    def __init__(
        self,
        command: Sequence[str],
        environment: Mapping[str, str],
        block: Block,
        *,
        worker: int,
        on_exit: Callable[[], None],
    ) -> None:
        self.rank = int(environment["RANK"])
        self.block = block
        self.ended = False
        self.failure: Dated | None = None
        self._worker = worker
        self._signalled_at: float | None = None
        self._killed = False
        self._process = subprocess.Popen(
            command,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
            preexec_fn=None if os.getpid() == 1 else functools.partial(_prctl(), _PR_SET_PDEATHSIG, signal.SIGKILL),
        )
        self.pid = self._process.pid
        threading.Thread(target=self._watch, args=(on_exit,), daemon=True).start()

    def send(self, number: int) -> None:
        if not self.ended:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, number)

    def stop(self, number: int) -> None:
        """However the rank ends from now on, that is not its own failure."""
        self._signalled_at = self._signalled_at or time.monotonic()
        self.send(number)
        self._killed |= number == signal.SIGKILL

    def _watch(self, on_exit: Callable[[], None]) -> None:
        assert self._process.stdout and self._process.stderr
        output, errors = Relay(self._process.stdout, 1, self.rank), Relay(self._process.stderr, 2, self.rank)
        output.start()
        errors.start()
        code = self._process.wait()
        exited_at = time.monotonic()
        if self._signalled_at:  # A shell dies at once, while the script under it may still be saving.
            self._wait_for_group()
        output.drain()
        errors.drain()
        self.send(signal.SIGKILL)
        if code:
            self.failure = self._judge(code, exited_at, output, errors)
        self.ended = True
        on_exit()

    def _wait_for_group(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            while not self._killed:
                os.killpg(self.pid, 0)
                time.sleep(0.02)

    def _judge(self, code: int, exited_at: float, output: Relay, errors: Relay) -> Dated | None:
        """A rank that raises often exits after the ranks that die of it, so its traceback's time counts."""
        moment, stopped_at, raised_at = exited_at, self._signalled_at, errors.traceback_at
        cut_short = code < 0 and stopped_at is not None and stopped_at <= exited_at
        if raised_at and stopped_at and cut_short and stopped_at - raised_at < _JUST_RAISED_SECONDS:
            moment = raised_at
        elif raised_at and code > 0 and exited_at - raised_at < _TEARDOWN_SECONDS:
            moment = min(raised_at, exited_at)
        if stopped_at is not None and moment >= stopped_at:
            return None
        text = (errors.tail if errors.tail.strip() else output.tail).decode(errors="replace")
        killed = code < 0 and not cut_short
        if killed:
            text += f"killed by signal {-code} ({signal.strsignal(-code)})"
        failure = Failure(
            reason="Killed" if killed else "Error",
            message=as_text(text),
            worker=self._worker,
            rank=self.rank,
            exit_code=None if cut_short else 128 - code if killed else code,
            secondary=self.block.read().peer_lost,
        )
        return Dated(failure, moment)
