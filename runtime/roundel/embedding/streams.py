"""Brings a shard's whole to rank 0, or from it, in chunks of bounded size. Every function here is collective."""

import bisect
import math
import operator
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from roundel.comm import buffers, engine
from roundel.comm.group import Group
from roundel.comm.ops import moves
from roundel.comm.ops.notes import share
from roundel.embedding.layout import REPLICATED
from roundel.embedding.shard import Rows, Shard

_COPY_BYTES = 32 << 20

_importing = threading.Event()


def read(shard: Shard, most_bytes: int, world: Group | None = None) -> Iterator[Rows]:
    """Every rank gets as many chunks, on the CPU, but only rank 0's hold rows. A fixed table's come in key order."""
    return (_read_hashed if shard.layout.hashed else _read_fixed)(
        shard, _rows_in(shard, most_bytes), world or engine.world()
    )


def read_own(shard: Shard, most_bytes: int) -> Iterator[tuple[range, Rows]]:
    """Not collective. A replicated slot is rank 0's. A fixed slot's keys come as the range, and not in the rows."""
    layout, store, step = shard.layout, shard.store, _rows_in(shard, most_bytes)
    by_slot = store.keys_by_slot() if layout.hashed else []
    for slot in (slot for slot, owner in enumerate(layout.owners) if owner != REPLICATED or not store.rank):
        if layout.hashed:
            for keys, rows in zip(*(each.split(step) for each in by_slot[slot]), strict=True):
                if len(keys):
                    yield range(0), Rows(slot, keys, shard.values[rows])
            continue
        held = layout.held(store.rank, slot)
        for some in (held[at : at + step] for at in range(0, len(held), step)):
            yield some, Rows(slot, torch.empty(0), shard.values[store.positions(slot, some)])


def gather_hashed(shard: Shard) -> Sequence[torch.Tensor]:
    """Gives every rank each row's slot, key and values, in the order of the slots."""
    chunks, nothing = list(read(shard, _COPY_BYTES)), torch.empty(0, dtype=torch.int64, device="cpu")
    mine = [
        torch.cat([nothing, *(torch.full_like(chunk.keys, chunk.slot) for chunk in chunks)]),
        torch.cat([nothing, *(chunk.keys for chunk in chunks)]),
        torch.cat([shard.values[:0].cpu(), *(chunk.values for chunk in chunks)]),
    ]
    return moves.allgather(engine.world(), mine).run()


def write_run(shard: Shard, run: range, values: torch.Tensor | None) -> None:
    """Overwrites rows of a fixed table's whole, within one slot, with those that rank 0 passes."""
    starts = shard.layout.whole_starts
    slot = bisect.bisect_right(starts, run.start) - 1
    values = _from_rank_zero(values, (len(run), *shard.values.shape[1:]), shard.values.dtype)
    keys = range(run.start - starts[slot], run.stop - starts[slot], run.step)
    if keys.step == 1:
        shard.assign_run(slot, keys, values)
    else:
        shard.assign(Rows(slot, torch.arange(keys.start, keys.stop, keys.step), values), checked=False)


def export(shard: Shard, most_bytes: int) -> Iterator[Rows]:
    """Only rank 0 gets chunks."""
    chunks = read(shard, most_bytes)
    while not _importing.is_set():
        if (rows := next(chunks, None)) is None:
            return
        if len(rows.keys):
            yield rows
    raise RuntimeError("import_rows() reads on rank 0 alone, but export_rows() needs every rank: pass the table itself")


def write(shard: Shard, chunks: Iterable[Any] | Shard | None, *, checked: bool = True) -> None:
    """Stores another table's rows, or those that rank 0's `chunks` give. What goes wrong is raised on every rank."""
    if is_table := isinstance(chunks, Shard):
        chunks = read(chunks, _COPY_BYTES)
    source = _checked(shard, chunks if is_table or shard.store.rank == 0 else ())
    while True:
        rows, failure = None, None
        try:
            if shard.layout.ranks > 1:
                _importing.set()
            rows = next(source, None)
        except Exception as error:
            failure = error
        finally:
            _importing.clear()
        rows = rows if shard.store.rank == 0 else None
        news = f"{type(failure).__name__}: {failure}" if failure else rows and (rows.slot, len(rows.keys))
        header = share(news, kind="import of rows", shape=str(list(shard.whole_shape)))[0]
        if isinstance(header, str):
            raise failure or RuntimeError(f"rank 0 could not read its rows: {header}")
        if header is None:
            return
        slot, count = header
        keys = _from_rank_zero(rows.keys if rows else None, (count,), torch.int64)
        values = _from_rank_zero(rows.values if rows else None, (count, *shard.values.shape[1:]), shard.values.dtype)
        shard.assign(Rows(slot, keys, values), checked=checked)


