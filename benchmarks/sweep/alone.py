"""What one process does, and the commands. Each has its own peer, if there is one, and its own floor."""

import functools
import itertools
import os
import subprocess
import sys
import tempfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn

import roundel.torch as rd
from benchmarks import harness
from roundel.checkpoint import export

Call = Callable[[], object]


class Case(NamedTuple):
    name: str
    ours: Call
    peer: tuple[str, Call] | None
    floor: Call
    repeats: int = 9


def on_tensors(label: str, rows: int) -> Iterator[Case]:
    values, narrow = torch.randn(rows, 97), rd.FloatFormat(4, 3, 8)
    copy = functools.partial(torch.empty_like(values).copy_, values)
    through_float8 = "torch's cast", lambda: values.to(torch.float8_e4m3fn).float()
    yield Case(f"quantize, {label}", lambda: rd.quantize(values, narrow), through_float8, copy)

    weight, statistics = values.clone().requires_grad_(), rd.GradientStatistics(every=1)
    weight.grad = values
    yield Case(f"GradientStatistics, {label}", lambda: statistics.record([("w", weight)], 1), None, copy)

    lazy, sparse = (values.clone().requires_grad_() for _ in range(2))
    lazy.grad = values * (torch.rand(rows, 1) < 0.1)
    sparse.grad = lazy.grad.to_sparse(1)
    ours, theirs = rd.optim.FusedAdam([lazy], lazy=True), torch.optim.SparseAdam([sparse])
    yield Case(f"Adam on a tenth of the rows, {label}", ours.step, ("SparseAdam", theirs.step), copy)

    images = torch.randn(max(2, rows // 500), 97, 22, 22, requires_grad=True)
    steps = [lambda norm=each: norm(images).backward(images) for each in (rd.SyncBatchNorm(97), nn.BatchNorm2d(97))]
    yield Case(f"SyncBatchNorm, {label}", steps[0], None, steps[1])

    table, keys = rd.ShardedEmbedding([rows], 97), torch.randint(rows, (rows // 3, 1))
    stock, lookup = nn.Embedding(rows, 97).requires_grad_(False), table.requires_grad_(False)
    some = functools.partial(torch.empty_like(values[: len(keys)]).copy_, values[: len(keys)])
    yield Case(f"a table's lookup alone, {label}", lambda: lookup(keys), ("Embedding", lambda: stock(keys)), some)
    yield Case(f"a table's gather(), {label}", table.gather, None, copy)


def on_checkpoints(label: str, layers: int, folder: Path) -> Iterator[Case]:
    """The files are in the page cache. The floor reads them, and for a check also takes their CRC."""
    model = nn.Sequential(*(nn.Linear(555, 555) for _ in range(layers)))
    save, plain = rd.Checkpointer(folder / label, model=model).save(1), folder / f"{label}.pt"
    torch.save(model.state_dict(), plain)
    read = lambda: [zlib.crc32(each.read_bytes()) for each in save.iterdir()]  # noqa: E731
    theirs = "torch.load", lambda: model.load_state_dict(torch.load(plain))
    yield Case(f"restore, {label}", lambda: rd.Checkpointer.load(save, model=model), theirs, read, 5)
    yield Case(f"checkpoint verify, {label}", lambda: export.verify(save), None, read, 5)
    names = (folder / f"{label}-{number}" for number in itertools.count())

    def copy() -> None:
        with next(names).open("wb") as file:
            file.writelines(each.read_bytes() for each in save.iterdir())
            file.flush()
            os.fsync(file.fileno())

    yield Case(f"checkpoint export, {label}", lambda: export.write(save, "model", next(names)), None, copy, 3)


def on_commands(folder: Path) -> Iterator[Case]:
    def command(program: str, *words: str | Path) -> Call:
        line = [Path(sys.executable).with_name(program), *words]
        return functools.partial(subprocess.run, line, check=True, capture_output=True, cwd=folder)

    python, job = command("python", "-c", "pass"), Path(__file__).parents[2].joinpath("examples/dlrm/job.yaml")
    yield Case("roundel --help", command("roundel", "--help"), ("torchrun", command("torchrun", "--help")), python, 3)
    (folder / "empty.py").touch()
    for ranks in (2, 16):
        ours = command("roundel", "run", f"--processes={ranks}", "--", "python", "empty.py")
        theirs = command("torchrun", f"--nproc-per-node={ranks}", "--local-addr=127.0.0.1", "empty.py")
        yield Case(f"roundel run, {ranks} empty ranks", ours, ("torchrun", theirs), python, 3)
    for count in (1, 300):
        (folder / "jobs.yaml").write_text("---\n".join([job.read_text()] * count))
        yield Case(f"roundel validate, {count} jobs", command("roundel", "validate", "jobs.yaml"), None, python, 3)
    for count in (9, 3000):
        (code := folder / f"code-{count}").mkdir()
        for number in range(count):
            (code / f"{number}.py").write_text(f"value = {number}\n" * 99)
        submit = command("roundel", "submit", "--image=i", f"--code={code}", "--dry-run", "--", "python", "0.py")
        yield Case(f"roundel submit --dry-run, {count:,} files", submit, None, python, 3)


def measure() -> Iterator[tuple[str, float, str, float | None, float]]:
    rd.init()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        groups = [on_tensors("50 KB", 129), on_tensors("39 MB", 100_003)]
        groups += [on_checkpoints("2.5 MB", 2, Path(scratch)), on_checkpoints("370 MB", 300, Path(scratch))]
        for case in itertools.chain(*groups, on_commands(Path(scratch))):
            time = functools.partial(harness.median_seconds, repeats=case.repeats)
            peer, theirs = (case.peer[0], time(case.peer[1])) if case.peer else ("", None)
            yield case.name, time(case.ours), peer, theirs, time(case.floor)
