"""Worker 0's view of the whole job: when to start, when to stop, and what came first. It does no I/O."""

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass

from roundel.agent.protocol import DISRUPTIONS, WORKER_LOST, Directive, Failure, Member, Outcome, Progress, Report

LOST_SECONDS = 60.0
_FRESH_SECONDS = 15.0  # At the start, a worker that has been silent for longer may be a pod that is already gone.
_LINGER_SECONDS = 5.0


@dataclass(frozen=True)
class Dated:
    failure: Failure
    moment: float


def first_cause(failures: Iterable[Dated]) -> Dated | None:
    """To the survivors a lost pod looks like an ordinary error, so a disruption outranks whatever came before it."""
    return min(
        failures,
        key=lambda each: (each.failure.reason not in DISRUPTIONS, each.failure.secondary, each.moment),
        default=None,
    )


class Coordinator:
    def __init__(self, *, workers: int, gang: int) -> None:
        self._workers, self._gang = workers, gang
        self._reports: dict[int, Report] = {}
        self._heard: dict[int, float] = {}
        self._members: list[Member] | None = None
        self._failures: dict[int, Dated] = {}
        self._ended: set[int] = set()
        self._outcome: Outcome | None = None
        self._decided_at = 0.0
        self._told: set[int] = set()

    def hear(self, report: Report, now: float) -> Directive:
        worker = report.worker
        if report.gang != self._gang or not 0 <= worker < self._workers:
            raise ValueError(f"worker {worker} of gang {report.gang} does not belong here")
        if self._members and report.incarnation != self._reports[worker].incarnation:
            self._lose(worker, "was replaced", now)
        elif worker not in self._ended:
            self._note(report, now)
        if self._members is None:
            return Directive("wait")
        if worker == 0:  # Its own agent is always here, and so serves as the clock.
            for silent in [each for each, heard in self._heard.items() if now - heard > LOST_SECONDS]:
                self._lose(silent, f"has not answered for {LOST_SECONDS:.0f} s", now)
        if self._outcome is None and len(self._ended) == self._workers:
            cause = first_cause(self._failures.values())
            self._outcome, self._decided_at = Outcome(cause.failure if cause else None, self.progress()), now
        if self._outcome:
            self._told.add(worker)
            others_know = len(self._told) == self._workers or now - self._decided_at > _LINGER_SECONDS
            return Directive("exit", outcome=self._outcome) if worker or others_know else Directive("wait")
        if self._failures:
            return Directive("stop")
        return Directive("run", members=self._members if report.state == "waiting" else None)

    def progress(self) -> Progress:
        """Worker 0's figures, with the samples of all."""
        if 0 not in self._reports:
            return Progress()
        rates = [rate for each in self._reports.values() if (rate := each.progress.samples_per_second) is not None]
        return dataclasses.replace(self._reports[0].progress, samples_per_second=sum(rates) if rates else None)

    def _note(self, report: Report, now: float) -> None:
        self._reports[report.worker], self._heard[report.worker] = report, now
        if report.failure:
            self._failures[report.worker] = Dated(report.failure, now - report.failure_age)
        if report.state == "ended":
            self._ended.add(report.worker)
        complete = self._members is None and len(self._reports) == self._workers
        if complete and now - min(self._heard.values()) < _FRESH_SECONDS:
            self._members = [self._reports[worker].member for worker in range(self._workers)]

    def _lose(self, worker: int, how: str, now: float) -> None:
        if worker not in self._ended:
            message = f"worker {worker} at {self._reports[worker].member.address} {how}"
            self._failures[worker] = Dated(Failure(WORKER_LOST, message, worker), now)
            self._ended.add(worker)
            self._told.add(worker)
