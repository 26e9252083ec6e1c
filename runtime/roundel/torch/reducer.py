"""Averages one optimizer's gradients, in buckets that leave as soon as backward has filled them."""

import functools
import itertools
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from roundel.comm import collectives, engine
from roundel.comm.collectives import Collective, ReduceOp
from roundel.comm.errors import HorovodInternalError
from roundel.torch import backward

BUCKET_BYTES = 16 << 20

_numbers = itertools.count()
_hooks = WeakIdKeyDictionary()  # A parameter reports to the optimizer that was wrapped last.


@dataclass(eq=False)
class _Bucket:
    name: str
    members: range  # Indexes into the reducer's parameters.
    ready: set[int] = field(default_factory=set)
    collective: Collective | None = None


@dataclass(frozen=True)
class _Trace:
    """Recognises a gradient later, without keeping it alive."""

    tensor: "weakref.ref[torch.Tensor]"
    address: int

    def matches(self, gradient: torch.Tensor) -> bool:
        return self.tensor() is gradient and self.address == gradient.data_ptr()


class Reducer:
    """Averaging in place is idempotent, so gradients may accumulate over any number of passes, reduced or not."""

    def __init__(self, optimizer: torch.optim.Optimizer, names: Mapping[int, str], *, passes_per_step: int) -> None:
        self.name = f"optimizer {next(_numbers)}"
        self._optimizer = weakref.proxy(optimizer)
        self._names = names
        self._passes_per_step = passes_per_step
        self._alone = engine.current().place.size == 1
        self._parameters: list[torch.Tensor] = []
        self._known: set[int] = set()
        self._buckets: list[_Bucket] = []
        self.steps = 0
        self._passes: set[int] = set()  # Autograd's numbers for those since the last step.
        self._filled: list[_Bucket] = []
        self._local: set[int] = set()  # Gradients that hold something of this rank's alone.
        self._averaged: list[_Trace | None] | None = None  # As they were left, since the last step.
        self.due = False
        self._adopt_parameters()
        backward.optimizers[self.name] = self

    def synchronize(self, *, stepping: bool = False) -> None:
        """Averages whatever backward has not: it did not run on this rank, or the script set `.grad` itself."""
        self._adopt_parameters()
        averaged = itertools.chain(self._averaged or (), itertools.repeat(None))
        for index, (parameter, known) in enumerate(zip(self._parameters, averaged, strict=False)):
            if parameter.grad is not None and not (known and known.matches(parameter.grad)):
                self._local.add(index)
        if self._local or self._averaged is None:
            self.due = True
            backward.finish(stepping=stepping)

    def begin_step(self) -> None:
        self.synchronize(stepping=True)
        self.steps += 1
        self._passes.clear()
        self._averaged = None

    def gradients(self) -> list[torch.Tensor]:
        return [parameter.grad for parameter in self._parameters if parameter.grad is not None]

    def report(self) -> dict[str, Any] | None:
        self._adopt_parameters()
        if not (self._local or self.due):
            return None
        unchanged = [
            index
            for index, parameter in enumerate(self._parameters)
            if index not in self._local or parameter.grad is None
        ]
        return {"parameters": len(self._parameters), "unchanged": unchanged}

    def settle(self, reports: Sequence[dict[str, Any] | None]) -> None:
        given = {rank: report for rank, report in enumerate(reports) if report}
        self._check_agreement(given)
        unchanged = set.intersection(*(set(report["unchanged"]) for report in given.values()))
        for bucket in self._buckets:
            if bucket.collective is None:
                self._launch(bucket, [index for index in bucket.members if index not in unchanged])
        launched = [bucket.collective for bucket in self._buckets if bucket.collective]
        for bucket in self._buckets:
            bucket.collective = None
            bucket.ready.clear()
        self._local.clear()
        self._filled.clear()
        self.due = False
        for collective in launched:
            collective.wait()
        gradients = (parameter.grad for parameter in self._parameters)
        self._averaged = [None if each is None else _Trace(weakref.ref(each), each.data_ptr()) for each in gradients]

    def _check_agreement(self, reports: Mapping[int, dict[str, Any]]) -> None:
        (first, expected), *others = reports.items()
        for rank, report in others:
            if report["parameters"] != expected["parameters"]:
                raise HorovodInternalError(
                    f"{self.name} trains {expected['parameters']} parameters on rank {first}, "
                    f"and {report['parameters']} on rank {rank}"
                )

    def _adopt_parameters(self) -> None:
        """Also finds parameters that were added or unfrozen since the optimizer was wrapped."""
        groups = self._optimizer.param_groups
        new = [
            each for group in groups for each in group["params"] if id(each) not in self._known and each.requires_grad
        ]
        for run in collectives.fuse(reversed(new), BUCKET_BYTES):  # Backward fills the last layers first.
            label = self._names.get(id(run[0]), f"bucket {len(self._buckets)}")
            first = len(self._parameters)
            bucket = _Bucket(f"{self.name}: {label}", range(first, first + len(run)))
            self._buckets.append(bucket)
            self._parameters += run
            for index, parameter in zip(bucket.members, run, strict=True):
                self._known.add(id(parameter))
                if parameter.grad is not None:
                    self._local.add(index)
                if parameter in _hooks:
                    _hooks[parameter].remove()
                hook = functools.partial(_on_gradient, weakref.ref(self), len(self._buckets) - 1, index)
                _hooks[parameter] = parameter.register_post_accumulate_grad_hook(hook)

    def note_gradient(self, bucket_number: int, index: int) -> None:
        bucket = self._buckets[bucket_number]
        if bucket.collective:
            raise RuntimeError(
                f"{bucket.name}: a gradient changed while it was being averaged. Either an earlier backward() failed "
                "(call optimizer.synchronize() after it), or a parameter is used both inside and outside reentrant "
                "activation checkpointing (pass use_reentrant=False)."
            )
        if bucket in self._filled:  # It is being added to once more.
            self._filled.remove(bucket)
        self._launch_filled()
        self._local.add(index)
        self._passes.add(torch._C._current_graph_task_id())
        if len(self._passes) >= self._passes_per_step:
            self.due = True
            backward.finish_after_this_pass()
            bucket.ready.add(index)
            if len(bucket.ready) == len(bucket.members):
                self._filled.append(bucket)

    def _launch_filled(self) -> None:
        """Autograd may keep as `.grad` a view of memory that it still reads for other branches.

        Such a bucket waits for the end of the pass. Sharing shows only once the gradient's own hook has returned,
        which is why a bucket leaves at the next hook.
        """
        while self._filled:
            bucket = self._filled.pop()
            if not self._alone and all(_is_unshared(self._parameters[index].grad) for index in bucket.members):
                self._launch(bucket, bucket.members)

    def _launch(self, bucket: _Bucket, members: Sequence[int]) -> None:
        gradients = []
        for index in members:
            parameter = self._parameters[index]
            if parameter.grad is None or parameter.grad._is_zerotensor():  # Another rank used it.
                parameter.grad = torch.zeros_like(parameter)
            if parameter.grad.is_sparse:
                raise ValueError(f"{bucket.name}: a gradient is sparse. Use ShardedEmbedding, or sparse=False.")
            gradients.append(parameter.grad)
        if gradients and not self._alone:
            bucket.collective = collectives.allreduce(gradients, ReduceOp.Average, name=bucket.name).start()


def _is_unshared(gradient: torch.Tensor | None) -> bool:
    if gradient is None or gradient.is_sparse:
        return False
    return torch._C._storage_Use_Count(gradient.untyped_storage()._cdata) <= 2  # The tensor, and this question.


def _on_gradient(reducer: "weakref.ref[Reducer]", bucket_number: int, index: int, parameter: torch.Tensor) -> None:
    if (alive := reducer()) and parameter.grad is not None:
        alive.note_gradient(bucket_number, index)
