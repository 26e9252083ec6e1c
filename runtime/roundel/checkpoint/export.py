"""Reads a checkpoint outside any job, in bounded memory: to verify it, or to write one object as safetensors."""

import math
import mmap
import os
from collections import Counter, deque
from pathlib import Path

import torch

from roundel.checkpoint import files, reading
from roundel.checkpoint.manifest import (
    KEYS,
    ArrayEntry,
    Manifest,
    arrays_in,
    check_holds,
    files_with,
    rows_by_slot,
    span,
)


def verify(save: Path) -> None:
    contents = files.read_manifest(save)
    with reading.in_turn(save, contents["files"], contents["arrays"]) as saved:
        deque(saved, maxlen=0)


def arrays_of(contents: Manifest, name: str) -> dict[int, ArrayEntry]:
    return {index: contents["arrays"][index] for index in arrays_in(contents["state"][name])}


def write(save: Path, name: str, target: Path) -> int:
    """Gives the number of tensors. A hashed table becomes `PATH.SLOT.keys` and `PATH.SLOT.values`."""
    contents = files.read_manifest(save)
    check_holds(contents, [name])
    blanks = _blanks(contents, name)
    if target.exists():
        raise FileExistsError(f"{target} exists already")
    partial = target.with_name(f"{target.name}.{os.getpid()}.partial")
    header, places = files.header(blanks)
    try:
        with partial.open("x+b") as file:
            file.write(header)
            file.flush()
            os.posix_fallocate(file.fileno(), 0, len(header) + sum(each.nbytes for each in blanks.values()))
            memory = torch.frombuffer(mmap.mmap(file.fileno(), 0), dtype=torch.uint8)[len(header) :]
            tensors = {key: memory[places[key]].view(each.dtype).view(each.shape) for key, each in blanks.items()}
            _fill(tensors, save, contents, name)
            os.fsync(file.fileno())
        partial.rename(target)
    finally:
        partial.unlink(missing_ok=True)
    return len(blanks)


def _blanks(contents: Manifest, name: str) -> dict[str, torch.Tensor]:
    """They have shapes and dtypes, but no memory. Complex numbers are pairs."""
    rows, blanks = rows_by_slot(contents), {}
    for index, array in arrays_of(contents, name).items():
        blank = torch.empty(array["shape"], dtype=getattr(torch, array["dtype"]), device="meta")
        if not array.get("hashed"):
            blanks[_key(array, name)] = torch.view_as_real(blank) if blank.is_complex() else blank
        for slot in range(len(array["slots"] or ())) if array.get("hashed") else ():
            count = rows[index, slot]
            blanks[f"{_key(array, name)}.{slot}.keys"] = blank.new_empty(count, dtype=torch.int64)
            blanks[f"{_key(array, name)}.{slot}.values"] = blank.new_empty(count, *blank.shape[1:])
    return blanks


def _fill(tensors: dict[str, torch.Tensor], save: Path, contents: Manifest, name: str) -> None:
    arrays, filled = arrays_of(contents, name), Counter[str]()
    entries = files_with(contents, arrays)
    with reading.in_turn(save, entries, contents["arrays"]) as read:
        found = ((piece, saved) for entry, saved in zip(entries, read, strict=True) for piece in entry["pieces"])
        for piece, saved in found:
            if piece["array"] not in arrays:
                continue
            array, values, rows = arrays[piece["array"]], saved[piece["key"]], span(piece)
            key = _key(array, name)
            if array.get("hashed"):
                key = f"{key}.{piece.get('slot')}"
                some = slice(filled[key], filled[key] + len(rows))
                tensors[f"{key}.keys"][some], tensors[f"{key}.values"][some] = saved[piece["key"] + KEYS], values
                filled[key] = some.stop
            else:
                whole = tensors[key].view(math.prod(tensors[key].shape)) if array["slots"] is None else tensors[key]
                whole[rows.start : rows.stop : rows.step] = values


def _key(array: ArrayEntry, name: str) -> str:
    return array["path"].removeprefix(f"{name}/")
