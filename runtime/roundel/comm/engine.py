"""This process's one connection to the other ranks."""

import atexit
import itertools
import os

import torch.distributed as dist

from roundel.comm.alone import Alone
from roundel.comm.cuda import Cuda
from roundel.comm.interfaces import Transport
from roundel.comm.pods import Pods
from roundel.comm.rendezvous import connect_store, gather_ranks
from roundel.comm.sequencer import Sequencer
from roundel.comm.settings import Placement, read_patience, read_placement
from roundel.comm.shared_memory import SharedMemory
from roundel.comm.stalls import StallWatch

_OWNER_VARIABLE = "ROUNDEL_RANK_OWNER"

_starts = itertools.count()


class Engine:
    def __init__(self) -> None:
        self.place = read_placement(os.environ)
        self.cuda: Cuda | None = None
        patience = read_patience(os.environ)
        rank, size, timeout = self.place.rank, self.place.size, patience.timeout
        self._link: Alone | SharedMemory | Pods = Alone()
        watch = None
        if size > 1:
            store = dist.PrefixStore(str(next(_starts)), connect_store(rank, timeout))
            pod_size = gather_ranks(store, self.place, patience)
            if pod_size == size:
                self._link = SharedMemory(store, rank=rank, pod_size=size, timeout=timeout)
            else:
                self._link = Pods(store, rank=rank, size=size, pod_size=pod_size, timeout=timeout)
            self._link.exchange(b"", lambda: None)  # Rank 0 holds the store, and must not exit while others need it.
            self.cuda = Cuda(dist.PrefixStore("nccl", store), rank=rank, size=size, timeout=timeout)
            watch = StallWatch(store, self.place, patience)
        self.cpu: Transport = self._link
        self.sequencer = Sequencer(self._link, self.place, patience, watch)

    def close(self) -> None:
        failed = self.sequencer.has_failed
        self.sequencer.close()
        self.hang_up()
        if isinstance(self._link, Pods):
            self._link.close()
        if self.cuda:
            self.cuda.close(failed=failed)

    def hang_up(self) -> None:
        self._link.hang_up()


_engine: Engine | None = None
_inherited: Engine | None = None  # A forked child lacks its threads, and so must never let go of it.
_parents_place: Placement | None = None


def init() -> None:
    """Connects to the other ranks. Every rank calls it before anything else; calling it again does nothing.

    In a rank's child process, such as a DataLoader worker that imports the script again, it connects to nothing.
    """
    global _engine, _parents_place
    place = read_placement(os.environ)
    seat = f"{place.rank} {os.environ.get('MASTER_PORT')}"
    pid, _, taken = os.environ.get(_OWNER_VARIABLE, "").partition(" ")
    if place.size > 1 and taken == seat and pid != str(os.getpid()):
        _parents_place = place
    elif _engine is None:
        _engine = Engine()
        os.environ[_OWNER_VARIABLE] = f"{os.getpid()} {seat}"


@atexit.register
def shutdown() -> None:
    """Disconnects. It also happens at exit."""
    global _engine
    closing, _engine = _engine, None
    if closing:
        closing.close()


def is_initialized() -> bool:
    return _engine is not None


def current() -> Engine:
    if _engine is None:
        if _parents_place:
            raise RuntimeError("a child process of a rank, such as a DataLoader worker, cannot run collectives")
        raise ValueError("Roundel is not initialized: call init() first")
    return _engine


def placement() -> Placement:
    """Unlike the engine, this is still there in a child process: a dataset may ask for its rank."""
    return _parents_place if _engine is None and _parents_place else current().place


def _leave_to_parent() -> None:
    """A child that held the connections open would hide its parent's death from the other ranks."""
    global _engine, _inherited, _parents_place
    if _engine:
        _inherited, _parents_place, _engine = _engine, _engine.place, None
        _inherited.hang_up()


os.register_at_fork(after_in_child=_leave_to_parent)
