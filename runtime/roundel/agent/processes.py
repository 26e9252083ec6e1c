"""One process that the agent runs: a rank, a launcher or `setup`."""

import contextlib
import os
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from roundel.agent import linux
from roundel.agent.causes import Dated
from roundel.agent.logs import Relay
from roundel.agent.printable import as_text
from roundel.agent.protocol import Failure

# An older traceback is taken for one that the script handled. The shorter time is for a stop that no failure led to.
_TEARDOWN_SECONDS, _JUST_RAISED_SECONDS = 10.0, 3.0


@dataclass(frozen=True)
class Launch:
    command: Sequence[str]
    variables: Mapping[str, str]
    barred_folder: str | None = None

    def spawn(self, more: Mapping[str, str] | None = None, *, keep: Sequence[int] = ()) -> subprocess.Popen[bytes]:
        first = [] if os.getpid() == 1 else [linux.death_signal(signal.SIGKILL)]
        if self.barred_folder:
            from roundel.agent.inside import landlock  # It needs ctypes, which some images lack.

            first.append(landlock.bar_writes(self.barred_folder))
        return subprocess.Popen(
            self.command,
            env={**self.variables, **(more or {})},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
            pass_fds=keep,
            preexec_fn=(lambda: [each() for each in first]) if first else None,
        )


class Process:
    """A process group: signals also reach what the command has started, as under `bash -c`."""

    def __init__(
        self,
        launch: Launch,
        *,
        standby: subprocess.Popen[bytes] | None = None,
        label: str,
        worker: int,
        rank: int | None = None,
        on_exit: Callable[[], None],
    ) -> None:
        self.ended = False
        self.completed = False  # It exited 0, and not because it was told to.
        self.failure: Dated | None = None
        self.is_suspected = False  # Something has failed, and this process may be the cause.
        self._label, self._worker, self._rank = label, worker, rank
        self._oom_kills = linux.oom_kills()
        self._signalled_at: float | None = None
        self._killed = False
        self.launch, self.is_warm = launch, standby is not None
        self._process = standby or launch.spawn()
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
        output, errors = Relay(self._process.stdout, 1, self._label), Relay(self._process.stderr, 2, self._label)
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
        self.completed = code == 0 and (self._signalled_at is None or self._signalled_at > exited_at)
        self.ended = True
        on_exit()

    def _wait_for_group(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            while not self._killed:
                os.killpg(self.pid, 0)
                time.sleep(0.005)

    def _judge(self, code: int, exited_at: float, output: Relay, errors: Relay) -> Dated | None:
        """A rank that raises often exits after the ranks that die of it, so its traceback's time counts."""
        moment, stopped_at, raised_at = exited_at, self._signalled_at, errors.traceback_at
        cut_short = code < 0 and stopped_at is not None and stopped_at <= exited_at
        recently = _TEARDOWN_SECONDS if self.is_suspected else _JUST_RAISED_SECONDS
        if raised_at and stopped_at and cut_short and stopped_at - raised_at < recently:
            moment = raised_at
        elif raised_at and code > 0 and exited_at - raised_at < _TEARDOWN_SECONDS:
            moment = raised_at = min(raised_at, exited_at)
        if stopped_at is not None and moment >= stopped_at:
            return None
        relays = [errors] if moment == raised_at else sorted([output, errors], key=lambda relay: relay.written_at)
        text = b"".join(relay.tail for relay in relays).decode(errors="replace")
        killed = code < 0 and not cut_short
        reason = "Killed" if killed else "Error"
        # Under a shell, the kill shows only in the exit code.
        if code in (-signal.SIGKILL, 128 + signal.SIGKILL) and not cut_short and linux.oom_kills() > self._oom_kills:
            reason, text = "OOMKilled", f"{text}killed for passing the container's memory limit"
        elif killed:
            text += f"killed by signal {-code} ({signal.strsignal(-code)})"
        failure = Failure(
            reason=reason,
            message=as_text(text),
            worker=self._worker,
            rank=self._rank,
            exit_code=None if cut_short else 128 - code if killed else code,
            doubt=int(cut_short),
        )
        return Dated(failure, moment)
