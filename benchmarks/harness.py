"""What the benchmarks share: starting ranks, timing, and the peers' best settings."""

import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

Timings = dict[str, float]  # Seconds, by case.

# Without these, torch spends most of a large step faulting fresh pages in. Roundel runs without them.
TUNED_ALLOCATOR = {
    "GLIBC_TUNABLES": "glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=17179869184"
    ":glibc.malloc.arena_max=1:glibc.malloc.hugetlb=1"
}


def launch(
    module: str, *arguments: str, workers: int = 1, processes: int = 1, env: Mapping[str, str] | None = None
) -> Timings:
    """Runs a benchmark module as a job, and gives what its rank 0 passed to `report`."""
    roundel = [
        str(Path(sys.executable).with_name("roundel")),
        "run",
        f"--workers={workers}",
        f"--processes={processes}",
    ]
    command = [*roundel, "--", sys.executable, "-m", f"benchmarks.{module}", *arguments]
    done = subprocess.run(command, env={**os.environ, **(env or {})}, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    timings: Timings = json.loads(done.stdout.rpartition("[rank 0] ")[2])
    return timings


def report(timings: Timings) -> None:
    if os.environ["RANK"] == "0":
        print(json.dumps(timings))


def best(*runs: Timings) -> Timings:
    return {case: min(run[case] for run in runs) for case in runs[0]}


def calm_the_scheduler() -> None:
    """Gloo's threads preempt each other on a small machine. Under SCHED_BATCH it is faster and far steadier."""
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def median_seconds(call: Callable[[], object], repeats: int) -> float:
    """After a warm-up of a quarter as many calls."""
    times = []
    for _ in range(repeats + max(2, repeats // 4)):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times[-repeats:])


def print_table(title: str, columns: Sequence[str], rows: Iterable[Sequence[str | float]]) -> None:
    """Numbers are seconds, and are shown as milliseconds."""
    cells = [[cell if isinstance(cell, str) else f"{float(f'{cell * 1000:.3g}'):g}" for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(columns, *cells, strict=True)]
    print(f"\n{title}\n")
    for row in (columns, ["-" * width for width in widths], *cells):
        print("| " + " | ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)) + " |", flush=True)
