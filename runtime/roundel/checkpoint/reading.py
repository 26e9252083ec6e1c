"""Reads a checkpoint's files straight into tensors, a few files at once, and checks them on the way."""

import contextlib
import ctypes
import functools
import itertools
import json
import math
import os
import zlib
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent import futures
from pathlib import Path
from typing import BinaryIO

import torch

from roundel.checkpoint import files, manifest, threads
from roundel.checkpoint.manifest import ArrayEntry, DamagedError, FileEntry
from roundel.comm import buffers

Saved = dict[str, torch.Tensor]  # One file's tensors, by key.
_Blank = tuple[list[int], torch.dtype]

_BLOCK_BYTES = 512 << 10  # It is still in the cache for its checksum.

# A tensor whose memory NumPy has seen can never be resized again.
_memory_at = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)
_WRITABLE = 0x200


@contextlib.contextmanager
def in_turn(
    save: Path, entries: Sequence[FileEntry], arrays: Sequence[ArrayEntry], into: Sequence[Saved] = ()
) -> Iterator[Iterator[Saved]]:
    """Each of a file's pieces is there, with the shape and dtype that its array gives it.

    `into` may have a contiguous tensor for a piece, by position of file and by key. A damaged file leaves that spoilt.
    """
    wanted = itertools.zip_longest(entries, into)
    jobs = (functools.partial(_read, save, entry, arrays, places or {}) for entry, places in wanted)
    under_way: deque[futures.Future[Saved]] = deque()

    def results() -> Iterator[Saved]:
        for first in itertools.islice(jobs, 1):
            under_way.extend(map(threads.for_files().submit, itertools.islice(jobs, threads.FILE_THREADS - 1)))
            yield first()
        while under_way:
            under_way.extend(map(threads.for_files().submit, itertools.islice(jobs, 1)))
            yield under_way.popleft().result()

    try:
        yield results()
    finally:
        futures.wait(under_way)


def _read(save: Path, entry: FileEntry, arrays: Sequence[ArrayEntry], into: Saved) -> Saved:
    name, tensors = entry["name"], {}
    unsound = f"{name} does not match its checksum"
    try:
        file = (save / name).open("rb")
    except FileNotFoundError as error:
        raise DamagedError(f"{name} is missing") from error
    with file:
        if os.fstat(file.fileno()).st_size != entry["bytes"]:
            raise DamagedError(unsound)
        start = file.read(8)
        start += file.read(min(int.from_bytes(start, "little"), entry["bytes"]))
        checksum = zlib.crc32(start)
        try:
            blanks = _in_file_order(start, entry, arrays)
        except DamagedError:
            if zlib.crc32(file.read(), checksum) != entry["crc32"]:
                raise DamagedError(unsound) from None
            raise
        for key, (shape, dtype) in blanks.items():
            tensors[key] = tensor = into[key] if key in into else buffers.empty(*shape, dtype=dtype)
            checksum = _fill(tensor, file, checksum)
    if checksum != entry["crc32"]:
        raise DamagedError(unsound)
    return tensors


def _in_file_order(start: bytes, entry: FileEntry, arrays: Sequence[ArrayEntry]) -> dict[str, _Blank]:
    """The safetensors header must place what the manifest describes end to end, up to the end of the file."""
    blanks = [each for piece in entry["pieces"] for each in _blanks(piece, arrays[piece["array"]])]
    try:
        header, end = json.loads(start[8:]), 0
        blanks.sort(key=lambda each: header[each[0]]["data_offsets"])
        for key, (shape, dtype) in blanks:
            place = [end, end := end + math.prod(shape) * dtype.itemsize]
            if header.pop(key) != {"dtype": files.code_of(dtype), "shape": shape, "data_offsets": place}:
                raise ValueError(key)
        if len(start) + end != entry["bytes"]:
            raise ValueError("its length")
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        raise DamagedError(f"{entry['name']} is not what the manifest describes ({error})") from error
    return dict(blanks)


def _blanks(piece: manifest.Piece, array: ArrayEntry) -> Iterator[tuple[str, _Blank]]:
    count, dtype = len(manifest.span(piece)), getattr(torch, array["dtype"])
    tail = [] if array["slots"] is None else array["shape"][1:]
    yield piece["key"], ([count, *tail], dtype.to_real() if dtype.is_complex else dtype)
    if array.get("hashed"):
        yield piece["key"] + manifest.KEYS, ([count], torch.int64)


def _fill(tensor: torch.Tensor, file: BinaryIO, checksum: int) -> int:
    for at in range(0, tensor.nbytes, _BLOCK_BYTES):
        block = _memory_at(tensor.data_ptr() + at, min(_BLOCK_BYTES, tensor.nbytes - at), _WRITABLE)
        checksum = zlib.crc32(block[: file.readinto(block)], checksum)  # type: ignore[attr-defined]
    return checksum
