"""The channel and the transport between the CPU ranks of one pod, on the kernels in csrc/collective/."""

import contextlib
import itertools
import math
import os
import secrets
import socket
import struct
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist

from roundel._native import Combine, Dtype, Window
from roundel.comm.errors import RankLostError

DTYPES: dict[torch.dtype, Dtype] = {getattr(torch, name): dtype for name, dtype in Dtype.__members__.items()}

# Small chunks stay in the cache. When ranks share cores each barrier costs a context switch, so few are better.
_CHUNK_BYTES = 128 << 10
_CROWDED_CHUNK_BYTES = 1 << 20


def _spans(tensors: Sequence[torch.Tensor]) -> list[tuple[int, int]]:
    return [(tensor.data_ptr(), tensor.nbytes) for tensor in tensors]


def _runs(tensor: torch.Tensor, rows: list[int]) -> list[tuple[int, int]]:
    row_bytes = math.prod(tensor.shape[1:]) * tensor.element_size()
    sizes = [count * row_bytes for count in rows]
    return list(zip(itertools.accumulate(sizes, initial=tensor.data_ptr()), sizes, strict=False))


class SharedMemory:
    """The memory has no name: it is handed out over a Unix socket, and vanishes with the last rank."""

    def __init__(self, store: dist.Store, *, rank: int, pod_size: int, timeout: float) -> None:
        local_rank = rank % pod_size
        first = rank - local_rank
        key = f"shared memory/{first}"

        def attach(fd: int, chunk_bytes: int) -> None:
            self._window = Window(fd, local_rank, pod_size, first, chunk_bytes, timeout)

        if local_rank == 0:
            _offer(store, key, attach, guests=pod_size - 1, timeout=timeout)
        else:
            _accept(store, key, attach, timeout=timeout)

    def exchange(self, message: bytes, waiting: Callable[[], None]) -> list[bytes]:
        self._window.post(message)
        while (messages := self._window.collect(message, 0.05)) is None:
            waiting()
        return messages

    def abandon(self, reason: str) -> None:
        self._window.abandon(reason[:500])

    def hang_up(self) -> None:
        del self._window

    def allreduce(self, tensors: Sequence[torch.Tensor], combine: Combine, scale: float) -> None:
        self._window.allreduce(_spans(tensors), DTYPES[tensors[0].dtype], combine, scale)

    def broadcast(self, tensors: Sequence[torch.Tensor], root: int) -> None:
        self._window.broadcast(_spans(tensors), root)

    def alltoall(
        self, sent: torch.Tensor, sent_rows: list[int], received: torch.Tensor, received_rows: list[int]
    ) -> None:
        self._window.alltoall(_runs(sent, sent_rows), _runs(received, received_rows))


def _offer(store: dist.Store, key: str, attach: Callable[[int, int], None], *, guests: int, timeout: float) -> None:
    fd = os.memfd_create("roundel")
    os.ftruncate(fd, Window.file_bytes(guests + 1))
    chunk_bytes = _CROWDED_CHUNK_BYTES if guests >= len(os.sched_getaffinity(0)) else _CHUNK_BYTES
    attach(fd, chunk_bytes)
    with contextlib.ExitStack() as stack:
        listener = stack.enter_context(socket.socket(socket.AF_UNIX))
        listener.settimeout(timeout)
        name = f"roundel-{secrets.token_hex(16)}"
        listener.bind(f"\0{name}")
        listener.listen(guests)
        store.set(key, name)
        links: list[socket.socket] = []
        while len(links) < guests:
            link = stack.enter_context(listener.accept()[0])
            _, user, _ = struct.unpack("3i", link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
            if user == os.geteuid():
                socket.send_fds(link, [str(chunk_bytes).encode()], [fd])
                links.append(link)
        if not all(link.recv(1) for link in links):
            raise RankLostError("init(): another rank of this pod exited")
        # Closing the links tells the guests that everyone has attached.


def _accept(store: dist.Store, key: str, attach: Callable[[int, int], None], *, timeout: float) -> None:
    with socket.socket(socket.AF_UNIX) as link:
        link.settimeout(timeout)
        link.connect(b"\0" + store.get(key))
        chunk_bytes, fds, _, _ = socket.recv_fds(link, 32, 1)
        if not fds:
            raise RankLostError("init(): the first rank of this pod exited")
        os.set_inheritable(fds[0], False)
        attach(fds[0], int(chunk_bytes))
        link.sendall(b".")
        link.recv(1)
