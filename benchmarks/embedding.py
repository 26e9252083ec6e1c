"""One embedding step (lookup, backward from a fixed gradient, update) on one rank, beside FBGEMM and torch."""

import functools
import itertools
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

import roundel.torch as rd
from benchmarks import harness, peers

SLOTS = 26
OPTIMIZERS = {  # Roundel's, FBGEMM's and torch's nearest.
    "SGD": (rd.optim.SparseSGD, "EXACT_SGD", torch.optim.SGD),
    "row-wise Adagrad": (rd.optim.RowWiseAdagrad, "EXACT_ROWWISE_ADAGRAD", None),
    "Adagrad": (rd.optim.SparseAdagrad, "EXACT_ADAGRAD", torch.optim.Adagrad),
    "Adam": (rd.optim.SparseAdam, None, torch.optim.SparseAdam),
}


@dataclass(frozen=True)
class Case:
    batch: int
    keys: str = "Zipf"
    optimizer: str = "SGD"
    rows: int = 66_835  # In each slot, on average.
    dim: int = 32
    bag: int = 1
    uneven: bool = False
    hashed: bool = False  # The peers have no such table, and get the keys' numbers.

    def __str__(self) -> str:
        unusual = [(name, value) for name, value in list(vars(self).items())[3:] if value != getattr(Case, name)]
        return ", ".join(
            [
                f"{self.batch:,}",
                self.keys,
                self.optimizer,
                *(name if value is True else f"{name} {value:,}" for name, value in unusual),
            ]
        )

    @property
    def slots(self) -> list[int]:
        shares = np.geomspace(1, 200_000 if self.uneven else 1, SLOTS)
        return [max(3, round(share)) for share in shares / shares.mean() * self.rows]


CASES = [
    *(
        Case(batch, keys, optimizer)
        for optimizer in OPTIMIZERS
        for batch in (65_536, 4096)
        for keys in ("Zipf", "uniform")
    ),
    Case(256),
    Case(4096, uneven=True),
    Case(4096, "uniform", rows=668_350),
    *(Case(4096, dim=dim) for dim in (7, 128, 256)),
    Case(1024, bag=20),
    Case(4096, hashed=True),
    Case(65_536, hashed=True),
]


@functools.lru_cache(maxsize=8)
def _draw(batch: int, keys: str, slots: tuple[int, ...], bag: int, seed: int) -> list[torch.Tensor]:
    random, columns = np.random.default_rng(seed), []
    for slot, rows in enumerate(slots):
        weights = np.arange(1, rows + 1) ** (-1.05 if keys == "Zipf" else 0.0)
        columns.append(
            random.choice(np.random.default_rng(slot).permutation(rows), (4, batch, bag), p=weights / weights.sum())
        )
    return list(torch.from_numpy(np.stack(columns, 2)))


def draw_batches(case: Case, seed: int = 0) -> list[torch.Tensor]:
    """Each is [batch, slots, bag]."""
    return _draw(case.batch, case.keys, tuple(case.slots), case.bag, seed)


Contestant = tuple[
    Callable[[Any], torch.Tensor], list[Any], torch.optim.Optimizer | None
]  # Lookup, its inputs, update.


def with_roundel(case: Case, batches: list[torch.Tensor]) -> Contestant:
    table = rd.ShardedEmbedding(case.slots, case.dim, hashed=case.hashed, device=batches[0].device)
    inputs = [keys * 0x1E3779B97F4A7C15 for keys in batches] if case.hashed else batches
    return table, inputs, OPTIMIZERS[case.optimizer][0](table.parameters(), 0.01)


def with_torch(case: Case, batches: list[torch.Tensor]) -> Contestant | None:
    """All slots in one table, with their offsets added beforehand: torch's fastest arrangement."""
    if not (optimizer := OPTIMIZERS[case.optimizer][2]):
        return None
    weight = torch.zeros(sum(case.slots), case.dim, device=batches[0].device)
    table = torch.nn.EmbeddingBag.from_pretrained(weight, freeze=False, mode="sum", sparse=True)
    starts = torch.tensor([0, *itertools.accumulate(case.slots[:-1])], device=weight.device)[:, None]
    return table, [(keys + starts).view(-1, case.bag) for keys in batches], optimizer(table.parameters(), 0.01)


def with_fbgemm(case: Case, batches: list[torch.Tensor]) -> Contestant | None:
    """Its keys are put in slot order beforehand. It updates during backward."""
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as ops

    if not (optimizer := OPTIMIZERS[case.optimizer][1]):
        return None
    specs = [(rows, case.dim, ops.EmbeddingLocation.HOST, ops.ComputeDevice.CPU) for rows in case.slots]
    table = ops.SplitTableBatchedEmbeddingBagsCodegen(
        specs, optimizer=getattr(ops.OptimType, optimizer), learning_rate=0.01
    )
    offsets = torch.arange(case.batch * SLOTS + 1) * case.bag
    return lambda keys: table(keys, offsets), [keys.transpose(0, 1).reshape(-1) for keys in batches], None


def as_step(
    lookup: Callable[[Any], torch.Tensor], inputs: list[Any], optimizer: torch.optim.Optimizer | None
) -> Callable[[], None]:
    gradient, stream = torch.randn_like(lookup(inputs[0])), itertools.cycle(inputs)

    def step() -> None:
        lookup(next(stream)).backward(gradient)
        if optimizer:
            optimizer.step()
            optimizer.zero_grad()

    return step


def measure(library: str) -> None:
    rd.init()
    timings = {}
    for case in CASES:
        if case.dim % 4 and library == "fbgemm":  # It refuses.
            continue
        if contestant := {"roundel": with_roundel, "torch": with_torch, "fbgemm": with_fbgemm}[library](
            case, draw_batches(case)
        ):
            step = as_step(*contestant)
            for _ in range(4 * case.hashed):  # It has then seen every key.
                step()
            timings[str(case)] = harness.median_seconds(step, 5 if case.batch > 10_000 else 16)
    harness.report(timings)


def main() -> None:
    times = {}
    for threads, library in itertools.product((1, 2), ("roundel", "fbgemm", "torch")):
        env = {"OMP_NUM_THREADS": str(threads)} | ({} if library == "roundel" else harness.TUNED_ALLOCATOR)
        setting = peers.Setting(library, peers.FOR_FBGEMM if library == "fbgemm" else {})
        times[library, threads] = peers.run("embedding", setting, (1, 1), env)
    rows: list[list[str | float]] = []
    for case in map(str, CASES):
        ours = [times["roundel", threads][case] for threads in (1, 2)]
        rows.append([case, *ours])
        for library in ("fbgemm", "torch"):
            theirs = [times[library, threads].get(case, 0) for threads in (1, 2)]
            rows[-1] += [*theirs, " / ".join(map(harness.gain, ours, theirs))] if theirs[0] else [""] * 3
    columns = [
        "Batch, keys, optimizer",
        "Roundel",
        "2 threads",
        "FBGEMM",
        "2 threads",
        "Speed-up",
        "EmbeddingBag",
        "2 threads",
        "Speed-up",
    ]
    harness.print_table("Embedding step, milliseconds", columns, rows)


if __name__ == "__main__":
    measure(sys.argv[1]) if sys.argv[1:] else main()
