"""The channel and the CPU transport of a job that spans pods: shared memory within each, Gloo between them."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
import torch.distributed as dist

from roundel._native import Combine, PeerLost
from roundel.comm.errors import RankLostError
from roundel.comm.process_group import ProcessGroup, pack, unpack
from roundel.comm.shared_memory import SharedMemory
from roundel.comm.tree import FAN_OUT, Tree

_TREE_BYTES = 512 << 10  # What the busiest rank in the tree may receive before Gloo's ring is the quicker.
_FOLDS = {Combine.sum: np.add, Combine.min: np.minimum, Combine.max: np.maximum, Combine.product: np.multiply}


class Pods:
    def __init__(self, store: dist.Store, *, rank: int, size: int, pod_size: int, timeout: float) -> None:
        self._pod_size = pod_size
        self._local_rank = rank % pod_size
        self._small_bytes = _TREE_BYTES // min(size - 1, FAN_OUT)
        self._tree = Tree(store, rank=rank, size=size, timeout=timeout)
        self._world = ProcessGroup.gloo(dist.PrefixStore("world", store), rank=rank, size=size, timeout=timeout)
        self._pod: SharedMemory | None = None
        self._across = self._world  # This rank, and the one with its local rank in every other pod.
        if pod_size > 1:
            self._pod = SharedMemory(store, rank=rank, pod_size=pod_size, timeout=timeout)
            self._across = ProcessGroup.gloo(
                dist.PrefixStore(f"across/{self._local_rank}", store),
                rank=rank // pod_size,
                size=size // pod_size,
                timeout=timeout,
            )

    def exchange(self, message: bytes, waiting: Callable[[], None]) -> list[bytes]:
        return self._tree.exchange(message, waiting)

    def abandon(self, reason: str) -> None:
        self._tree.abandon(reason)
        if self._pod:
            self._pod.abandon(reason)

    def hang_up(self) -> None:
        self._tree.hang_up()
        if self._pod:
            self._pod.hang_up()

    def close(self) -> None:
        """Joins Gloo's threads. One that is still releasing a tensor when the interpreter exits aborts the process."""
        for group in {self._world, self._across}:
            group.close()

    def allreduce(self, tensors: Sequence[torch.Tensor], combine: Combine, scale: float) -> None:
        if sum(tensor.nbytes for tensor in tensors) <= self._small_bytes:
            self._allreduce_small(tensors, combine, scale)
            return
        with self._naming_the_lost():
            if self._pod is None:
                self._world.allreduce(tensors, combine, scale)
                return
            # Each value crosses the network once per pod, and the pod's ranks share that work.
            flat = pack(tensors)
            self._pod.allreduce([flat], combine, scale)
            parts = flat.tensor_split(self._pod_size)
            self._across.allreduce([parts[self._local_rank]], combine, 1)
            for local_rank, part in enumerate(parts):
                self._pod.broadcast([part], local_rank)
            unpack(flat, tensors)

    def broadcast(self, tensors: Sequence[torch.Tensor], root: int) -> None:
        root_pod, root_local_rank = divmod(root, self._pod_size)
        with self._naming_the_lost():
            if self._local_rank == root_local_rank:
                self._across.broadcast(tensors, root_pod)
            if self._pod:
                self._pod.broadcast(tensors, root_local_rank)

    def alltoall(
        self, sent: torch.Tensor, sent_rows: list[int], received: torch.Tensor, received_rows: list[int]
    ) -> None:
        with self._naming_the_lost():
            self._world.alltoall(sent, sent_rows, received, received_rows)

    def _allreduce_small(self, tensors: Sequence[torch.Tensor], combine: Combine, scale: float) -> None:
        tensors = [tensor.detach() for tensor in tensors]
        flat = pack(tensors)
        wide = flat.float() if flat.dtype in (torch.float16, torch.bfloat16) else flat
        mine = wide.numpy()

        def fold(children: list[bytes]) -> bytes:
            for child in children:
                _FOLDS[combine](mine, np.frombuffer(child, mine.dtype), out=mine)
            return mine.tobytes()

        with np.errstate(all="ignore"):
            result = np.frombuffer(self._tree.reduce(fold), mine.dtype)
            mine[:] = result if scale == 1 else result * scale
        with torch.inference_mode():
            if wide is not flat:
                flat.copy_(wide)
            unpack(flat, tensors)

    @contextlib.contextmanager
    def _naming_the_lost(self) -> Iterator[None]:
        """Gloo's errors give an address at best. The tree knows the rank."""
        try:
            with torch.inference_mode():
                yield
        except RuntimeError as error:
            if self._pod:  # Frees this pod's ranks, one of which may be the lost rank's neighbour in the tree.
                self._pod.abandon(str(error))
            if cause := self._tree.find_cause(0.2 if isinstance(error, PeerLost) else 2):
                raise RankLostError(cause) from error
            raise
