"""Horovod's calls on 2 ranks. Roundel and Horovod run this same code; the floor is one copy of the input."""

import functools
import os
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from benchmarks import harness, peers

SIZES = {"3 KB": 777, "12 MB": 3_000_017}
Case = tuple[str, Callable[[], object], int]  # Its name, its call, and the bytes of its input.


def of_one_tensor(api: Any, count: int) -> Iterator[Case]:
    values, rank = torch.randn(count), api.rank()
    halves, integers, tracked = values.half(), values[: count // 2].long(), values.clone().requires_grad_()
    splits = torch.tensor([count // 3, count - count // 3], dtype=torch.int32)
    sparse = torch.sparse_coo_tensor(
        torch.randint(10**7, (1, count // 3)), values[: count // 3], (10**7,), check_invariants=False
    ).coalesce()
    calls = {
        "allreduce": lambda: api.allreduce(values),
        "allreduce of float16": lambda: api.allreduce(halves),
        "allreduce, Max of int64": lambda: api.allreduce(integers, op=api.Max),
        "allreduce, fp16 wire": lambda: api.allreduce(values, compression=api.Compression.fp16),
        "allreduce and its gradient": lambda: torch.autograd.grad(api.allreduce(tracked), tracked, values),
        "Adasum": lambda: api.allreduce(values, op=api.Adasum),
        "sparse allreduce": lambda: api.sparse_allreduce_async(sparse, "sparse", api.Sum)(),
        "ragged allgather": lambda: api.allgather(values[rank:]),
        "uneven alltoall": lambda: api.alltoall(values, splits),
        "broadcast": lambda: api.broadcast(values, 1),
        "reducescatter": lambda: api.reducescatter(values),
        "broadcast_object": lambda: api.broadcast_object(values.numpy(), 0),
        "allgather_object": lambda: api.allgather_object(values.numpy()),
    }
    yield from ((name, call, values.nbytes) for name, call in calls.items())


def of_a_model(api: Any, layers: int, width: int) -> Iterator[Case]:
    model = nn.Sequential(*(nn.Linear(width, width) for _ in range(layers)))
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(width)).sum().backward()
    optimizer.step()
    tensors = [each.detach().clone() for each in model.parameters()]
    state, size = api.elastic.TorchState(model, optimizer, step=0), sum(each.nbytes for each in tensors)

    def one_by_one() -> None:
        for handle in [api.allreduce_async_(each, name=str(number)) for number, each in enumerate(tensors)]:
            api.synchronize(handle)

    def resume() -> None:
        if api.rank():
            optimizer.state.clear()
        api.broadcast_optimizer_state(optimizer, 0)

    yield "allreduce_async_ of each tensor", one_by_one, size
    yield "grouped_allreduce", lambda: api.grouped_allreduce(tensors), size
    yield "broadcast_parameters", lambda: api.broadcast_parameters(model.state_dict(), 0), size
    yield "broadcast_optimizer_state", lambda: api.broadcast_optimizer_state(optimizer, 0), 2 * size
    yield "optimizer state to a new rank", resume, 2 * size
    yield "elastic commit", state.commit, 3 * size


def in_tensorflow(api: Any, count: int) -> Iterator[Case]:
    import tensorflow as tf

    values = tf.random.normal([count + count % 2])
    calls = {"allreduce": api.allreduce, "allgather": api.allgather, "broadcast": lambda each: api.broadcast(each, 0)}
    for name, call in calls.items():
        yield f"TensorFlow {name}, eager", functools.partial(call, values), 4 * count
        graph = tf.function(_of_one_argument(call), autograph=False).get_concrete_function(values)
        yield f"TensorFlow {name}, graph", functools.partial(graph, values), 4 * count


def _of_one_argument(call: Callable[..., object]) -> Callable[[object], object]:
    """TensorFlow would spend 4 ms of each run binding the others to their defaults."""
    return lambda tensor: call(tensor)


def cases(api: Any, framework: str) -> Iterator[Case]:
    for label, count in SIZES.items():
        for name, call, size in (of_one_tensor if framework == "torch" else in_tensorflow)(api, count):
            yield f"{name}, {label}", call, size
    for layers, width in [(7, 33), (1500, 13), (11, 777)] if framework == "torch" else ():
        for name, call, size in of_a_model(api, layers, width):
            yield f"{name}, {2 * layers:,} tensors of {4 * layers * width * (width + 1) / 1e6:.2g} MB", call, size


def measure(library: str, framework: str) -> None:
    api, timings = peers.connect(library, framework), {}
    harness.warm_up(lambda: api.broadcast_object(0, 0))
    for name, call, size in cases(api, framework):
        try:
            began = time.perf_counter()
            call()
            first = max(api.allgather_object(time.perf_counter() - began))  # Some of Horovod's calls take seconds.
            timings[name] = first if first > 2 else harness.median_seconds(call, max(3, min(31, int(0.3 / first))))
        except Exception:  # Horovod lacks some on Gloo.
            if library == "roundel":
                raise
            timings[name] = 0.0
        source, target = torch.ones(2, size, dtype=torch.uint8)
        timings[f"floor of {name}"] = harness.median_seconds(functools.partial(target.copy_, source), 15)
    harness.report(timings)


if __name__ == "__main__":
    measure(sys.argv[1], os.environ["FRAMEWORK"])
