"""When to save, and which checkpoint to restore."""

import operator
import os
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, overload

import torch

from roundel import telemetry
from roundel.checkpoint import per_rank, transfer
from roundel.checkpoint.feedback import WithResiduals, before_save
from roundel.checkpoint.manifest import PER_RANK, CheckpointError
from roundel.checkpoint.per_rank import PerRank, RandomState, Stateful
from roundel.checkpoint.restoring import Listing, Objects, states
from roundel.checkpoint.saver import Saver
from roundel.checkpoint.snapshot import Snapshot
from roundel.comm.garbage import uncollected
from roundel.comm.ops.notes import share
from roundel.optim.groups import parameters_of

_COMMIT_SECONDS = 30.0  # How long commits may stay in memory alone.
_ASKED, _FAILED, _WRITING, _OLDER_WRITING, _OVERDUE = (1 << bit for bit in range(5))


class Checkpointer:
    """Saves and restores random state, and the objects given by keyword: any with `state_dict` and `load_state_dict`.

    Every rank makes every call. `directory` defaults to ROUNDEL_CHECKPOINT_DIR. `keep` is how many checkpoints stay,
    or None for all.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str] | None = None,
        *,
        every: int | None = None,
        keep: int | None = 3,
        **objects: Any,
    ) -> None:
        for option, value in (("every", every), ("keep", keep)):
            if value is not None and operator.index(value) < 1:
                raise ValueError(f"{option} is {value}, but it must be 1 or more, or None")
        self._objects = self._adopt(objects)._replace(random=self._random_sources(objects))
        self.directory = Path(directory or default_directory()).absolute()
        self._every, self._saver = every, Saver(self.directory, keep)
        self._is_prepared, self._was_stopped = every is None, False
        self._write_commit_at = 0.0
        self.has_restored = False
        # Fails now, and not hours later at the first save.
        Snapshot.of(states(self._objects.shared))
        per_rank.pack(states(self._objects.own))

    @property
    def latest(self) -> Path | None:
        """The folder last saved or restored. It waits for a save that is still being written."""
        self.wait()
        return self._saver.latest

    def restore(self) -> int:
        """Loads the newest sound checkpoint, from memory or disk, and gives its step; or 0 if there has been none."""
        saver, objects = self._saver, self._objects
        saver.settle_all_here()
        listing = Listing(self.directory)
        saver.stamp = listing.stamp
        if kept := saver.memory.find(Snapshot.of(states(objects.shared)).shards, since=listing.stamp):
            manifest, snapshot = kept
            step = objects.load(
                lambda live: (snapshot.step, transfer.spread(manifest, snapshot, live)), "the copy in memory"
            )
            saver.stamp, saver.history.saves = snapshot.stamp, listing.saves
            saver.latest = listing.finished[-1] if listing.finished else None
            if snapshot.stamp == listing.stamp:
                telemetry.note_saved(step)
            elif manifest["state"].keys() == {*objects.shared, PER_RANK}:  # Its write was cut short.
                saver.write_behind(snapshot)
        elif found := listing.load_newest(objects):
            (step, saver.latest), saver.history.saves = found, listing.saves
        else:
            telemetry.note_resumed(0)
            return 0
        telemetry.note_resumed(step)
        self.has_restored = True
        return step

    @classmethod
    def load(cls, directory: str | os.PathLike[str], /, **objects: Any) -> int:
        """Loads just these objects from one checkpoint's folder, or the newest within `directory`. Gives its step."""
        if not (found := Listing(Path(directory).absolute()).load_newest(cls._adopt(objects))):
            raise CheckpointError(f"there is no checkpoint in {directory}")
        return found[0]

    def step(self, step: int) -> bool:
        """Call it with the number of steps done. Saves, and says so, at multiples of `every`.

        When the job is being stopped it saves too, and SIGTERM follows.
        """
        news, due = self._confer(), self._every is not None and step % self._every == 0
        if news is not None and news & _ASKED:
            self._save_and_stop(step)
            return True
        if due:
            self.save(step, wait=False)
        elif news is not None and not self._is_prepared:  # Only after a step does an optimizer have its state.
            self._saver.prepare(self._snapshot(step, is_rehearsal=True))
        self._is_prepared |= news is not None
        return due

    @overload
    def save(self, step: int) -> Path: ...
    @overload
    def save(self, step: int, *, wait: bool) -> Path | None: ...
    def save(self, step: int, *, wait: bool = True) -> Path | None:
        """Gives the checkpoint's folder once it is on disk. Without `wait`, returns as soon as it is in memory."""
        began, snapshot = time.monotonic(), self._snapshot(step)
        folder = self._saver.write_now(snapshot) if wait else None
        if not wait:
            self._saver.write_soon(snapshot)
        telemetry.note(checkpoint_pause_seconds=time.monotonic() - began)
        return folder

    def commit(self, step: int) -> None:
        """Saves to memory, and never waits for the disk. That gets one commit in every half minute."""
        saver = self._saver
        older = saver.memory.older.writing
        mine = _WRITING * saver.is_writing | _OLDER_WRITING * bool(older and not older.done())
        news = self._confer(mine | _OVERDUE * (time.monotonic() >= self._write_commit_at)) or 0
        if news & _ASKED:
            self._save_and_stop(step)
            return
        if to_disk := news & (_OVERDUE | _WRITING) == _OVERDUE:
            self._write_commit_at = time.monotonic() + _COMMIT_SECONDS
        saver.write_soon(self._snapshot(step), to_disk=to_disk, replacing_newest=bool(news & _OLDER_WRITING))

    def write_last_commit(self) -> None:
        self._saver.catch_up()

    def wait(self) -> None:
        """Returns once every save is on disk, or raises for one that failed."""
        self._saver.settle()

    @classmethod
    def adapt(cls, name: str, given: Any) -> Stateful:
        if isinstance(given, torch.optim.Optimizer):
            return WithResiduals(given, lambda: parameters_of(given))
        if hasattr(given, "state_dict") and hasattr(given, "load_state_dict"):
            return given  # type: ignore[no-any-return]
        if hasattr(given, "set_epoch") and hasattr(given, "epoch"):
            return _Epoch(given)
        raise TypeError(f"{name} is a {type(given).__name__}, which has no state_dict and load_state_dict")

    @classmethod
    def _adopt(cls, objects: Mapping[str, Any]) -> Objects:
        if not objects:
            raise ValueError("name what to save, as in Checkpointer(model=model, optimizer=optimizer)")
        shared = {name: cls.adapt(name, each) for name, each in objects.items() if not isinstance(each, PerRank)}
        own = {name: cls.adapt(name, each.stateful) for name, each in objects.items() if name not in shared}
        return Objects(shared, own, {})

    def _random_sources(self, objects: Mapping[str, Any]) -> dict[str, Stateful]:
        return {"random state": RandomState()}

    def _confer(self, mine: int = 0) -> int | None:
        """Gives what any rank has to say, or None if some have joined."""
        mine |= _ASKED * (telemetry.is_asked_to_save() and not self._was_stopped) | _FAILED * self._saver.has_failed
        everyone, news = share(mine, kind="checkpoint step", joinable=True), 0
        for theirs in everyone:
            news |= theirs or 0
        if news & _FAILED:
            self.wait()
        return None if None in everyone else news

    def _save_and_stop(self, step: int) -> None:
        self.save(step)
        self._was_stopped = True
        telemetry.await_stop()

    @uncollected()
    def _snapshot(self, step: int, *, is_rehearsal: bool = False) -> Snapshot:
        if (step := operator.index(step)) < 0:
            raise ValueError(f"step is {step}, but it cannot be negative")
        shared, own, random = self._objects
        for name in () if is_rehearsal else sorted(shared):
            before_save(shared[name])
        return Snapshot.of({**states(shared), PER_RANK: per_rank.gather(states({**own, **random}))}, step)


class _Epoch:
    """All that torch's DistributedSampler has of state."""

    def __init__(self, sampler: Any) -> None:
        self._sampler = sampler

    def state_dict(self) -> dict[str, int]:
        return {"epoch": self._sampler.epoch}

    def load_state_dict(self, state_dict: dict[str, int]) -> None:
        self._sampler.set_epoch(state_dict["epoch"])


def default_directory() -> Path:
    if directory := os.environ.get("ROUNDEL_CHECKPOINT_DIR"):
        return Path(directory)
    if "ROUNDEL_JOB" in os.environ:
        raise CheckpointError("this job has nowhere to keep checkpoints: set spec.checkpoint.claimName in its manifest")
    return Path("checkpoints", Path(sys.argv[0]).stem)
