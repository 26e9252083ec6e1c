"""A whole training step on 2 ranks, beside torch's DistributedDataParallel."""

import functools
import itertools
import os
import sys

import torch
import torch.distributed as dist
from torch import nn

import roundel.torch as rd
from benchmarks import harness
from benchmarks.embedding import SLOTS, Case, draw_batches

LAYOUTS = {"1 pod x 2 ranks": (1, 2), "2 pods x 1 rank": (2, 1)}
MLPS = {"MLP 6 x 2048, batch 8": (2048, 8), "MLP 6 x 512, batch 1,024": (512, 1024), "MLP 6 x 64, batch 32": (64, 32)}
RECOMMENDER = Case(2048)


def time_model(library: str, model: nn.Module, batches: list[torch.Tensor], repeats: int) -> float:
    optimizers: list[torch.optim.Optimizer]
    if library == "roundel":
        sparse, dense = rd.split_parameters(model)
        optimizers = [rd.DistributedOptimizer(torch.optim.SGD(dense, lr=1e-3))]
        optimizers += [rd.optim.SparseSGD(sparse, lr=1e-3)] if sparse else []
    else:
        model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
        optimizers = [torch.optim.SGD(model.parameters(), lr=1e-3)]
    stream = itertools.cycle(batches)

    def step() -> None:
        model.zero_grad()
        model(next(stream)).square().mean().backward()
        for optimizer in optimizers:
            optimizer.step()

    return harness.median_seconds(step, repeats)


def measure(library: str, scheduler: str) -> None:
    if scheduler == "batch":
        harness.calm_the_scheduler()
    rd.init() if library == "roundel" else dist.init_process_group("gloo")
    timings = {}
    for name, (width, batch) in MLPS.items():
        mlp = nn.Sequential(*(layer for _ in range(6) for layer in (nn.Linear(width, width), nn.ReLU())))
        timings[name] = time_model(library, mlp, [torch.randn(batch, width)], 200 if width < 100 else 15)

    case = RECOMMENDER
    batches = [keys.squeeze(2).roll(int(os.environ["RANK"]), 1) for keys in draw_batches(case)]
    table: nn.Module
    if library == "roundel":
        table = rd.ShardedEmbedding([case.rows] * SLOTS, case.dim)
    else:  # DDP cannot shard, so each rank holds the whole table.
        table = nn.Embedding(case.rows * SLOTS, case.dim, sparse=True)
        batches = [keys + case.rows * torch.arange(SLOTS) for keys in batches]
    model = nn.Sequential(table, nn.Flatten(), nn.Linear(SLOTS * case.dim, 64), nn.ReLU(), nn.Linear(64, 1))
    timings["26 tables under an MLP, batch 2,048"] = time_model(library, model, batches, 30)
    harness.report(timings)
    if library == "ddp":
        dist.destroy_process_group()


def main() -> None:
    rows: list[list[str | float]] = []
    for layout, (workers, processes) in LAYOUTS.items():
        # Both get the tuned allocator: the dense layers are torch's own either way.
        env = harness.TUNED_ALLOCATOR
        launch = functools.partial(harness.launch, "training", workers=workers, processes=processes, env=env)
        ours, ddp = launch("roundel", "default"), harness.best(launch("ddp", "default"), launch("ddp", "batch"))
        rows += [[layout, model, ours[model], ddp[model], f"{ddp[model] / ours[model]:.1f}x"] for model in ours]
    harness.print_table("Training step, milliseconds", ["Ranks", "Model", "Roundel", "DDP", "Speed-up"], rows)


if __name__ == "__main__":
    measure(*sys.argv[1:]) if sys.argv[1:] else main()
