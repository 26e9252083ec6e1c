"""The channel and the transport between the CPU ranks of one pod."""

import contextlib
import os
import secrets
import socket
from collections.abc import Callable

import torch.distributed as dist

from roundel._native import Window
from roundel.comm.errors import RankLostError
from roundel.comm.members import Members
from roundel.comm.settings import count_cores
from roundel.comm.transports.native import NativeTransport
from roundel.telemetry.keeping import is_own_user, new_file

# Small chunks stay in the cache. When ranks share cores each barrier costs a context switch, so few are better.
_CHUNK_BYTES = 128 << 10
_CROWDED_CHUNK_BYTES = 1 << 20


class SharedMemory(NativeTransport):
    """The memory has no name: it is handed out over a Unix socket, and vanishes with the last rank."""

    _medium: Window

    def __init__(self, store: dist.Store, members: Members, *, timeout: float) -> None:
        key = f"shared memory/{members.ranks[0]}"

        def attach(fd: int, chunk_bytes: int) -> None:
            self._medium = Window(fd, members.index, members.ranks, chunk_bytes, timeout)

        if members.index == 0:
            _offer(store, key, attach, guests=members.size - 1, timeout=timeout)
        else:
            _accept(store, key, attach, timeout=timeout)

    def exchange(self, message: bytes, waiting: Callable[[], None]) -> list[bytes]:
        self._medium.post(message)
        while (messages := self._medium.collect(message, 0.05)) is None:
            waiting()
        return messages

    def abandon(self, reason: str) -> None:
        self._medium.abandon(reason[:500])

    def hang_up(self) -> None:
        del self._medium

    def close(self) -> None:
        """It has no threads."""


def _offer(store: dist.Store, key: str, attach: Callable[[int, int], None], *, guests: int, timeout: float) -> None:
    fd = new_file("roundel")
    os.ftruncate(fd, Window.file_bytes(guests + 1))
    chunk_bytes = _CROWDED_CHUNK_BYTES if guests >= count_cores() else _CHUNK_BYTES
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
            if is_own_user(link):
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
