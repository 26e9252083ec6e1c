"""An operation on tensors: it finds the transport for their device, and hands the result over."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch

from roundel.comm import buffers
from roundel.comm.group import Group
from roundel.comm.matching import Announcement
from roundel.comm.operation import Operation, Steps
from roundel.comm.transports.interfaces import Tensors, Transport


class Collective[T](Operation[T]):
    """Either `run` it, or `start` it and leave its tensors alone until `wait`."""

    __slots__ = ("_after", "_sequencer")

    def __init__(
        self,
        group: Group,
        announcement: Announcement,
        tensors: Tensors,
        move: Callable[[Transport, list[str]], T | Steps[T]],
    ) -> None:
        """`tensors` are all that `move` uses, bar those that it makes itself."""
        self._sequencer = group.sequencer
        self._after: tuple[Callable[[Any], Any], ...] = ()
        if tensors[0].is_cuda:
            launch, collect = group.cuda.prepare(announcement.title, tensors, move)
            self._after = (collect,)
            Operation.__init__(self, announcement, launch)
        else:
            Operation.__init__(self, announcement, functools.partial(move, group.cpu))

    def then(self, convert: Callable[[T], Any]) -> "Collective[Any]":
        """Passes the result through `convert`, on the thread that waits for it."""
        self._after += (convert,)
        return self

    def into(self: "Collective[Tensors]", written: Tensors, tensors: Tensors) -> "Collective[Tensors]":
        """For one that gives `written`, which is `readable(tensors)`. It then gives `tensors`."""
        self._after += (note_written if written is tensors else functools.partial(write_back, tensors=tensors),)
        return self

    def run(self) -> T:
        self._sequencer.run(self)
        return self._deliver()

    def start(self, *, at_once: bool = True) -> "Collective[T]":
        """Unless `at_once`, it may lie until a `wait`, which then needs no second thread."""
        self._sequencer.submit(self) if at_once else self._sequencer.enqueue(self)
        return self

    def wait(self) -> T:
        self._sequencer.wait(self)
        return self._deliver()

    def settle(self) -> None:
        """Waits, but leaves the result or the error for `wait`."""
        with contextlib.suppress(Exception):
            self._sequencer.wait(self)

    def _deliver(self) -> T:
        while self._after:
            self.result, self._after = self._after[0](self.result), self._after[1:]
        return self.result


def readable(tensors: Tensors) -> Tensors:
    """Contiguous, and hidden from autograd. Usually the very list."""
    for tensor in tensors:
        if tensor.requires_grad or not tensor.is_contiguous():
            return [each.detach().contiguous() for each in tensors]
    return tensors


def note_written(tensors: Tensors) -> Tensors:
    """Autograd cannot see what the kernels write."""
    torch._C._increment_version(tensors)
    return tensors


def write_back(written: Tensors, tensors: Tensors) -> Tensors:
    """Completes a write to `tensors` that went to `readable(tensors)`."""
    for source, tensor in zip(written, tensors, strict=True):
        if source.data_ptr() != tensor.data_ptr():
            with torch.inference_mode():
                tensor.detach().copy_(source)
    return note_written(tensors)


def snapshot(tensors: Tensors) -> list[torch.Tensor]:
    """Copies, for a collective to work on while the caller goes on using the originals."""
    return [buffers.empty_like(tensor).copy_(tensor.detach() if tensor.requires_grad else tensor) for tensor in tensors]
