"""One start of one worker's ranks."""

import os
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from roundel.agent import checkpoint_mount, environment, inside, launchers, linux
from roundel.agent.causes import Dated, first_cause
from roundel.agent.environment import Start
from roundel.agent.processes import Launch, Process
from roundel.agent.protocol import CANNOT_START, FINISHED, LAUNCHER_REFUSED, STOPPED, Failure, Pace, Progress
from roundel.agent.stalls import ANSWER_SECONDS
from roundel.agent.throughput import Meter
from roundel.agent.warmth import Warmth
from roundel.telemetry import block

# After a failure the other ranks get a moment to fail by themselves: one of them may be the real cause.
SETTLE_SECONDS = 1.0
_LOOK_SECONDS = 0.25  # A launcher takes longer than this just to import torch.
_SIGNAL_SHARE = 0.9  # Of the grace period. Ranks that have not saved by then get their SIGTERM all the same.


class Generation:
    def __init__(
        self, start: Start, command: Sequence[str], scratch: Path, warmth: Warmth, on_exit: Callable[[], None]
    ) -> None:
        self.samples_per_step = 0.0  # Each rank's share, for a script that does not report its samples.
        self._warmth = warmth
        self._stepped_at, self._steps_seen = 0.0, 0
        self._saving_until: float | None = None
        self._inquiry, self._asked_at, self._answered = 0, 0.0, Pace()
        self.number, self.size = start.generation, len(start.members) * start.config.processes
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
            how = Launch(words, variables, start.barred_folder if rank else None)
            standby = warmth.take(len(self.processes), how)
            self.processes.append(
                Process(how, standby=standby, label=label, worker=config.worker, rank=rank, on_exit=on_exit)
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
        return self._signals_due is not None or self._saving_until is not None

    def cause(self) -> Dated | None:
        own = []
        for process, figures in zip(self.processes, self._blocks, strict=False):
            if dated := process.failure:
                failure = checkpoint_mount.explain(
                    dated.failure, self._start.config, is_barred=self._start.barred_folder is not None
                )
                own.append(replace(dated, failure=replace(failure, doubt=2) if figures.read().peer_lost else failure))
        return first_cause([*self._failures, *own])

    def ranks(self) -> Iterator[tuple[int, bool, block.Reading]]:
        """Each rank's number, whether it runs, and its figures."""
        for local_rank, figures in enumerate(self._blocks):
            owners = self.processes if self._start.config.per_worker else self.processes[local_rank : local_rank + 1]
            reading, each = figures.read(), self.samples_per_step
            if each and reading.steps:
                reading = replace(reading, samples=reading.steps * each, first_samples=each)
            yield self._first_rank + local_rank, any(not owner.ended for owner in owners), reading

    def progress(self) -> Progress:
        readings, config = [reading for *_, reading in self.ranks()], self._start.config
        progress = self._meter.measure(readings, None if self.ended else time.monotonic())
        is_shared = config.bars_other_ranks and config.processes > 1
        return replace(progress, ranks_barred=self._start.barred_folder is not None if is_shared else None)

    def pace(self) -> Pace:
        readings = [each.read() for each in self._blocks]
        last = max(readings, key=lambda each: each.last_step_at)
        if last.last_step_at > self._stepped_at:  # Counts can fall, when a script reports its first step.
            self._stepped_at, self._steps_seen = last.last_step_at, self._steps_seen + 1
        return replace(
            self._answered,
            steps=self._steps_seen,
            idle_seconds=time.monotonic() - last.last_step_at if last.steps else 0,
            step_seconds=(last.last_step_at - last.first_step_at) / max(1, last.steps - 1),
            is_warm=any(process.is_warm for process in self.processes),
        )

    @property
    def is_stalled(self) -> bool:
        return self._inquiry != 0

    def inquire(self, number: int) -> None:
        """Has the ranks say where they are, once for each number. 0 is for no stall."""
        if number and number != self._inquiry:
            self._asked_at = time.monotonic()
            self._tell(block.INQUIRY, number)
        self._inquiry = number
        if not number or number == self._answered.inquiry:
            return
        positions = [
            FINISHED if not runs else values[block.POSITION] if values[block.ANSWERED] == number else None
            for (_, runs, _), values in zip(self.ranks(), (each.values for each in self._blocks), strict=True)
        ]
        if None not in positions or time.monotonic() - self._asked_at > ANSWER_SECONDS:
            self._answered = Pace(inquiry=number, positions=positions)
            for process, position in zip(self.processes, positions, strict=False):
                if position is None and not self._start.config.per_worker:
                    linux.signal_handlers(inside.STACK_SIGNAL, linux.in_session(process.pid))

    def fail(self, failure: Failure) -> None:
        self._failures.append(Dated(failure, time.monotonic()))
        self.save_and_stop(delay=0) if failure.reason == STOPPED else self.stop(delay=0)

    def save_and_stop(self, delay: float = SETTLE_SECONDS) -> None:
        """Ranks with a Checkpointer first agree on a step, and save it."""
        if self.stopping:
            return
        if any(each.values[block.CAN_SAVE] for each in self._blocks):
            self._saving_until = time.monotonic() + _SIGNAL_SHARE * self._start.config.saving_seconds
            self._tell(block.SAVE_ASKED, 1)
        else:
            self._signal_after(delay, self._start.config.saving_seconds)

    def stop(self, delay: float = SETTLE_SECONDS) -> None:
        """After a failure, here or on another worker."""
        for process in self.processes:
            process.is_suspected = True
        self._signal_after(delay, self._start.config.grace_seconds)

    def _signal_after(self, delay: float, grace: float) -> None:
        at = time.monotonic() + delay
        if self._signals_due is None:
            self._signals_due = {signal.SIGTERM: at, signal.SIGKILL: at + grace}
        elif signal.SIGTERM in self._signals_due:
            self._signals_due[signal.SIGTERM] = min(at, self._signals_due[signal.SIGTERM])
        self._send_signals()

    def kill(self) -> None:
        self._signals_due = {signal.SIGKILL: 0}

    def tend(self) -> None:
        """Does what has become due. The worker calls it at every turn."""
        if self.ended:
            return
        now = time.monotonic()
        if all(process.ended for process in self.processes):
            self.ended = not linux.kill_descendants(self._warmth.pids())
        elif failures := [process.failure.failure for process in self.processes if process.failure]:
            self.stop(0 if any(each.is_certain for each in failures) else SETTLE_SECONDS)
        elif self._signals_due is None and (self._has_saved() or now > (self._saving_until or now)):
            self._signal_after(0, self._start.config.grace_seconds)
        elif not self.stopping and now - self._looked_at > _LOOK_SECONDS:
            self._looked_at = now
            any(self._refuses(linux.command_line(pid)) for pid in linux.descendants())
        self._send_signals()

    def _has_saved(self) -> bool:
        """Another worker may have asked for it."""
        states = [(each.values[block.CAN_SAVE], each.values[block.SAVE_DONE]) for each in self._blocks]
        return any(done for _, done in states) and all(done for can, done in states if can)

    def _send_signals(self) -> None:
        for number, at in list((self._signals_due or {}).items()):
            if self._signals_due and time.monotonic() >= at:
                del self._signals_due[number]
                for process in self.processes:
                    process.stop(number)
                self._tell(block.SIGNALLED, 1)

    def _tell(self, field: int, value: float) -> None:
        for each in self._blocks:
            each.values[field] = value

    def _refuses(self, command: Sequence[str]) -> bool:
        config = self._start.config
        if objection := launchers.objection(command, config, len(self._start.members)):
            self.fail(Failure(LAUNCHER_REFUSED, objection, config.worker))
        return objection is not None
