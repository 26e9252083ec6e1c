"""The collectives, in place, as every front end and the embeddings use them."""

import enum
import functools
import hashlib
import json
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch

from roundel._native import Combine
from roundel.comm import engine
from roundel.comm.interfaces import Transport
from roundel.comm.matching import Announcement
from roundel.comm.sequencer import Operation
from roundel.comm.shared_memory import DTYPES


class ReduceOp(enum.Enum):
    Average = "Average"
    Sum = "Sum"
    Min = "Min"
    Max = "Max"
    Product = "Product"

    __hash__ = object.__hash__  # Enum's own is written in Python, and this is on the path of every call.


_COMBINE = {
    ReduceOp.Average: Combine.sum,
    ReduceOp.Sum: Combine.sum,
    ReduceOp.Min: Combine.min,
    ReduceOp.Max: Combine.max,
    ReduceOp.Product: Combine.product,
}


class Collective:
    """A collective over some tensors. Either `run` it, or `start` it and leave the tensors alone until `wait`."""

    __slots__ = ("_copies", "_join", "_operation", "_sequencer", "_tensors")

    def __init__(
        self,
        announcement: Announcement,
        tensors: Sequence[torch.Tensor],
        move: Callable[[Transport, Sequence[torch.Tensor]], None],
    ) -> None:
        connected = engine.current()
        self._sequencer = connected.sequencer
        self._tensors = tensors
        self._copies = copies = [
            tensor if tensor.is_contiguous() else tensor.detach().contiguous() for tensor in tensors
        ]
        self._join: Callable[[], None] | None = None
        if connected.cuda and tensors[0].is_cuda:
            launch, self._join = connected.cuda.prepare(copies, lambda transport: move(transport, copies))
            self._operation = Operation(announcement, lambda _: launch())
        else:
            self._operation = Operation(announcement, lambda _: move(connected.cpu, copies))

    @property
    def done(self) -> bool:
        return self._operation.done

    def run(self) -> None:
        self._sequencer.run(self._operation)
        self._deliver()

    def start(self) -> "Collective":
        self._sequencer.submit(self._operation)
        return self

    def wait(self) -> None:
        self._sequencer.wait(self._operation)
        self._deliver()

    def _deliver(self) -> None:
        if self._join:
            self._join()
        for tensor, copy in zip(self._tensors, self._copies, strict=True):
            if copy is not tensor:
                tensor.detach().copy_(copy)
        torch._C._increment_version(self._tensors)  # Autograd cannot see what the kernels write.
        self._tensors = self._copies = []


def allreduce(tensors: Sequence[torch.Tensor], op: ReduceOp, *, name: str = "") -> Collective:
    """Reduces tensors of one dtype and device as one."""
    announcement = _announce("allreduce", name, "op", op, _describe(tensors))
    dtype, size = tensors[0].dtype, engine.current().place.size
    if dtype.is_complex and _COMBINE[op] is Combine.sum:
        tensors = [torch.view_as_real(tensor.detach()) for tensor in tensors]
    elif dtype not in DTYPES:
        raise ValueError(f"{announcement.title}: {op.name} of {dtype} is not supported")
    if op is ReduceOp.Average and not tensors[0].is_floating_point():
        return Collective(announcement, tensors, functools.partial(_average_integers, size=size))
    combine, scale = _COMBINE[op], 1 / size if op is ReduceOp.Average else 1.0
    return Collective(announcement, tensors, lambda transport, data: transport.allreduce(data, combine, scale))


def broadcast(tensors: Sequence[torch.Tensor], root: int, *, name: str = "") -> Collective:
    """Overwrites tensors of one device with the root's."""
    root, size = operator.index(root), engine.current().place.size
    if not 0 <= root < size:
        raise ValueError(f"broadcast: root_rank is {root}, but the ranks are 0 to {size - 1}")
    announcement = _announce("broadcast", name, "root", root, _describe(tensors))
    return Collective(announcement, tensors, lambda transport, data: transport.broadcast(data, root))


