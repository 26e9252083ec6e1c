"""The pause for a save, the speed at which a large table reaches the disk, and the cost of counting a step."""

import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

import roundel.torch as rd
from benchmarks import harness

GIGABYTE = 10**9


def pauses(folder: Path) -> harness.Timings:
    """Of a gigabyte in 100 tensors. Each save has reached the disk before the next begins."""
    model = torch.nn.ParameterList(torch.rand(GIGABYTE // 400) for _ in range(100))
    checkpoints = rd.Checkpointer(folder / "ours", model=model, every=1, keep=1)
    stager, sharing = (DefaultStager(StagingOptions(False, shared, False, False)) for shared in (False, True))

    def ours() -> Callable[[], object]:
        checkpoints.step(1)
        return checkpoints.wait

    def plain() -> Callable[[], object]:
        with (folder / "plain").open("wb") as file:
            torch.save(model.state_dict(), file)
            os.fsync(file.fileno())
        return list

    def behind(**options: Any) -> Callable[[], object]:
        future: Any = dcp.async_save(model.state_dict(), no_dist=True, **options)
        return future.result  # type: ignore[no-any-return]

    def median(save: Callable[[], Callable[[], object]]) -> float:
        times = []
        for _ in range(7):
            start, finish = time.perf_counter(), save()
            times.append(time.perf_counter() - start)
            finish()
        return statistics.median(times[2:])

    return {
        "Roundel": median(ours),
        "torch.save with fsync": median(plain),
        "async_save, reused stager": median(lambda: behind(checkpoint_id=folder / "staged", async_stager=stager)),
        "async_save, shared memory": median(lambda: behind(checkpoint_id=folder / "shared", async_stager=sharing)),
    }


def table(folder: Path, gigabytes: int) -> harness.Timings:
    checkpoints = rd.Checkpointer(folder, table=rd.ShardedEmbedding([gigabytes * GIGABYTE // 256], 64))
    rd.barrier()
    Path("/proc/self/clear_refs").write_text("5")  # The peak starts again from here.
    before, start = harness.resident_bytes("VmRSS"), time.perf_counter()
    checkpoints.save(1)
    return {"seconds": time.perf_counter() - start, "extra": harness.resident_bytes("VmHWM") - before}


def disk_seconds(folder: Path, gigabytes: int) -> float:
    """Files of 32 MB that are in memory already, three at a time, each synced."""

    def write(number: int) -> None:
        with (folder / str(number)).open("wb") as file:
            file.write(data)
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    data, start = os.urandom(GIGABYTE // 32), time.perf_counter()
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(write, range(32 * gigabytes)))
    return time.perf_counter() - start


def counting() -> harness.Timings:
    optimizer = torch.optim.SGD([torch.zeros(1)])
    hooks = sys.modules["torch.optim.optimizer"]
    assert hooks._global_optimizer_post_hooks
    counted = harness.median_seconds(optimizer.step, 20_000)
    hooks._global_optimizer_pre_hooks.clear()
    hooks._global_optimizer_post_hooks.clear()
    return {"cost": counted - harness.median_seconds(optimizer.step, 20_000)}


def main() -> None:
    def in_a_folder(measure: Callable[[str], Any]) -> Any:
        with tempfile.TemporaryDirectory(dir=".") as folder:
            return measure(folder)

    times = in_a_folder(lambda folder: harness.launch("checkpoints", "pauses", folder, env={"OMP_NUM_THREADS": "1"}))
    rows: list[list[str | float]] = [[name, each, harness.gain(times["Roundel"], each)] for name, each in times.items()]
    harness.print_table("The pause for a save of 1 GB, milliseconds", ["Save", "Pause", "Roundel's speed-up"], rows)
    rows = []
    for size in (1, 10):
        saved = in_a_folder(lambda folder: harness.launch("checkpoints", "table", folder, str(size), processes=2))  # noqa: B023
        disk = in_a_folder(lambda folder: disk_seconds(Path(folder), size))  # noqa: B023
        rows.append([f"{size} GB", saved["seconds"], disk, f"{saved['extra'] / 1e6:.0f} MB"])
    harness.print_table(
        "A table on 2 ranks, milliseconds", ["Table", "Save", "The disk", "Rank 0's extra memory"], rows
    )
    print(f"\nCounting a step costs {harness.launch('checkpoints', 'counting')['cost'] * 1e6:.1f} microseconds")


if __name__ == "__main__":
    if sys.argv[1:]:
        rd.init()
        name, *given = sys.argv[1:]
        harness.report(globals()[name](*map(Path, given[:1]), *map(int, given[1:])))
    else:
        main()