def _checked(shard: Shard, chunks: Iterable[Any] | None) -> Iterator[Rows]:
    if chunks is None:
        raise TypeError("rank 0 must pass the rows")
    layout, tail = shard.layout, shard.values.shape[1:]
    for slot, keys, values in chunks:
        slot, keys, values = operator.index(slot), torch.as_tensor(keys).cpu(), torch.as_tensor(values).detach().cpu()
        if not 0 <= slot < len(layout.rows):
            raise IndexError(f"there is no slot {slot}: the slots are 0 to {len(layout.rows) - 1}")
        if (
            keys.dim() != 1
            or values.shape != (len(keys), *tail)
            or (len(keys) and keys.dtype not in (torch.int64, torch.int32))
        ):
            raise ValueError(
                f"a chunk takes n int64 keys and values of shape {['n', *tail]}, not {keys.dtype} {list(keys.shape)} "
                f"and {list(values.shape)}"
            )
        keys = keys.long()
        refused = (keys == -1) & shard.store.padded if layout.hashed else (keys < 0) | (keys >= layout.rows[slot])
        if refused.any():
            raise IndexError(f"slot {slot} cannot hold key {int(keys[refused][0])}")
        distinct, numbers = keys.unique(return_inverse=True)
        if len(distinct) < len(keys):  # The last one stands, as it would from a later chunk.
            last = torch.zeros_like(distinct).scatter_reduce_(0, numbers, torch.arange(len(keys), device="cpu"), "amax")
            keys, values = distinct, values[last]
        yield Rows(slot, keys, values)


def _from_rank_zero(values: torch.Tensor | None, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    copy = buffers.empty(*shape, dtype=dtype)
    return moves.broadcast(engine.world(), [copy if values is None else copy.copy_(values)], 0).run()[0]


def _rows_in(shard: Shard, size: int) -> int:
    return max(1, size // (shard.values.element_size() * math.prod(shard.values.shape[1:]) + 8 * shard.layout.hashed))


def _to_rank_zero(world: Group, values: torch.Tensor) -> tuple[torch.Tensor, list[int]]:
    return moves.alltoall(world, values.cpu(), [len(values)] + [0] * (world.size - 1), name="rows for rank 0").run()


def _read_fixed(shard: Shard, step: int, world: Group) -> Iterator[Rows]:
    layout, rank = shard.layout, shard.store.rank
    for slot, count in enumerate(layout.rows):
        for keys in (range(at, min(at + step, count)) for at in range(0, count, step)):
            mine = keys[:0] if rank and layout.owners[slot] == REPLICATED else layout.held(rank, slot, keys)
            parts, counts = _to_rank_zero(world, shard.values[shard.store.positions(slot, mine)])
            is_in_order = max(counts) == len(parts)  # One rank has them all.
            values = parts if is_in_order else buffers.empty_like(parts)
            for sender, part in enumerate(() if is_in_order else parts.split(counts)):
                if len(part):
                    theirs = layout.held(sender, slot, keys)
                    values[theirs.start - keys.start :: theirs.step] = part
            yield Rows(slot, torch.arange(keys.start, keys.start + len(values), device="cpu"), values)


def _read_hashed(shard: Shard, step: int, world: Group) -> Iterator[Rows]:
    store = shard.store
    counts = [
        0 if store.rank and owner == REPLICATED else count
        for count, owner in zip(store.held.tolist(), shard.layout.owners, strict=True)
    ]
    everyone = share(counts, kind="export of rows", group=world)
    for slot, (keys, rows) in enumerate(store.keys_by_slot()):
        senders = [theirs[slot] for theirs in everyone if theirs[slot]]
        each = max(1, step // max(1, len(senders)))
        for at in range(0, max(senders, default=0), each):
            some = slice(min(at, counts[slot]), min(at + each, counts[slot]))
            yield Rows(slot, _to_rank_zero(world, keys[some])[0], _to_rank_zero(world, shard.values[rows[some]])[0])
