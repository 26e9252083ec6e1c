"""A rank's copy of a checkpoint in memory, which under an agent outlives the process.

Rank 0's holds all that is not sharded, and every rank's its own shards.
"""

import hashlib
import json
import math
import mmap
import os
import struct
import weakref
from collections.abc import Iterator, Mapping
from concurrent import futures
from pathlib import Path
from typing import Any

import numpy as np
import torch

from roundel import _native
from roundel.checkpoint import threads
from roundel.checkpoint.manifest import Manifest
from roundel.checkpoint.snapshot import Snapshot
from roundel.checkpoint.tree import Array
from roundel.comm.garbage import uncollected
from roundel.comm.ops.terms import name_dtype
from roundel.embedding.shard import Shard
from roundel.telemetry import keeping

_HEAD = struct.Struct("=qqq")  # The stamp, or 0 while it is being filled; where the index starts; and its length.
_ON_DISK = struct.Struct("=q")  # After that: the newest stamp that is known to have reached the disk.
_ALIGNMENT = 64


class Contents:
    """What a snapshot would put in a slot."""

    @uncollected()
    def __init__(self, snapshot: Snapshot, rank: int) -> None:
        self.snapshot, self.tensors = snapshot, dict(_tensors(snapshot, rank))
        self.places: dict[str, tuple[int, str, list[int]]] = {}
        self.end, firsts = _ALIGNMENT, dict[int, str]()
        for name, tensor in list(self.tensors.items()):
            if (first := firsts.setdefault(id(tensor), name)) != name:  # A table's shards share one directory.
                self.places[name] = self.places[first]
                del self.tensors[name]
                continue
            self.places[name] = self.end, name_dtype(tensor.dtype), list(tensor.shape)
            self.end += -(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT
        shards = {path: _identify(shard) for path, shard in snapshot.shards.items()}
        self.manifest = snapshot.manifest()
        index = {"places": self.places, "shards": shards, "manifest": None if rank else self.manifest}
        self.index = json.dumps(index, check_circular=False).encode()

    @property
    def size(self) -> int:
        return self.end + len(self.index)


class Slot:
    def __init__(self, directory: Path, rank: int, number: int) -> None:
        self._fd = keeping.open_file(f"{hashlib.sha256(bytes(directory)).hexdigest()}/{rank}/{number}")
        weakref.finalize(self, os.close, self._fd).atexit = False
        self._pid, self._bytes = os.getpid(), torch.empty(0, dtype=torch.uint8)
        self._touching: list[futures.Future[Any]] = []
        self.writing: futures.Future[Any] | None = None  # Its way to disk.

    @property
    def capacity(self) -> int:
        return os.fstat(self._fd).st_size

    @property
    def stamp(self) -> int:
        return _HEAD.unpack(os.pread(self._fd, _HEAD.size, 0))[0] if self.capacity else 0

    @property
    def on_disk(self) -> int:
        return _ON_DISK.unpack(os.pread(self._fd, _ON_DISK.size, _HEAD.size))[0] if self.capacity else 0

    def note_on_disk(self, stamp: int) -> None:
        if self.capacity:
            os.pwrite(self._fd, _ON_DISK.pack(stamp), _HEAD.size)

    def reserve(self, size: int) -> None:
        """The first touch of a page costs many times its copy, so another thread does that now."""
        if size > self.capacity:
            os.ftruncate(self._fd, size)
        if len(self._bytes) != self.capacity:
            pages = self._map().numpy()[:: mmap.PAGESIZE]
            self._touching.append(threads.for_files().submit(pages.max))

    def release(self) -> None:
        """It may run in a finalizer, on any thread, and so cannot wait. Pages that are being touched must stay."""
        if os.getpid() != self._pid:  # A DataLoader's worker has dropped its copy.
            return
        if not all(each.done() for each in self._touching):
            self.clear()
            return
        self._bytes, self._touching = torch.empty(0, dtype=torch.uint8), []
        os.ftruncate(self._fd, 0)

    def clear(self) -> None:
        if self.capacity:
            os.pwrite(self._fd, bytes(_HEAD.size), 0)

    def fill(self, contents: Contents, stamp: int) -> None:
        self.clear()
        copies, base = [], self._map().data_ptr()
        for name, tensor in contents.tensors.items():
            if tensor.is_cpu and tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg()):
                copies.append((tensor.data_ptr(), base + contents.places[name][0], tensor.nbytes))
            else:
                self._view(*contents.places[name]).copy_(tensor.detach())
        _native.copy_past_cache(copies, torch.get_num_threads())
        self._bytes.numpy()[contents.end : contents.size] = np.frombuffer(contents.index, np.uint8)
        os.pwrite(self._fd, _HEAD.pack(stamp, contents.end, len(contents.index)), 0)

    def manifest(self) -> Manifest:
        """Rank 0's."""
        return {**self._index()["manifest"], "stamp": self.stamp}  # type: ignore[typeddict-item]

    def holds(self, shards: Mapping[str, Shard]) -> bool:
        saved = self._index()["shards"]
        return all(saved.get(path) == _identify(shard) for path, shard in shards.items())

    def read(self, manifest: Manifest, shards: Mapping[str, Shard]) -> Snapshot:
        """Its arrays share the slot's memory. Of the shards, it has those that `shards` has."""
        places = self._index()["places"]
        self._map()

        def view(name: str) -> torch.Tensor | None:
            return self._view(*places[name]) if name in places else None

        arrays = []
        for index, entry in enumerate(manifest["arrays"]):
            path = entry["path"]
            value: Any = view(str(index) if entry["slots"] is None else f"/{path}")
            if entry["slots"] is not None and path in shards:
                value = shards[path].with_contents(value, view(f"keys/{path}"))
            arrays.append(Array(path, value))
        return Snapshot(manifest["step"], self.stamp, manifest["state"], arrays)

    def _index(self) -> dict[str, Any]:
        _, start, length = _HEAD.unpack(os.pread(self._fd, _HEAD.size, 0))
        index: dict[str, Any] = json.loads(os.pread(self._fd, length, start))
        return index

    def _map(self) -> torch.Tensor:
        if len(self._bytes) != (size := self.capacity):
            self._bytes = torch.from_numpy(np.frombuffer(mmap.mmap(self._fd, size), np.uint8))
        return self._bytes

    def _view(self, start: int, dtype: str, shape: list[int]) -> torch.Tensor:
        kind = getattr(torch, dtype)
        return self._bytes[start : start + math.prod(shape) * kind.itemsize].view(kind).view(shape)


def _tensors(snapshot: Snapshot, rank: int) -> Iterator[tuple[str, torch.Tensor]]:
    for index, (path, value) in enumerate(snapshot.arrays):
        if isinstance(value, Shard):
            yield f"/{path}", value.values[: value.store.used]
            if (directory := value.store.directory) is not None:
                yield f"keys/{path}", directory
        elif rank == 0:
            yield str(index), value


def _identify(shard: Shard) -> str:
    return f"{shard.layout} {shard.store.rank} {shard.values.dtype} {shard.values.shape[1:]}"
