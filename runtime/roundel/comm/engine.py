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
        self.sequencer.close()
        self.hang_up()
        if isinstance(self._link, Pods):
            self._link.close()
        if self.cuda:
            self.cuda.close()

    def hang_up(self) -> None:
        self._link.hang_up()


_engine: Engine | None = None
_inherited: Engine | None = None


def init() -> None:
    """Connects to the other ranks. Every rank calls it before anything else; calling it again does nothing."""
    global _engine
    if _inherited and _inherited.place.size > 1:
        raise RuntimeError("init() was called in a forked child of a rank; only the rank itself can communicate")
    _engine = _engine or Engine()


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
        if _inherited:
            raise RuntimeError("a forked child of a rank, such as a DataLoader worker, cannot run collectives")
        raise ValueError("Roundel is not initialized: call init() first")
    return _engine


def placement() -> Placement:
    """Unlike the engine, this is still there in a forked child: a dataset may ask for its rank."""
    return (_engine or _inherited or current()).place


def _leave_to_parent() -> None:
    """A child that held the connections open would hide its parent's death from the other ranks."""
    global _engine, _inherited
    if _engine:
        _inherited, _engine = _engine, None
        _inherited.hang_up()


os.register_at_fork(after_in_child=_leave_to_parent)
