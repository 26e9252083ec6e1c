"""The manifest: the file, written last, that makes a folder of safetensors files a checkpoint."""

import json
import math
import operator
import re
import zlib
from collections import Counter
from collections.abc import Container, Iterable
from typing import Any, TypedDict, cast

NAME = "manifest.json"
FORMAT = "roundel-checkpoint"
VERSION = 2
KEYS = ":keys"
PER_RANK = "each rank's"  # In `state`, beside the Checkpointer's keywords.
DTYPE_NAME = re.compile(r"bool|u?int(8|16|32|64)|bfloat16|float(16|32|64|8_e4m3fn|8_e5m2)|complex(64|128)")
_FILE = re.compile(r"[-\w]{1,200}\.safetensors", re.ASCII)


class CheckpointError(RuntimeError):
    """A checkpoint could not be written, or none could be restored."""


class DamagedError(CheckpointError):
    """One checkpoint's bytes are not what was written. An earlier checkpoint may still serve."""


class ArrayEntry(TypedDict):
    path: str
    dtype: str
    shape: list[int]  # Of the whole table, for a sharded array.
    slots: list[int] | None  # Rows per slot, for a sharded array.


class HashedEntry(ArrayEntry):
    """`slots` has the limits that the table had, and `shape` their sum. They need not be those of one that loads it."""

    hashed: bool


class Piece(TypedDict):
    """Rows `start` to `stop` of a sharded array, or those elements of a flattened dense one."""

    array: int
    start: int
    stop: int
    key: str  # In the safetensors file.


class HashedPiece(Piece):
    """`stop - start` rows of one slot. Their keys are in the file too, under `key` and KEYS."""

    slot: int


class StridedPiece(Piece):
    """Every `stride`th of those rows, as one rank holds them."""

    stride: int


class FileEntry(TypedDict):
    name: str
    bytes: int
    crc32: int
    pieces: list[Piece]


class Manifest(TypedDict):
    step: int
    stamp: int  # Later saves have higher ones. Version 1 lacks it.
    state: dict[str, Any]  # By the Checkpointer's keyword, as tree.py encodes it.
    arrays: list[ArrayEntry]
    files: list[FileEntry]


def _checksum(manifest: Manifest) -> int:
    return zlib.crc32(json.dumps(manifest).encode())


def dump(manifest: Manifest) -> bytes:
    return json.dumps(
        {"format": FORMAT, "version": VERSION, "crc32": _checksum(manifest), "contents": manifest}
    ).encode()


def load(data: bytes) -> Manifest:
    try:
        envelope = json.loads(data)
        if envelope["format"] == FORMAT and envelope["version"] > VERSION:
            raise CheckpointError(f"it has format version {envelope['version']}, which needs a newer Roundel")
        manifest: Manifest = envelope["contents"]
        if envelope["crc32"] != _checksum(manifest):
            raise DamagedError(f"{NAME} does not match its checksum")
        _check(manifest)
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError) as error:
        raise DamagedError(f"{NAME} cannot be read ({error})") from error
    return manifest


def span(piece: Piece) -> range:
    return range(piece["start"], piece["stop"], cast(StridedPiece, piece).get("stride", 1))


def rows_by_slot(manifest: Manifest) -> Counter[tuple[int, object]]:
    """By an array's position and a slot, for hashed tables."""
    rows = Counter[tuple[int, object]]()
    for piece in (piece for entry in manifest["files"] for piece in entry["pieces"]):
        rows[piece["array"], piece.get("slot")] += len(span(piece))
    return rows


def files_with(manifest: Manifest, arrays: Container[int]) -> list[FileEntry]:
    return [entry for entry in manifest["files"] if any(piece["array"] in arrays for piece in entry["pieces"])]


def check_holds(manifest: Manifest, names: Iterable[str]) -> None:
    if missing := [name for name in names if name not in manifest["state"]]:
        held = ", ".join(sorted(manifest["state"].keys() - {PER_RANK}))
        raise CheckpointError(f"it holds {held}, but not {', '.join(missing)}")


def _check(manifest: Manifest) -> None:
    """The checksum says only that this is what was written. No value may be left unfilled, or be put out of bounds."""
    arrays = manifest["arrays"]
    _require(_are_counts([manifest["step"], manifest.get("stamp", 0)]), "its step")
    filled = [0] * len(arrays)
    for entry in manifest["files"]:
        _require(_are_counts([entry["bytes"], entry["crc32"]]) and _FILE.fullmatch(entry["name"]), "a file")
        for piece in entry["pieces"]:
            rows, array = span(piece), arrays[piece["array"]]
            _require(_are_counts([piece["array"], rows.start, rows.step]) and type(piece["key"]) is str, "a piece")
            _require(len(rows) <= entry["bytes"] and (rows.step == 1 or array["slots"] is not None), piece["key"])
            if array.get("hashed"):
                _require(piece.get("slot") in range(len(array["slots"] or ())), piece["key"])
            else:
                _require(rows.start <= rows.stop <= _length(array), piece["key"])
            filled[piece["array"]] += len(rows)
    for array, count in zip(arrays, filled, strict=True):
        is_whole = array["slots"] is None or sum(array["slots"]) == array["shape"][0]
        _require(type(array["path"]) is str and DTYPE_NAME.fullmatch(array["dtype"]) and is_whole, "an array")
        _require(
            _are_counts([*array["shape"], *(array["slots"] or ())]) and type(array["shape"]) is list, array["path"]
        )
        _require(array["slots"] if array.get("hashed") else count == _length(array), array["path"])
    named = [index for node in manifest["state"].values() for index in arrays_in(node)]
    _require(_are_counts(named) and sorted(named) == list(range(len(arrays))), "its state")


def arrays_in(node: Any) -> list[int]:
    """The positions of those that an encoded state refers to."""
    if isinstance(node, dict):
        ((kind, content),) = node.items()
        return [content] if kind == "array" else arrays_in(content)
    return [index for item in node for index in arrays_in(item)] if isinstance(node, list) else []


def _length(array: ArrayEntry) -> int:
    """In what its pieces count."""
    if array["slots"] is not None:
        return array["shape"][0]
    return math.prod(map(operator.index, array["shape"])) * (2 if array["dtype"].startswith("complex") else 1)


def _are_counts(values: list[Any]) -> bool:
    return all(type(each) is int and 0 <= each < 2**63 for each in values)


def _require(condition: object, what: str) -> None:
    if not condition:
        raise ValueError(f"{what} is not as the format has it")
