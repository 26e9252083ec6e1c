"""In-place allreduce of float32 through the public API, beside torch's Gloo."""

import functools
import sys
from collections.abc import Callable

import torch
import torch.distributed as dist

import roundel.torch as rd
from benchmarks import harness

SIZES = {"4 KiB": 4 << 10, "256 KiB": 256 << 10, "4 MiB": 4 << 20, "64 MiB": 64 << 20}
LAYOUTS = {"1 pod x 2 ranks": (1, 2), "1 pod x 4 ranks": (1, 4), "2 pods x 2 ranks": (2, 2), "2 pods x 1 rank": (2, 1)}


def measure(library: str, scheduler: str) -> None:
    if scheduler == "batch":
        harness.calm_the_scheduler()
    allreduce: Callable[[torch.Tensor], object]
    if library == "roundel":
        rd.init()
        allreduce, ranks = functools.partial(rd.allreduce_, op=rd.Sum), rd.size()
    else:
        dist.init_process_group("gloo")
        allreduce, ranks = dist.all_reduce, dist.get_world_size()
    timings = {}
    for name, size in SIZES.items():
        tensor = torch.ones(size // 4)
        allreduce(tensor)
        assert tensor.eq(ranks).all()
        repeats = max(9, min(400, (128 << 20) // size))
        timings[name] = harness.median_seconds(functools.partial(allreduce, tensor.zero_()), repeats)
    harness.report(timings)
    if library == "gloo":
        dist.destroy_process_group()


def main() -> None:
    rows: list[list[str | float]] = []
    for layout, (workers, processes) in LAYOUTS.items():
        launch = functools.partial(harness.launch, "allreduce", workers=workers, processes=processes)
        ours, gloo = launch("roundel", "default"), harness.best(launch("gloo", "default"), launch("gloo", "batch"))
        rows += [[layout, size, ours[size], gloo[size], f"{gloo[size] / ours[size]:.1f}x"] for size in SIZES]
    harness.print_table("Allreduce, milliseconds", ["Ranks", "Size", "Roundel", "torch Gloo", "Speed-up"], rows)


if __name__ == "__main__":
    measure(*sys.argv[1:]) if sys.argv[1:] else main()
