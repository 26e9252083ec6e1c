"""What the benchmarks share: starting ranks, timing, and printing."""

import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

import torch.distributed as dist

Timings = dict[str, float]  # Seconds, by case.
_MARK = "timings: "

# Without these, torch spends most of a large step faulting fresh pages in. Roundel runs without them.
TUNED_ALLOCATOR = {
    "GLIBC_TUNABLES": "glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=17179869184"
    ":glibc.malloc.arena_max=1:glibc.malloc.hugetlb=1"
}


def launch(
    module: str, *arguments: str, workers: int = 1, processes: int = 1, env: Mapping[str, str] | None = None
) -> Timings:
    """Runs a benchmark module as a job, and gives what its rank 0 passed to `report`."""
    with tempfile.TemporaryDirectory() as folder:
        options = [f"--workers={workers}", f"--processes={processes}", f"--checkpoint-dir={folder}"]
        command = [str(Path(sys.executable).with_name("roundel")), "run", *options, "--", sys.executable]
        return collect([*command, "-m", f"benchmarks.{module}", *arguments], env or {})


def collect(command: Sequence[str], env: Mapping[str, str]) -> Timings:
    done = subprocess.run(command, env={**os.environ, **env}, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    timings: Timings = json.loads(done.stdout.rpartition(_MARK)[2].splitlines()[0])
    return timings


def report(timings: Timings) -> None:
    if "0" in (os.environ.get(name) for name in ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK")):
        print(_MARK + json.dumps(timings))
    if dist.is_initialized():  # Left to the end of the interpreter, Gloo's threads can abort it.
        dist.barrier()
        dist.destroy_process_group()


def best(*runs: Timings) -> Timings:
    """Zero is for a case that a setting cannot run."""
    return {case: min(filter(None, (run[case] for run in runs)), default=0) for case in runs[0]}


def gain(ours: float, theirs: float) -> str:
    return f"{theirs / ours:.{2 if theirs < 2 * ours else 1}f}x"


def repeats_for(size: int) -> int:
    return max(11, min(400, (128 << 20) // size))


def warm_up(call: Callable[[], object]) -> None:
    """Ranks that have just connected often share a core, until the kernel has seen that both are busy."""
    for _ in range(200):
        call()
        sum(range(50_000))


def median_seconds(call: Callable[[], object], repeats: int) -> float:
    """After a warm-up of a quarter as many calls."""
    times = []
    for _ in range(repeats + max(2, repeats // 4)):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times[-repeats:])


def resident_bytes(field: str) -> int:
    """VmRSS is this process's size now, and VmHWM its peak."""
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) << 10


def print_table(title: str, columns: Sequence[str], rows: Iterable[Sequence[str | float]]) -> None:
    """Numbers are seconds, and are shown as milliseconds."""
    cells = [[cell if isinstance(cell, str) else f"{float(f'{cell * 1000:.3g}'):g}" for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(columns, *cells, strict=True)]
    print(f"\n{title}\n")
    for row in (columns, ["-" * width for width in widths], *cells):
        print("| " + " | ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)) + " |", flush=True)
