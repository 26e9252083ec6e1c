"""From the SIGKILL of a rank until both have finished a step again, for a plain DDP script.

With `cluster` as its argument, under `hack/cluster exec`, it compares a restart in place with new pods.
"""

import json
import os
import re
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks import harness

KILLS = 5
SETTLE_SECONDS = 8  # Between kills, so that every contestant has finished whatever it does after a restart.
SCRIPT = """
import itertools, os, time, torch, torch.distributed as dist
store, rank, size = next(dist.rendezvous("env://"))
# Without fresh keys, most of torchrun's restarts fail.
store = dist.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)
dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 64))
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for step in itertools.count():
    model(torch.ones(8, 64)).sum().backward()
    optimizer.step()
    if step == 0:
        os.write(1, f"stepped {rank} {os.getpid()} {time.time()}\\n".encode())
    time.sleep(0.02)
"""


def time_restarts(read_log: Callable[[], str], disturb: Callable[[int], float]) -> float:
    """`disturb` gets rank 1's process id, and gives the time of the blow."""
    seconds, since = [], 0.0
    for kill in range(KILLS + 1):
        while (
            len(
                steps := [
                    each for each in re.findall(r"stepped (\d) (\d+) (\S+)", read_log()) if float(each[2]) > since
                ]
            )
            < 2
        ):
            time.sleep(0.5)
        seconds.append(max(float(at) for *_, at in steps) - since)
        if kill < KILLS:
            time.sleep(SETTLE_SECONDS)
            since = disturb(int(max(steps)[1]))
    return statistics.median(seconds[1:])


def on_this_machine(*command: str) -> float:
    def kill(pid: int) -> float:
        at = time.time()
        os.kill(pid, signal.SIGKILL)
        return at

    with tempfile.TemporaryFile("a+") as log:
        env = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
        process = subprocess.Popen(command, stdout=log, stderr=subprocess.DEVNULL, env=env)
        try:
            return time_restarts(lambda: os.pread(log.fileno(), 1 << 20, 0).decode(), kill)
        finally:
            process.terminate()
            process.wait()


def on_the_cluster(*, in_place: bool) -> float:
    def kubectl(*words: str, stdin: str | None = None) -> str:
        return subprocess.run(["kubectl", *words], input=stdin, capture_output=True, text=True).stdout

    def disturb(pid: int) -> float:
        if not in_place:
            at = time.time()
            kubectl("delete", "pods", selector, "--wait=false")
            return at
        pod = kubectl("get", "pods", f"{selector},roundel.dev/worker=1", "--output=name").strip()
        return float(
            kubectl("exec", pod, "--", "python", "-c", f"import os, time; print(time.time()); os.kill({pid}, 9)")
        )

    selector, trainer = "--selector=roundel.dev/job=restart", {"name": "trainer", "image": "plain-torch:0.1.0"}
    pod = {"containers": [{**trainer, "command": ["python", "-c", SCRIPT]}]}
    spec = {"workers": 2, "maxRestarts": 99, "template": {"spec": pod}}
    job = {
        "apiVersion": "roundel.dev/v1alpha1",
        "kind": "DistributedJob",
        "metadata": {"name": "restart"},
        "spec": spec,
    }
    kubectl("apply", "-f-", stdin=json.dumps(job))
    try:
        return time_restarts(lambda: kubectl("logs", selector, "--tail=-1"), disturb)
    finally:
        kubectl("delete", "dj/restart", "--cascade=foreground")


def main() -> None:
    if sys.argv[1:] == ["cluster"]:
        if "ROUNDEL_PROMETHEUS" not in os.environ:
            sys.exit("this disturbs only the local cluster: run make bench-cluster")
        times = {"Roundel, in place": on_the_cluster(in_place=True), "New pods": on_the_cluster(in_place=False)}
    else:
        folder, script = Path(sys.executable).parent, [sys.executable, "-c", SCRIPT]
        with socket.create_server(("127.0.0.1", 0)) as holder:
            port = holder.getsockname()[1]
        roundel = [str(folder / "roundel"), "run", "--max-restarts=99"]
        torchrun = [str(folder / "torchrun"), "--nproc-per-node=2", "--max-restarts=99", "--monitor-interval=0.01"]
        times = {
            "Roundel, 1 pod x 2 ranks": on_this_machine(*roundel, "--processes=2", "--", *script),
            "Roundel, 2 pods x 1 rank": on_this_machine(*roundel, "--workers=2", "--", *script),
            "Roundel, cold": on_this_machine(*roundel, "--processes=2", "--", "env", *script),
            "torchrun": on_this_machine(*torchrun, f"--master-port={port}", "--no-python", *script),
        }
    slowest = list(times.values())[-1]
    rows: list[list[str | float]] = [[name, each, harness.gain(each, slowest)] for name, each in times.items()]
    harness.print_table("From a kill to the next step, milliseconds", ["Restart", "Time", "Speed-up"], rows)


if __name__ == "__main__":
    main()
