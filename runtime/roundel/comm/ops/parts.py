"""Groups small tensors and cuts up large ones, and keeps the resulting parts moving."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch

from roundel.comm.operation import Steps
from roundel.comm.transports.interfaces import Finish, Tensors, complete
from roundel.comm.transports.packing import flatten

LANE_BYTES = 4 << 20
POD_BYTES = 16 << 20  # Within a pod, this takes about as long.
_MESSAGE_BYTES = 128 << 10  # Each other pod gets a message for each part, and small ones are slow.

Sizes = Sequence[tuple[torch.dtype, int]]  # Each tensor's dtype and number of elements.
Part = list[tuple[int, slice | None]]  # Each tensor's position, and its elements if not all.


def fuse(tensors: Iterable[torch.Tensor], most_bytes: float = math.inf) -> Iterator[list[torch.Tensor]]:
    """Groups tensors, in order, into runs of one dtype and device."""
    runs: dict[tuple[torch.dtype, torch.device], tuple[list[torch.Tensor], int]] = {}
    for tensor in tensors:
        run, filled = runs.get(key := (tensor.dtype, tensor.device), ([], 0))
        if run and filled + tensor.nbytes > most_bytes:
            yield run
            run, filled = [], 0
        run.append(tensor)
        runs[key] = run, filled + tensor.nbytes
    yield from (run for run, _ in runs.values())


def bulk(sizes: Sizes) -> int:
    return sum(count * dtype.itemsize for dtype, count in sizes)


def part_bytes(ranks: int, pod_size: int) -> int:
    pods = ranks // pod_size
    return POD_BYTES if pods == 1 else pod_size * max(LANE_BYTES, pods * _MESSAGE_BYTES)


def cut(sizes: Sizes, most_bytes: float) -> list[Part]:
    """A part has one dtype.

    The parts do not depend on timing, so neither does the order in which a transport adds things up.
    """
    parts: list[Part] = []
    filling: dict[torch.dtype, tuple[Part, int]] = {}
    for position, (dtype, count) in enumerate(sizes):
        size = count * dtype.itemsize
        if size > most_bytes:
            step = 64 * math.ceil(count / math.ceil(size / most_bytes) / 64)
            parts += [[(position, slice(at, at + step))] for at in range(0, count, step)]
            continue
        part, filled = filling.get(dtype, ([], 0))
        if not part or filled + size > most_bytes:
            part, filled = [], 0
            parts.append(part)
        part.append((position, None))
        filling[dtype] = part, filled + size
    return parts


def select(tensors: Tensors, part: Part) -> Tensors:
    return [tensors[position] if some is None else flatten(tensors[position])[some] for position, some in part]


def move[T](parts: Sequence[Part], begin: Callable[[Part], Finish], result: T, *, in_steps: bool) -> T | Steps[T]:
    """A part is begun before the last is finished, so the work within pods overlaps the traffic between them."""

    def steps() -> Steps[T]:
        under_way = begin(parts[0])
        for part in parts[1:]:
            yield
            earlier, under_way = under_way, begin(part)
            complete(earlier)
        complete(under_way)
        return result

    if in_steps:
        return steps()
    for part in parts:
        complete(begin(part))
    return result
