"""Brings a checkpoint from rank 0 to every rank, in chunks of bounded size."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from roundel.checkpoint import files, reading, tree
from roundel.checkpoint.manifest import (
    KEYS,
    PER_RANK,
    ArrayEntry,
    CheckpointError,
    DamagedError,
    Manifest,
    Piece,
    check_holds,
    files_with,
    rows_by_slot,
    span,
)
from roundel.checkpoint.rank_zero import CHUNK_BYTES, flat, on_rank_zero
from roundel.checkpoint.snapshot import Snapshot, describe
from roundel.checkpoint.tree import Array
from roundel.comm import engine
from roundel.comm.ops import moves
from roundel.comm.ops.parts import fuse
from roundel.comm.ops.terms import abridge
from roundel.embedding import streams
from roundel.embedding.shard import Shard
from roundel.embedding.store import TableFullError


def spread(manifest: Manifest, snapshot: Snapshot, states: Mapping[str, Any]) -> dict[str, Any]:
    """Collective. Like `read`, from a snapshot of which each rank has its own shards, and rank 0 the rest."""
    loaded, targets = _make_targets(manifest, states)
    shards, dense = snapshot.shards, []
    for index, target in targets.items():
        if isinstance(target, Shard):
            target.load(shards[manifest["arrays"][index]["path"]])
        else:
            value: Any = snapshot.arrays[index].value if engine.world().index == 0 else None
            dense.append(target if value is None else target.copy_(value.detach()))
    _broadcast(dense)
    return loaded


def read(save: Path, states: Mapping[str, Any]) -> tuple[int, dict[str, Any]]:
    """Collective. Gives the saved step and state dicts. The shards within `states` are filled in place."""
    manifest = on_rank_zero(lambda: files.read_manifest(save), kind="checkpoint restore", names=str(sorted(states)))
    loaded, targets = _make_targets(manifest, states)
    hashed = {index: each for index, each in targets.items() if isinstance(each, Shard) and each.layout.hashed}
    _check_room(manifest, hashed)
    entries = files_with(manifest, targets)
    dense = [_dense_places(entry["pieces"], targets) for entry in entries]
    with contextlib.ExitStack() as stack:
        for shard in hashed.values():
            stack.enter_context(shard.replacing())
        saved = stack.enter_context(reading.in_turn(save, entries, manifest["arrays"], dense))
        for entry, places in zip(entries, dense, strict=True):
            _deliver_shards(entry["pieces"], saved, targets)
            _broadcast(list(places.values()))
    return manifest["step"], loaded


def _make_targets(
    manifest: Manifest, states: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[int, torch.Tensor | Shard]]:
    """Gives the saved state dicts, and the arrays within them that have yet to be filled."""
    saved, shards = manifest["state"], Snapshot.of(states).shards
    check_holds(manifest, states)
    targets: dict[int, torch.Tensor | Shard] = {}

    def make_target(index: int) -> torch.Tensor | Shard:
        targets[index] = _target(manifest["arrays"][index], shards)
        return targets[index]

    try:
        return {name: tree.decode(saved[name], make_target) for name in (*states, PER_RANK) if name in saved}, targets
    except (ValueError, TypeError, LookupError, OverflowError) as error:
        raise DamagedError(f"its state cannot be read ({error})") from error


def _check_room(manifest: Manifest, hashed: Mapping[int, Shard]) -> None:
    totals = rows_by_slot(manifest)
    for index, shard in hashed.items():
        try:
            shard.store.check_totals([totals[index, slot] for slot in range(len(shard.layout.rows))])
        except TableFullError as error:
            raise CheckpointError(f"{manifest['arrays'][index]['path']}: {error}") from None


def _dense_places(pieces: list[Piece], targets: Mapping[int, torch.Tensor | Shard]) -> reading.Saved:
    return {
        piece["key"]: flat(target)[piece["start"] : piece["stop"]]
        for piece in pieces
        if isinstance(target := targets.get(piece["array"]), torch.Tensor)
    }


def _deliver_shards(
    pieces: list[Piece], files_read: Iterator[reading.Saved], targets: Mapping[int, torch.Tensor | Shard]
) -> None:
    """Rank 0 first takes the next file."""
    saved: reading.Saved = {}
    on_rank_zero(lambda: saved.update(next(files_read)), kind="checkpoint read")
    for piece in pieces:
        target, values = targets.get(piece["array"]), saved.get(piece["key"])
        if isinstance(target, Shard) and target.layout.hashed:
            streams.write(target, [(piece.get("slot"), saved.get(piece["key"] + KEYS), values)], checked=False)
        elif isinstance(target, Shard):
            streams.write_run(target, span(piece), values)


def _broadcast(tensors: list[torch.Tensor]) -> None:
    for run in fuse(tensors, CHUNK_BYTES) if engine.world().size > 1 else ():
        moves.broadcast(engine.world(), run, 0, name="checkpoint").run()


def _target(entry: ArrayEntry, shards: Mapping[str, Shard]) -> torch.Tensor | Shard:
    path = entry["path"]
    if entry["slots"] is None:
        return torch.empty(entry["shape"], dtype=getattr(torch, entry["dtype"]), device="cpu")
    if path not in shards:
        raise CheckpointError(f"it holds the table {path}, which this script does not have")
    if _essence(mine := describe(Array(path, shards[path]))) != _essence(entry):
        saved_as, wanted = (abridge(_essence(each)) for each in (entry, mine))
        raise CheckpointError(f"{path} was saved with {saved_as}, but this script's has {wanted}")
    return shards[path]


def _essence(entry: ArrayEntry) -> str:
    """What a table must share with the one that was saved."""
    if entry.get("hashed"):
        return f"{len(entry['slots'] or ())} hashed slots and rows of shape {entry['shape'][1:]} in {entry['dtype']}"
    return f"rows {entry['slots']} and shape {entry['shape']} in {entry['dtype']}"
