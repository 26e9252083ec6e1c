"""One embedding step (lookup, backward from a fixed gradient, update) on one rank, beside nn.EmbeddingBag."""

import itertools
import sys
from dataclasses import dataclass

import numpy as np
import torch

import roundel.torch as rd
from benchmarks import harness

SLOTS = 26


@dataclass(frozen=True)
class Case:
    batch: int
    keys: str = "Zipf"
    optimizer: str = "SGD"
    rows: int = 66_835  # In each slot.
    dim: int = 32
    bag: int = 1

    def __str__(self) -> str:
        unusual = [f"{name} {value:,}" for name, value in list(vars(self).items())[3:] if value != getattr(Case, name)]
        return ", ".join([f"batch {self.batch:,}", self.keys, self.optimizer, *unusual])


CASES = [
    *(Case(*each) for each in itertools.product((65_536, 4096), ("Zipf", "uniform"), ("SGD", "Adagrad"))),
    Case(256),
    Case(4096, "uniform", rows=668_350),
    Case(4096, dim=7),
    Case(4096, dim=128),
    Case(1024, bag=20),
]


def draw_batches(case: Case) -> list[torch.Tensor]:
    random = np.random.default_rng(0)
    weights = np.arange(1, case.rows + 1) ** (-1.05 if case.keys == "Zipf" else 0.0)
    keys = random.choice(random.permutation(case.rows), (4, case.batch, SLOTS, case.bag), p=weights / weights.sum())
    return list(torch.from_numpy(keys))


def time_case(library: str, case: Case) -> float:
    batches = draw_batches(case)
    gradient = torch.randn(case.batch, SLOTS, case.dim)
    table: torch.nn.Module
    optimizer: torch.optim.Optimizer
    if library == "roundel":
        table = rd.ShardedEmbedding([case.rows] * SLOTS, case.dim)
        optimizer = (rd.optim.SparseSGD if case.optimizer == "SGD" else rd.optim.RowWiseAdagrad)(
            table.parameters(), 0.01
        )
    else:  # All slots in one table, with their offsets added beforehand: torch's fastest arrangement.
        table = torch.nn.EmbeddingBag(case.rows * SLOTS, case.dim, mode="sum", sparse=True)
        optimizer = (torch.optim.SGD if case.optimizer == "SGD" else torch.optim.Adagrad)(table.parameters(), 0.01)
        batches = [(keys + case.rows * torch.arange(SLOTS)[:, None]).view(-1, case.bag) for keys in batches]
        gradient = gradient.view(-1, case.dim)
    stream = itertools.cycle(batches)

    def step() -> None:
        optimizer.zero_grad()
        table(next(stream)).backward(gradient)
        optimizer.step()

    return harness.median_seconds(step, 5 if case.batch > 10_000 else 24)


def main() -> None:
    rows: list[list[str | float]] = [[str(case)] for case in CASES]
    columns = ["Case"]
    for threads in (1, 2):
        env = {"OMP_NUM_THREADS": str(threads)}
        ours = harness.launch("embedding", "roundel", env=env)
        theirs = harness.launch("embedding", "torch", env=env | harness.TUNED_ALLOCATOR)
        columns += [f"Roundel, {threads} thread{'s' * (threads > 1)}", "EmbeddingBag", "Speed-up"]
        for row, case in zip(rows, map(str, CASES), strict=True):
            row += [ours[case], theirs[case], f"{theirs[case] / ours[case]:.1f}x"]
    harness.print_table("Embedding step, milliseconds", columns, rows)


if __name__ == "__main__":
    if sys.argv[1:]:
        rd.init()
        harness.report({str(case): time_case(sys.argv[1], case) for case in CASES})
    else:
        main()
