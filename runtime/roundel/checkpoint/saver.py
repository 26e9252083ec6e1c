"""Takes snapshots to disk: at once, or through memory and in the background."""

import functools
import os
import time
import weakref
from collections.abc import Callable
from concurrent import futures
from concurrent.futures import Future
from pathlib import Path

from roundel import telemetry
from roundel.checkpoint import rank_zero, threads, writing
from roundel.checkpoint.folder import History
from roundel.checkpoint.manifest import CheckpointError
from roundel.checkpoint.memory import Memory
from roundel.checkpoint.slots import Contents
from roundel.checkpoint.snapshot import Snapshot, describe
from roundel.checkpoint.tree import Array
from roundel.comm import engine
from roundel.comm.group import Group
from roundel.comm.ops.notes import share
from roundel.comm.ops.terms import abridge

_writers: "weakref.WeakValueDictionary[Path, Saver]" = weakref.WeakValueDictionary()


class Saver:
    """Its methods are collective, bar the properties and `settle`."""

    def __init__(self, directory: Path, keep: int | None) -> None:
        self.directory, self._resolved = directory, directory.resolve()
        self.history, self.memory = History(directory, keep), Memory.of(self._resolved)
        self.latest: Path | None = None
        self.stamp = 0  # Of the newest snapshot known. It orders those in memory and those on disk.
        self._rank = engine.current().place.rank
        self._count, self._unfinished = 0, engine.current().unfinished
        self._unwritten: Callable[[], Snapshot] | None = None
        self._pending: list[Future[Path]] = []
        shared = os.environ.get("ROUNDEL_CHECKPOINT_ACCESS") == "AllWrite" and os.environ.get("ROUNDEL_CHECKPOINT_DIR")
        self._all_write = bool(shared and directory.is_relative_to(shared))
        threads.for_files()  # No thread can be started once the interpreter is exiting.

    @property
    def is_writing(self) -> bool:
        return not all(each.done() for each in self._pending)

    @property
    def has_failed(self) -> bool:
        return any(each.done() and each.exception() for each in self._pending)

    def settle(self, until: Future[Path] | None = None) -> None:
        """Waits for the writes, or for those up to one. Each that fails does so on every rank, and is raised once."""
        while self._pending and (until is None or until in self._pending):
            future = self._pending[0]
            futures.wait([future])
            self._unfinished.discard(self._pending.pop(0))
            future.result()

    def settle_all_here(self) -> None:
        """Another Checkpointer of this process may be writing in the same folder."""
        for saver in {self, _writers.get(self._resolved, self)}:
            saver.settle()

    def write_now(self, snapshot: Snapshot) -> Path:
        self._take_directory()
        self.settle()
        self._unwritten = None
        return self._write(engine.world(), snapshot._replace(stamp=self._agree(snapshot)), self._name(snapshot))

    def prepare(self, snapshot: Snapshot) -> None:
        self.memory.make_room(Contents(snapshot, self._rank))

    def write_soon(self, snapshot: Snapshot, *, to_disk: bool = True, replacing_newest: bool = False) -> None:
        """Returns once it is in memory. Without room there, it is `write_now`."""
        self._take_directory()
        if writing := (self.memory.newest if replacing_newest else self.memory.older).writing:
            self.settle(until=writing)
        contents = Contents(snapshot, self._rank)
        if not self.memory.make_room(contents):
            self.write_now(snapshot)
            self.memory.release()
            return
        slot = self.memory.keep(contents, self._agree(snapshot), replacing_newest=replacing_newest)
        self._unwritten = functools.partial(slot.read, contents.manifest, snapshot.shards)
        if to_disk:
            self.catch_up()

    def catch_up(self) -> None:
        """Starts to write the newest snapshot, if that is in memory alone."""
        if self._unwritten:
            self.write_behind(self._unwritten())

    def write_behind(self, kept: Snapshot) -> None:
        """`kept` is in the newest slot."""
        self._take_directory()
        connected, self._unwritten = engine.current(), None
        job = functools.partial(self._write, connected.background(), kept, self._name(kept))
        self.memory.newest.writing = future = threads.for_saves().submit(job)
        self._pending.append(future)
        unfinished = self._unfinished = connected.unfinished
        unfinished.add(future)
        future.add_done_callback(lambda done: None if done.exception() else unfinished.discard(done))

    def _agree(self, snapshot: Snapshot) -> int:
        """Gives the snapshot's stamp."""
        tables = abridge([describe(Array(*each)) for each in snapshot.shards.items()])
        stamp = None if self._rank else max(time.time_ns(), self.stamp + 1)
        self.stamp = int(share(stamp, kind="checkpoint save", step=snapshot.step, tables=tables)[0])
        return self.stamp

    def _take_directory(self) -> None:
        """Two histories in one folder would resume from, and prune, each other's checkpoints."""
        if (other := _writers.get(self._resolved, self)) is not self:
            other.settle()
            if self._count or (other.latest, other.stamp) != (self.latest, self.stamp):
                raise CheckpointError(f"another Checkpointer saves in {self.directory}; give each its own `directory`")
        _writers[self._resolved] = self

    def _name(self, snapshot: Snapshot) -> str:
        self._count += 1
        return f"{self._count:04}-step-{snapshot.step}"

    def _write(self, group: Group, snapshot: Snapshot, name: str) -> Path:
        began = time.monotonic()
        try:
            save = writing.write(group, snapshot, lambda: self.history.begin(name), all_write=self._all_write)
            rank_zero.on_rank_zero(lambda: self.history.record(save), kind="checkpoint pruning", group=group)
        except CheckpointError as error:
            self.history.discard(name)
            message = f"cannot save step {snapshot.step} in {self.directory}: {error}"
            raise CheckpointError(message) from error.__cause__
        self.memory.note_on_disk(snapshot.stamp)
        telemetry.note_saved(snapshot.step)
        telemetry.note(checkpoint_write_seconds=time.monotonic() - began)
        self.latest = save
        return save
