"""Runs a function on real rank processes. They fork from a server that has torch imported, so they start at once."""

import contextlib
import multiprocessing
import os
import pickle
import socket
import time
import traceback
from dataclasses import dataclass

LAYOUTS = ["1x1", "1x2", "1x3", "2x1", "2x2"]  # Workers x processes.

_context = multiprocessing.get_context("forkserver")
PRELOADED = ["torch", "torch._dynamo", "roundel.torch", "pytest", "hypothesis.strategies"]
_context.set_forkserver_preload(PRELOADED)


@dataclass
class Died:
    exit_code: int


def size_of(layout):
    workers, processes = map(int, layout.split("x"))
    return workers * processes


def on_ranks(layout, function, *args, env=None, init=True, may_die=(), cores=None):
    """Gives each rank's result. `function` is a module's own, and runs after init() unless told otherwise.

    `cores` is how many the ranks believe they have. With some to spare, they hand work to other threads.
    """
    workers, processes = map(int, layout.split("x"))
    with contextlib.ExitStack() as stack:
        holder = stack.enter_context(socket.socket())
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        started = []
        for rank in range(workers * processes):
            variables = {
                "RANK": rank,
                "WORLD_SIZE": workers * processes,
                "LOCAL_RANK": rank % processes,
                "LOCAL_WORLD_SIZE": processes,
                "MASTER_ADDR": "127.0.0.1",
                "MASTER_PORT": holder.getsockname()[1],
                "GLOO_SOCKET_IFNAME": "lo",
                "ROUNDEL_TIMEOUT_SECONDS": 60,
                **(env or {}),
            }
            reader, writer = _context.Pipe(duplex=False)
            process = _context.Process(
                target=_rank, args=(writer, variables, init, cores, pickle.dumps((function, args)))
            )
            process.start()
            writer.close()
            stack.callback(process.kill)
            started.append((process, reader))
        answers = [_answer(process, reader) for process, reader in started]
    faults = [
        f"rank {rank}: {value}"
        for rank, (ok, value) in enumerate(answers)
        if not ok and not (rank in may_die and isinstance(value, Died))
    ]
    assert not faults, "\n".join(faults)
    return [value for _, value in answers]


def _answer(process, reader):
    try:
        return pickle.loads(reader.recv_bytes())
    except EOFError:
        process.join()
        return False, Died(process.exitcode)


def _rank(writer, variables, init, cores, call):
    import torch

    import roundel.torch as rd

    os.environ.update({name: str(value) for name, value in variables.items()})
    torch.set_num_threads(1)
    if cores:
        os.sched_getaffinity = lambda _: set(range(cores))
    try:
        function, args = pickle.loads(call)
        if init:
            rd.init()
        answer = True, function(*args)
    except BaseException:
        answer = False, traceback.format_exc()
    rd.shutdown()
    writer.send_bytes(pickle.dumps(answer))


def wait_until(condition, seconds=60):
    """Gives the condition's first true value. A costly one is checked less often, to leave the processors free."""
    start = time.monotonic()
    while True:
        asked = time.monotonic()
        if value := condition():
            return value
        now = time.monotonic()
        assert now - start < seconds, f"still false after {seconds} s"
        time.sleep(max(0.05, min(8 * (now - asked), (now - start) / 5, 1.5)))