def share(value: Any, *, kind: str, **terms: object) -> list[Any]:
    """Gives each rank's value, which is small and plain enough for JSON. It costs one round and no transport."""
    connected = engine.current()
    if connected.place.size == 1:
        return [value]
    announcement = _announce_note(kind, json.dumps(value), **terms)
    notes = connected.sequencer.run(Operation(announcement, lambda notes: notes))
    values = {note: json.loads(note) for note in set(notes)}
    return [values[note] for note in notes]


def fuse(tensors: Iterable[torch.Tensor], most_bytes: int) -> Iterator[list[torch.Tensor]]:
    """Groups tensors, in order, into runs of one dtype and device that can travel as one collective."""
    runs: dict[tuple[torch.dtype, torch.device], tuple[list[torch.Tensor], int]] = {}
    for tensor in tensors:
        run, filled = runs.get(key := (tensor.dtype, tensor.device), ([], 0))
        if run and filled + tensor.nbytes > most_bytes:
            yield run
            run, filled = [], 0
        run.append(tensor)
        runs[key] = run, filled + tensor.nbytes
    yield from (run for run, _ in runs.values())


def abridge(description: object) -> str:
    """Short enough to announce, and still different whenever the description is."""
    text = str(description)
    return text if len(text) <= 200 else f"{text[:150]}... (digest {hashlib.sha256(text.encode()).hexdigest()[:12]})"


def _average_integers(transport: Transport, tensors: Sequence[torch.Tensor], *, size: int) -> None:
    """Divides before summing and keeps the remainders apart, so nothing overflows. Rounds toward zero."""
    with torch.inference_mode():
        for tensor in tensors:
            wide = tensor.long()
            parts = torch.stack([wide.div(size, rounding_mode="floor"), wide.remainder(size)])
            transport.allreduce([parts], Combine.sum, 1)
            floor = parts[0] + parts[1] // size
            tensor.copy_(floor + ((floor < 0) & (parts[1] % size != 0)))


_Description = tuple[torch.dtype, torch.Size, bool]


def _describe(tensors: Sequence[torch.Tensor]) -> tuple[_Description, ...]:
    """Also refuses what the kernels, which trust a tensor's address and size, cannot read."""
    for tensor in tensors:
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"a collective takes a tensor, not {type(tensor).__name__}")
        if tensor.layout is not torch.strided or not (tensor.is_cpu or tensor.is_cuda):
            raise ValueError(f"a collective takes dense CPU or CUDA tensors, not {tensor.layout} on {tensor.device}")
        if tensor.is_conj() or tensor.is_neg() or (not tensor.data_ptr() and tensor.numel()):
            raise ValueError(f"this {type(tensor).__name__} does not hold its own values; pass a plain copy of it")
    return tuple([(tensor.dtype, tensor.shape, tensor.is_cuda) for tensor in tensors])


@functools.lru_cache(maxsize=16)
def _announce_note(kind: str, note: str, **terms: object) -> Announcement:
    return Announcement("", {"kind": kind, **terms}, note)


@functools.lru_cache(maxsize=4096)
def _announce(kind: str, name: str, term: str, value: object, tensors: tuple[_Description, ...]) -> Announcement:
    dtypes, shapes, on_cuda = zip(*tensors, strict=True)
    if len(set(dtypes)) > 1 or len(set(on_cuda)) > 1:
        raise ValueError(f"{kind}: tensors that travel together need one dtype and one device")
    terms = {
        "kind": kind,
        term: str(value).removeprefix("ReduceOp."),
        "dtype": str(dtypes[0]).removeprefix("torch."),
        "shape": abridge(" ".join(str(list(shape)) for shape in shapes)),
        "device": "cuda" if on_cuda[0] else "cpu",
    }
    return Announcement(name, terms)
