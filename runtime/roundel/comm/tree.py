"""The channel of a job that spans pods: messages go up a tree of TCP connections to rank 0, and come back down.

Gloo could carry them, but it cannot say which rank is gone, and cannot pass the reason on. Small tensors are reduced
along the tree too: one trip up and down is several times quicker than Gloo's ring.
"""

import contextlib
import json
import math
import os
import secrets
import select
import socket
import struct
import time
from collections.abc import Callable, Iterable

import torch.distributed as dist

from roundel.comm.errors import RankLostError
from roundel.comm.rendezvous import own_address

FAN_OUT = 16
_EAGER_SECONDS = 200e-6  # Polling for this long usually spares a sleep, which costs more than the trip itself.

_HEADER = struct.Struct("!cI")
_HELLO = struct.Struct("!16sI")
# A frame's kind. SAME holds the one message that all the ranks it speaks for sent; MIXED maps messages to ranks.
_SAME, _MIXED, _DATA, _ABANDONED = b"=", b"*", b"#", b"!"

_Frame = tuple[bytes, bytes]


class Tree:
    def __init__(self, store: dist.Store, *, rank: int, size: int, timeout: float, fan_out: int = FAN_OUT) -> None:
        self._rank, self._size, self._fan_out = rank, size, fan_out
        self._timeout = timeout
        self._children = self._children_of(rank)
        self._parent = (rank - 1) // fan_out if rank else None
        self._links: dict[int, socket.socket] = {}
        self._cause: str | None = None
        if self._children:
            self._admit_children(store, timeout)
        if self._parent is not None:
            host, port, password = json.loads(store.get(f"tree/{self._parent}"))
            self._links[self._parent] = socket.create_connection((host, port), timeout)
            self._links[self._parent].sendall(_HELLO.pack(bytes.fromhex(password), rank))
        self._poll = select.poll()
        self._rank_at = {link.fileno(): peer for peer, link in self._links.items()}
        for link in self._links.values():
            link.settimeout(None)  # Python's own timeout would cost a second system call each time.
            for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
                link.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", math.ceil(timeout), 0))
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._poll.register(link, select.POLLIN)

    def exchange(self, message: bytes, waiting: Callable[[], None]) -> list[bytes]:
        kind, body = self._up_and_down(lambda frames: self._merge(message, frames), waiting)
        if kind == _SAME:
            return []
        messages = [b""] * self._size
        for text, ranks in json.loads(body).items():
            encoded = text.encode()
            for rank in ranks:
                messages[rank] = encoded
        return messages

    def reduce(self, fold: Callable[[list[bytes]], bytes]) -> bytes:
        """`fold` adds this rank's part to its children's results, which come in rank order. Gives rank 0's result."""
        deadline = time.monotonic() + self._timeout

        def waiting() -> None:
            if time.monotonic() > deadline:
                raise RankLostError(f"a neighbour of rank {self._rank} stopped in the middle of a collective")

        return self._up_and_down(lambda frames: (_DATA, fold([frames[each][1] for each in self._children])), waiting)[1]

    def abandon(self, reason: str) -> None:
        self._send(self._links, (_ABANDONED, reason.encode()))

    def find_cause(self, seconds: float) -> str | None:
        """After a transport has failed: listens for a while for who is to blame."""
        deadline = time.monotonic() + seconds
        with contextlib.suppress(RankLostError):
            while self._cause is None and time.monotonic() < deadline:
                for fd, _ in self._poll.poll(20):
                    self._read_frame(self._rank_at[fd])
        return self._cause

    def hang_up(self) -> None:
        for link in self._links.values():
            link.close()

    def _up_and_down(self, combine: Callable[[dict[int, _Frame]], _Frame], waiting: Callable[[], None]) -> _Frame:
        frame = combine(self._receive(len(self._children), waiting))
        if self._parent is not None:
            self._send([self._parent], frame)
            frame = self._receive(1, waiting)[self._parent]
        self._send(self._children, frame)
        return frame

    def _children_of(self, rank: int) -> range:
        return range(rank * self._fan_out + 1, min(self._size, (rank + 1) * self._fan_out + 1))

    def _subtree(self, rank: int) -> list[int]:
        return [rank, *(below for child in self._children_of(rank) for below in self._subtree(child))]

    def _admit_children(self, store: dist.Store, timeout: float) -> None:
        family, host = own_address()
        password = secrets.token_bytes(16)
        with socket.create_server((host, 0), family=family) as listener:
            listener.settimeout(timeout)
            store.set(f"tree/{self._rank}", json.dumps([host, listener.getsockname()[1], password.hex()]))
            while len(self._links) < len(self._children):
                link, _ = listener.accept()
                link.settimeout(5)
                with contextlib.suppress(OSError, struct.error):
                    offered, child = _HELLO.unpack(link.recv(_HELLO.size, socket.MSG_WAITALL))
                    if secrets.compare_digest(offered, password):
                        self._links[child] = link
                        continue
                link.close()

    def _merge(self, message: bytes, frames: dict[int, _Frame]) -> _Frame:
        if all(frame == (_SAME, message) for frame in frames.values()):
            return _SAME, message
        senders = {message.decode(): [self._rank]}
        for child, (kind, body) in frames.items():
            theirs = {body.decode(): self._subtree(child)} if kind == _SAME else json.loads(body)
            for text, ranks in theirs.items():
                senders.setdefault(text, []).extend(ranks)
        return _MIXED, json.dumps(senders).encode()

    def _send(self, peers: Iterable[int], frame: _Frame) -> None:
        data = _HEADER.pack(frame[0], len(frame[1])) + frame[1]
        for peer in peers:
            with contextlib.suppress(OSError):  # The next read meets the same fault, and first any word of its cause.
                self._links[peer].sendall(data)

    def _receive(self, count: int, waiting: Callable[[], None]) -> dict[int, _Frame]:
        """Only the expected peers have anything to say, but all are watched, since any may be lost."""
        frames: dict[int, _Frame] = {}
        eager_until = time.monotonic() + _EAGER_SECONDS
        while len(frames) < count:
            eager = time.monotonic() < eager_until
            ready = self._poll.poll(0 if eager else 50)
            if not ready:
                os.sched_yield() if eager else waiting()
            for fd, _ in ready:
                frames[self._rank_at[fd]] = self._read_frame(self._rank_at[fd])
        return frames

    def _read_frame(self, peer: int) -> _Frame:
        kind, length = _HEADER.unpack(self._read(peer, _HEADER.size))
        body = self._read(peer, length)
        if kind == _ABANDONED:
            self._cause = body.decode()
            raise RankLostError(self._cause)
        return kind, body

    def _read(self, peer: int, length: int) -> bytes:
        data = b""
        with contextlib.suppress(OSError):
            while len(data) < length and (more := self._links[peer].recv(length - len(data), socket.MSG_WAITALL)):
                data += more
        if len(data) < length:
            self._cause = f"rank {peer} has exited"
            raise RankLostError(self._cause)
        return data
