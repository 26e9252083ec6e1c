"""The files of one checkpoint. Each is written once, from front to back: object stores can do no more."""

import errno
import functools
import json
import os
import struct
import zlib
from collections import deque
from collections.abc import Iterable, Mapping
from concurrent import futures
from pathlib import Path

import torch

from roundel.checkpoint import manifest, threads
from roundel.checkpoint.manifest import FileEntry, Manifest, Piece
from roundel.comm.ops.terms import name_dtype
from roundel.comm.transports.packing import as_bytes

_SAFETENSORS_DTYPES = {"bool": "BOOL", "bfloat16": "BF16", "float8_e4m3fn": "F8_E4M3", "float8_e5m2": "F8_E5M2"}


def read_manifest(save: Path) -> Manifest:
    return manifest.load((save / manifest.NAME).read_bytes())


@functools.cache
def code_of(dtype: torch.dtype) -> str:
    """Its name in a safetensors file."""
    name = name_dtype(dtype)
    return _SAFETENSORS_DTYPES.get(name, f"{name[0].upper()}{8 * dtype.itemsize}")


def header(tensors: Mapping[str, torch.Tensor]) -> tuple[bytes, dict[str, slice]]:
    """Gives the start of a safetensors file, and in order the places of the tensors after it."""
    entries, places, end = {}, {}, 0
    for name, tensor in sorted(tensors.items(), key=lambda item: -item[1].itemsize):  # Each is then aligned.
        code, places[name] = code_of(tensor.dtype), slice(end, end + tensor.nbytes)
        entries[name] = {"dtype": code, "shape": list(tensor.shape), "data_offsets": [end, end := end + tensor.nbytes]}
    text = json.dumps(entries).encode()
    text += b" " * (-len(text) % 8)
    return struct.pack("<Q", len(text)) + text, places


def serialize(tensors: Mapping[str, torch.Tensor]) -> list[memoryview]:
    """A safetensors file, in parts that share the tensors' memory. The library would copy all, holding the GIL."""
    start, places = header(tensors)
    values = as_bytes([tensors[name].cpu().resolve_neg().contiguous() for name in places])
    return [memoryview(start), *(each.numpy().data for each in values)]


class Writer:
    """Holds a few files' worth of tensors at most, which must not change until it has finished."""

    def __init__(self, save: Path, *, prefix: str, file_bytes: int) -> None:
        self._save, self._prefix, self._file_bytes = save, prefix, file_bytes
        self._files: list[FileEntry] = []
        self._under_way: deque[futures.Future[FileEntry]] = deque()
        self._pieces: list[Piece] = []
        self._tensors: dict[str, torch.Tensor] = {}
        self._held_bytes = 0

    def add(self, piece: Piece, values: torch.Tensor, keys: torch.Tensor | None = None) -> None:
        tensors = {piece["key"]: values} | ({} if keys is None else {piece["key"] + manifest.KEYS: keys})
        self._pieces.append(piece)
        self._tensors.update(tensors)
        self._held_bytes += sum(tensor.nbytes for tensor in tensors.values())
        if self._held_bytes > self._file_bytes / 2:
            self._flush()

    def finish(self) -> list[FileEntry]:
        self._flush()
        self._collect(leave=0)
        sync_folder(self._save)
        return self._files

    def commit(self, contents: Manifest) -> None:
        _write(self._save / manifest.NAME, [memoryview(manifest.dump(contents))])
        sync_folder(self._save)
        sync_folder(self._save.parent)

    def abandon(self) -> None:
        futures.wait(self._under_way)

    def _flush(self) -> None:
        if self._pieces:
            self._collect(leave=threads.FILE_THREADS - 1)
            path = self._save / f"{self._prefix}{len(self._files) + len(self._under_way):05}.safetensors"
            job = functools.partial(_write_entry, path, serialize(self._tensors), self._pieces)
            self._under_way.append(threads.for_files().submit(job))
            self._pieces, self._tensors, self._held_bytes = [], {}, 0

    def _collect(self, *, leave: int) -> None:
        while len(self._under_way) > leave:
            self._files.append(self._under_way.popleft().result())


def sync_folder(folder: Path) -> None:
    fd = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(fd)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some network mounts cannot sync a folder.
            raise
    finally:
        os.close(fd)


def _write_entry(path: Path, parts: list[memoryview], pieces: list[Piece]) -> FileEntry:
    checksum = functools.reduce(lambda so_far, part: zlib.crc32(part, so_far), parts, 0)
    _write(path, parts)
    return {"name": path.name, "bytes": sum(part.nbytes for part in parts), "crc32": checksum, "pieces": pieces}


def _write(path: Path, parts: Iterable[memoryview]) -> None:
    with path.open("xb") as file:
        file.writelines(parts)
        file.flush()
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)  # Or it would push the training data out.
