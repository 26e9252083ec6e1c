"""The agent's main loop: report to worker 0, do as it says, and watch this worker's ranks."""

import contextlib
import os
import queue
import secrets
import signal
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from roundel.agent import checkpoint_mount, environment, horovod, metrics, protocol
from roundel.agent.control import Follower, Leader
from roundel.agent.coordinator import LOST_SECONDS, Dated, first_cause
from roundel.agent.logs import say
from roundel.agent.processes import Rank, reap_orphans
from roundel.agent.protocol import STOPPED, WORKER_LOST, Config, Directive, Failure, Member, Outcome, Report
from roundel.agent.server import Server, reserve_port
from roundel.agent.throughput import Meter
from roundel.telemetry import block

# After a failure the other ranks get a moment to fail by themselves: one of them may be the real cause.
_SETTLE_SECONDS = 1.0
_PATIENT_SECONDS = 30.0
_FORWARDED = (signal.SIGUSR1, signal.SIGUSR2)


@dataclass(frozen=True)
class Host:
    """What differs between a pod and a local run."""

    address: str
    listen: str
    cpus: float
    token: str = field(repr=False)


def handled_signals() -> list[int]:
    """Those that stop a worker or go on to its ranks, less any that whoever started it ignores, as nohup does."""
    numbers = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, *_FORWARDED)
    return [number for number in numbers if signal.getsignal(number) is not signal.SIG_IGN]


def run(config: Config, host: Host, command: Sequence[str]) -> Outcome:
    """Runs one worker until the job ends, and leaves the outcome at `config.outcome_path` too."""
    if failure := checkpoint_mount.check(config):
        outcome = Outcome(failure)
    else:
        with tempfile.TemporaryDirectory(prefix="roundel-", dir="/dev/shm") as scratch:
            outcome = _Worker(config, host, command, Path(scratch)).run()
    Path(config.outcome_path).write_text(protocol.write_outcome(outcome), encoding="utf-8")
    return outcome


