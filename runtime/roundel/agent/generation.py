"""One start of one worker's ranks."""

import os
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from roundel.agent import environment, launchers, linux
from roundel.agent.coordinator import Dated, first_cause
from roundel.agent.environment import Start
from roundel.agent.processes import Process
from roundel.agent.protocol import CANNOT_START, LAUNCHER_REFUSED, Failure, Progress
from roundel.agent.throughput import Meter
from roundel.telemetry import block

# After a failure the other ranks get a moment to fail by themselves: one of them may be the real cause.
SETTLE_SECONDS = 1.0
_LOOK_SECONDS = 0.25  # A launcher takes longer than this just to import torch.


class Generation:
    def __init__(self, start: Start, command: Sequence[str], scratch: Path, on_exit: Callable[[], None]) -> None:
        self.number = start.generation
        self.processes: list[Process] = []
        self.ended = False  # Its processes have, and all that they left behind.
        self._start = start
        self._failures: list[Dated] = []  # Those that are no process's.
        self._signals_due: dict[int, float] | None = None
        self._looked_at = 0.0
        config = start.config
        self._first_rank = config.worker * config.processes
        self._meter = Meter(config.processes)
        self._blocks = [block.Block.create(scratch / str(local_rank)) for local_rank in range(config.processes)]
        inherited = {**os.environ, block.VARIABLE: str(scratch)}

        def launch(variables: dict[str, str], label: str, rank: int | None) -> None:
            words = environment.expand(command, variables, inherited)
            if self._failures or self._refuses(words):
                return
            self.processes.append(
                Process(words, variables, label=label, worker=config.worker, rank=rank, on_exit=on_exit)
            )

        try:
            if config.per_worker:
                launch(environment.for_launcher(start, inherited), f"worker {config.worker}", None)
            else:
                for local_rank, rank in enumerate(range(self._first_rank, self._first_rank + config.processes)):
                    launch(environment.for_rank(start, local_rank, inherited), f"rank {rank}", rank)
        except OSError as error:
            code = 127 if isinstance(error, FileNotFoundError) else 126
            self.fail(Failure(CANNOT_START, f"cannot run {command[0]!r}: {error.strerror}", config.worker, None, code))

    @property
    def completed(self) -> bool:
        return not self._failures and all(process.completed for process in self.processes)

    @property
    def stopping(self) -> bool:
        return self._signals_due is not None

    def cause(self) -> Dated | None:
        own = []
        for process, figures in zip(self.processes, self._blocks, strict=False):
            if dated := process.failure:
                own.append(
                    replace(dated, failure=replace(dated.failure, doubt=2)) if figures.read().peer_lost else dated
                )
        return first_cause([*self._failures, *own])

    def ranks(self) -> Iterator[tuple[int, bool, block.Reading]]:
        """Each rank's number, whether it runs, and its figures."""
        for local_rank, figures in enumerate(self._blocks):
            owners = self.processes if self._start.config.per_worker else self.processes[local_rank : local_rank + 1]
            yield self._first_rank + local_rank, any(not each.ended for each in owners), figures.read()

    def progress(self) -> Progress:
        return self._meter.measure([each.read() for each in self._blocks], None if self.ended else time.monotonic())

    def fail(self, failure: Failure) -> None:
        self._failures.append(Dated(failure, time.monotonic()))
        self.stop(delay=0)

    def stop(self, delay: float = SETTLE_SECONDS) -> None:
        if self._signals_due is None:
            at = time.monotonic() + delay
            self._signals_due = {signal.SIGTERM: at, signal.SIGKILL: at + self._start.config.grace_seconds}

    def kill(self) -> None:
        self._signals_due = {signal.SIGKILL: 0}

    def tend(self) -> None:
        """Does what has become due. The worker calls it at every turn."""
        if self.ended:
            return
        now = time.monotonic()
        if all(process.ended for process in self.processes):
            self.ended = not linux.kill_descendants()
        elif any(process.failure for process in self.processes):
            self.stop()
        elif not self.stopping and now - self._looked_at > _LOOK_SECONDS:
            self._looked_at = now
            any(self._refuses(linux.command_line(pid)) for pid in linux.descendants())
        for number, at in list((self._signals_due or {}).items()):
            if self._signals_due and now >= at:
                del self._signals_due[number]
                for process in self.processes:
                    process.stop(number)

    def _refuses(self, command: Sequence[str]) -> bool:
        config = self._start.config
        if objection := launchers.objection(command, config, len(self._start.members)):
            self.fail(Failure(LAUNCHER_REFUSED, objection, config.worker))
        return objection is not None
