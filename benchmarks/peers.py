"""The libraries that are compared, each in every setting that might be its best. hack/peers.sh builds them."""

import importlib
import os
import statistics
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch.distributed as dist

from benchmarks import harness
from benchmarks.harness import Timings

FOLDER = Path(__file__).parents[1] / ".cache" / "peers"
ROUNDS = 3
FOR_FBGEMM = {"PYTHONPATH": f"{FOLDER / 'older-torch'}:{FOLDER / 'site'}"}

_OPEN_MPI = ["mpirun.openmpi", "--allow-run-as-root", "--mca", "btl", "self,vader", "--mca", "oob_tcp_if_include", "lo"]
_MPICH = [str(FOLDER / "mpich/bin/mpiexec"), "-launcher", "fork", "-hosts", "127.0.0.1", "-bind-to", "core"]
_CALM = {"BENCHMARK_SCHEDULER": "batch"}


@dataclass(frozen=True)
class Setting:
    library: str
    env: Mapping[str, str] = field(default_factory=dict)
    mpi: Sequence[str] = ()  # Its launcher, if that is not `roundel run`.


Peers = Mapping[str, Sequence[Setting]]

_CYCLES = [{"HOROVOD_CYCLE_TIME": milliseconds} for milliseconds in ("1", "0.1", "0")]
ROUNDEL = [Setting("roundel")]
TORCH_GLOO = [Setting("gloo"), Setting("gloo", _CALM)]
HOROVOD_GLOO = [Setting("horovod", {**_CALM, **cycle}) for cycle in _CYCLES]
HOROVOD_MPI = [
    Setting("horovod", {**scheduler, **cycle}, [*_OPEN_MPI, "--bind-to", "core"])
    for scheduler in ({}, _CALM)
    for cycle in _CYCLES[:2]
]
MPI4PY = [
    Setting("mpi4py", {}, [*_OPEN_MPI, "--bind-to", "core"]),
    Setting("mpi4py", {"LD_LIBRARY_PATH": str(FOLDER / "mpich/lib"), "UCX_TLS": "self,sm"}, _MPICH),
]


def race(
    module: str, peers: Peers, layout: tuple[int, int], env: Mapping[str, str] | None = None, rounds: int = ROUNDS
) -> dict[str, Timings]:
    """Runs all settings in turn, several times over. For each peer and case, gives the best setting's median."""
    runs: dict[str, list[list[Timings]]] = {peer: [[] for _ in settings] for peer, settings in peers.items()}
    for _ in range(rounds):
        for peer, settings in peers.items():
            for setting, results in zip(settings, runs[peer], strict=True):
                results.append(run(module, setting, layout, env))
    return {peer: harness.best(*map(_medians, results)) for peer, results in runs.items()}


def run(module: str, setting: Setting, layout: tuple[int, int], env: Mapping[str, str] | None = None) -> Timings:
    workers, processes = layout
    env = {"PYTHONPATH": str(FOLDER / "site"), **(env or {}), **setting.env}
    if not setting.mpi:
        return harness.launch(module, setting.library, workers=workers, processes=processes, env=env)
    command = [*setting.mpi, "-n", str(processes), sys.executable, "-m", f"benchmarks.{module}", setting.library]
    return harness.collect(command, {"OMP_NUM_THREADS": str(max(1, (os.cpu_count() or 1) // processes)), **env})


def choose_scheduler() -> None:
    if os.environ.get("BENCHMARK_SCHEDULER") == "batch":
        # Gloo's threads preempt each other on a small machine. Under SCHED_BATCH it is faster and far steadier.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def connect(library: str, framework: str = "torch") -> Any:
    """Gives the library's module, ready for use."""
    choose_scheduler()
    if library == "gloo":
        dist.init_process_group("gloo")
        return dist
    if library == "mpi4py":
        return importlib.import_module("mpi4py.MPI")
    module = importlib.import_module(f"{library}.{framework}")
    module.init()
    return module


def _medians(runs: list[Timings]) -> Timings:
    return {case: statistics.median(run[case] for run in runs) for case in runs[0]}