class _Worker:
    def __init__(self, config: Config, host: Host, command: Sequence[str], scratch: Path) -> None:
        self._config, self._host, self._command, self._scratch = config, host, command, scratch
        self._wakeups: queue.SimpleQueue[None] = queue.SimpleQueue()  # The one queue that a signal handler may use.
        self._ranks: list[Rank] = []
        self._meter = Meter(config.processes)
        self._incarnation = secrets.token_hex(8)
        self._failures: list[Dated] = []  # Those that are no rank's.
        self._started = False
        self._stopped: Dated | None = None
        self._idle_since: float | None = None
        self._stopping_since: float | None = None
        self._signals_due = {signal.SIGTERM: _SETTLE_SECONDS, signal.SIGKILL: _SETTLE_SECONDS + config.grace_seconds}
        self._answered_at = self._complained_at = time.monotonic()
        for number in handled_signals():
            signal.signal(number, self._forward if number in _FORWARDED else self._on_stop_signal)
        signal.signal(signal.SIGCHLD, lambda *_: self._wake())

        Server(host.listen, config.metrics_port, metrics.handler(config.job, self._ranks))
        leads = config.worker == 0
        self._reserved = [reserve_port(host.listen) for _ in range(config.processes + leads)]
        ports = [holder.getsockname()[1] for holder in self._reserved]
        self._link: Leader | Follower
        if leads:
            ports.append(horovod.serve_rendezvous(host.listen).port)
            self._link = Leader(config, host=host.listen, token=host.token, wake=self._wake)
        else:
            self._link = Follower(config, token=host.token)
        self._member = Member(host.address, ports)

    def run(self) -> Outcome:
        while True:
            reap_orphans({rank.pid for rank in self._ranks if not rank.ended})
            report = self._report()
            directive = self._sync(report)
            if directive.outcome:
                self._link.close()
                if report.state != "running":
                    return directive.outcome
                self._signal(signal.SIGKILL)  # The job has given this worker up for lost, and gone on without it.
            elif self._stopped and report.state != "running" and self._has_lingered(report):
                return Outcome(self._stopped.failure, report.progress)
            elif directive.members and not self._started:
                self._start(directive.members)
                continue
            elif directive.action == "stop":
                self._started = True  # Too late to begin.
                self._stopping_since = self._stopping_since or time.monotonic()
            self._escalate()
            busy = report.state == "running" and self._stopping_since is None
            with contextlib.suppress(queue.Empty):
                # The larger the job, the less often each worker may take worker 0's time.
                self._wakeups.get(timeout=max(0.5 if busy else 0.05, self._config.workers / 500))

    def _has_lingered(self, report: Report) -> bool:
        """A worker that was told to stop waits a moment for the job's outcome, and no longer: others may be dead."""
        self._idle_since = self._idle_since or time.monotonic()
        return report.state == "waiting" or time.monotonic() - self._idle_since > _SETTLE_SECONDS

    def _wake(self) -> None:
        self._wakeups.put(None)

    def _report(self) -> Report:
        running = not all(rank.ended for rank in self._ranks)
        cause = first_cause([*self._failures, *(rank.failure for rank in self._ranks if rank.failure)])
        now = time.monotonic()
        return Report(
            gang=self._config.gang,
            worker=self._config.worker,
            incarnation=self._incarnation,
            member=self._member,
            state="running" if running else "ended" if self._started else "waiting",
            progress=self._meter.measure([rank.block.read() for rank in self._ranks], now if running else None),
            failure=cause.failure if cause and self._started else None,
            failure_age=now - cause.moment if cause else 0,
        )

    def _sync(self, report: Report) -> Directive:
        try:
            directive = self._link.sync(report)
        except OSError as error:
            return self._decide_alone(report, error)
        self._answered_at = time.monotonic()
        if directive.action == "wait" and not self._started:
            self._complain(f"waiting for all {self._config.workers} workers to start")
        return directive

    def _decide_alone(self, report: Report, error: OSError) -> Directive:
        where = f"worker 0 at {protocol.endpoint(self._link.peer, self._config.control_port)}"
        self._complain(f"cannot reach {where}: {error}")
        # Once the job has started, a refusal means that worker 0's agent is dead, and not merely cut off.
        limit = _SETTLE_SECONDS if isinstance(error, ConnectionRefusedError) else LOST_SECONDS
        if not self._started or time.monotonic() - self._answered_at < limit:
            return Directive("wait")
        if report.state == "running":
            return Directive("stop")
        lost = Failure(WORKER_LOST, f"{where} does not answer: {error}", 0)
        return Directive("exit", outcome=Outcome(self._stopped.failure if self._stopped else lost))

    def _complain(self, message: str) -> None:
        if time.monotonic() - self._complained_at > _PATIENT_SECONDS:
            self._complained_at = time.monotonic()
            say(message)

    def _start(self, members: Sequence[Member]) -> None:
        self._started = True
        for local_rank in range(self._config.processes):
            variables = environment.for_rank(
                self._config, members, local_rank, cpus=self._host.cpus, inherited=os.environ
            )
            path = self._scratch / f"progress-{local_rank}"
            variables[block.VARIABLE] = str(path)
            figures = block.Block.create(path)
            try:
                rank = Rank(self._command, variables, figures, worker=self._config.worker, on_exit=self._wake)
            except OSError as error:
                message = f"cannot run {self._command[0]!r}: {error.strerror}"
                code = 127 if isinstance(error, FileNotFoundError) else 126
                failure = Failure("CannotStart", message, self._config.worker, int(variables["RANK"]), code)
                self._failures.append(Dated(failure, time.monotonic()))
                return
            self._ranks.append(rank)

    def _on_stop_signal(self, number: int, _: object) -> None:
        now = time.monotonic()
        if self._stopped:
            if number == signal.SIGINT:  # A second Ctrl-C.
                self._signal(signal.SIGKILL)
            return
        message = f"worker {self._config.worker} was told to stop ({signal.strsignal(number)})"
        self._stopped = Dated(Failure(STOPPED, message, self._config.worker, exit_code=128 + number), now)
        # Ranks that have already finished were not interrupted. Those that exit 0 from here on were.
        if len(self._ranks) < self._config.processes or not all(rank.ended for rank in self._ranks):
            self._failures.append(self._stopped)
            self._stopping_since = now - _SETTLE_SECONDS
        self._wake()

    def _escalate(self) -> None:
        for number, delay in list(self._signals_due.items()):
            due = self._stopping_since is not None and time.monotonic() - self._stopping_since >= delay
            if due and self._signals_due.pop(number, 0):
                self._signal(number)

    def _signal(self, number: int) -> None:
        for rank in self._ranks:
            rank.stop(number)

    def _forward(self, number: int, _: object) -> None:
        for rank in self._ranks:
            rank.send(number)
