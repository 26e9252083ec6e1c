"""This process's one connection to the other ranks."""

import atexit
import dataclasses
import itertools
import math
import multiprocessing.util
import os
import sys
import traceback
from collections.abc import Mapping, Sequence
from concurrent import futures
from concurrent.futures import Future
from typing import Any

import torch.distributed as dist

from roundel.comm import buffers, timeline
from roundel.comm.errors import RankLostError, name_ranks
from roundel.comm.group import Group
from roundel.comm.launch_order import LaunchOrder
from roundel.comm.members import Members
from roundel.comm.rendezvous import connect_store, gather_ranks
from roundel.comm.settings import Patience, Placement, read_patience, read_placement

_OWNER_VARIABLE = "ROUNDEL_RANK_OWNER"

_starts = itertools.count()


class Engine:
    def __init__(self, place: Placement) -> None:
        self.place = place
        self.order = LaunchOrder()
        self._patience = read_patience(os.environ)
        self._groups_made = itertools.count()
        self._store: dist.Store | None = None
        pod_size: int | None = 1
        if place.size > 1:
            self._store = dist.PrefixStore(str(next(_starts)), connect_store(place.rank, self._patience.timeout))
            pod_size = gather_ranks(self._store, place, self._patience)
        self.is_homogeneous, self._pod_size = pod_size is not None, pod_size or 1
        everyone = tuple(range(place.size))
        self.world = self._join_group(next(self._groups_made), everyone)
        self.set_ids = {everyone: 0}  # Every process set, by its ranks.
        self.subsets: dict[tuple[int, ...], Group] = {}  # Those that this rank is in, bar the global one.
        self._background: Group | None = None
        self.unfinished: set[Future[Any]] = set()  # Work in that group, until it succeeds or its failure is raised.

    def background(self) -> Group:
        """All ranks again, for another thread. The first call is collective."""
        if self._background is None:
            # A rank that multiprocessing has forked runs these at its end, and not those of atexit.
            multiprocessing.util.Finalize(None, _shut_down_at_exit, exitpriority=0)
            patience = dataclasses.replace(self._patience, stall=math.inf, is_background=True)
            self._background = self._join_group(next(self._groups_made), self.world.members.ranks, patience)
        return self._background

    def all_groups(self) -> list[Group]:
        return [*self.groups, *filter(None, [self._background])]

    @property
    def groups(self) -> list[Group]:
        return [self.world, *self.subsets.values()]

    def connect(self, ranks: tuple[int, ...]) -> None:
        """Every rank calls it, so that all number the groups alike."""
        number = next(self._groups_made)
        if self.place.rank in ranks:
            self.subsets[ranks] = self._join_group(number, ranks)

    def _join_group(self, number: int, ranks: tuple[int, ...], patience: Patience | None = None) -> Group:
        # A client of its own, since a wait in the store holds up the client's other threads.
        client = self._store.clone() if self._store and number else self._store
        store = client and dist.PrefixStore(f"group/{number}", client)
        members = Members(ranks, ranks.index(self.place.rank))
        try:
            return Group(
                number,
                members,
                store,
                job_pod_size=self._pod_size,
                patience=patience or self._patience,
                order=self.order,
            )
        except (TimeoutError, ConnectionError, dist.DistError) as error:
            raise RankLostError(f"{name_ranks(ranks)} could not connect, as if one had exited: {error}") from error


_engine: Engine | None = None
_inherited: Engine | None = None  # A forked child lacks its threads, and so must never let go of it.
_parents_place: Placement | None = None


def start(comm: Sequence[int] | None) -> None:
    global _engine, _parents_place
    place = read_placement(os.environ)
    if comm is not None and not (isinstance(comm, Sequence) and sorted(comm) in ([], list(range(place.size)))):
        raise ValueError("init() always connects every rank, without MPI. For some of them, use add_process_set().")
    seat = f"{place.rank} {os.environ.get('MASTER_PORT')}"
    pid, _, taken = os.environ.get(_OWNER_VARIABLE, "").partition(" ")
    if place.size > 1 and taken == seat and pid != str(os.getpid()):
        _parents_place = place
    elif _engine is None:
        if (path := os.environ.get("HOROVOD_TIMELINE", "")) not in ("", "DYNAMIC") and pid in ("", str(os.getpid())):
            timeline.start(path, place.rank, mark_rounds=os.environ.get("HOROVOD_TIMELINE_MARK_CYCLES", "0") != "0")
        buffers.prime_malloc()
        _engine = Engine(place)
        os.environ[_OWNER_VARIABLE] = f"{os.getpid()} {seat}"


def shutdown() -> None:
    """Waits for checkpoints that are being written, and disconnects. It also happens at exit."""
    global _engine
    groups = _engine.all_groups() if _engine else []
    for group in groups:
        group.sequencer.refuse_reentry()
    try:
        for work in futures.wait(list(_engine.unfinished if _engine else ())).done:
            work.result()
    finally:
        _engine = None
        for group in groups:
            group.close()
        for group in groups:
            group.cuda.close()
        timeline.stop()


@atexit.register
def _shut_down_at_exit() -> None:
    """Python would print the error, and exit 0 all the same."""
    try:
        shutdown()
    except Exception:
        if not hasattr(sys, "last_value"):  # Or the script has failed already, and said why.
            traceback.print_exc()
            sys.stdout.flush()
            os._exit(1)


def is_initialized() -> bool:
    return _engine is not None


def current() -> Engine:
    if _engine is None:
        if _parents_place:
            raise RuntimeError("a child process of a rank, such as a DataLoader worker, cannot run collectives")
        raise ValueError("Roundel is not initialized: call init() first")
    return _engine


def world() -> Group:
    return (_engine or current()).world


def set_ids() -> Mapping[tuple[int, ...], int]:
    """A forked child still has them."""
    known = _engine or _inherited
    return known.set_ids if known else {}


def placement() -> Placement:
    """Unlike the engine, this is still there in a child process: a dataset may ask for its rank."""
    return _parents_place if _engine is None and _parents_place else current().place


def _leave_to_parent() -> None:
    """A child that held the connections open would hide its parent's death from the other ranks."""
    global _engine, _inherited, _parents_place
    if _engine:
        _inherited, _parents_place, _engine = _engine, _engine.place, None
        for group in _inherited.all_groups():
            group.sequencer.disown()
            group.cpu.hang_up()
    timeline.current = None


os.register_at_fork(after_in_child=_leave_to_parent)
