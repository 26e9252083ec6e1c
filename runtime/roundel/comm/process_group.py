"""The transport over a torch.distributed group: Gloo between pods, NCCL between GPUs."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from roundel._native import Combine
from roundel.comm import buffers

_OPERATORS = {
    Combine.sum: dist.ReduceOp.SUM,
    Combine.min: dist.ReduceOp.MIN,
    Combine.max: dist.ReduceOp.MAX,
    Combine.product: dist.ReduceOp.PRODUCT,
}


def pack(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """One flat tensor with the values of all. A single tensor is not copied."""
    parts = [tensor.view(-1) for tensor in tensors]
    if len(parts) == 1:
        return parts[0]
    if parts[0].is_cuda:
        return torch.cat(parts)
    return torch.cat(parts, out=buffers.empty(sum(map(len, parts)), dtype=parts[0].dtype))


def unpack(flat: torch.Tensor, tensors: Sequence[torch.Tensor]) -> None:
    if len(tensors) > 1:
        parts = flat.split([tensor.numel() for tensor in tensors])
        torch._foreach_copy_([tensor.view(-1) for tensor in tensors], list(parts))


@contextlib.contextmanager
def _batch_scheduling() -> Iterator[None]:
    """Threads started within this never preempt the thread that wakes them.

    Gloo's event loop spins on a lock that its waker holds. When cores are few, that costs a whole time slice.
    """
    ordinary = os.sched_getscheduler(0) == os.SCHED_OTHER

    def switch(policy: int) -> None:
        with contextlib.suppress(OSError):  # Sandboxed kernels may refuse.
            if ordinary:
                os.sched_setscheduler(0, policy, os.sched_param(0))

    switch(os.SCHED_BATCH)
    try:
        yield
    finally:
        switch(os.SCHED_OTHER)


class ProcessGroup:
    """The group is Roundel's own, so a script may use torch.distributed beside it."""

    def __init__(self, backend: Any) -> None:
        self._backend = backend

    @classmethod
    def gloo(cls, store: dist.Store, *, rank: int, size: int, timeout: float) -> "ProcessGroup":
        with _batch_scheduling():
            return cls(dist.ProcessGroupGloo(store, rank, size, timedelta(seconds=timeout)))

    @classmethod
    def nccl(cls, store: dist.Store, *, rank: int, size: int, timeout: float) -> "ProcessGroup":
        options = dist.ProcessGroupNCCL.Options()
        options._timeout = timedelta(seconds=timeout)
        return cls(dist.ProcessGroupNCCL(store, rank, size, options))

    @torch.inference_mode()
    def allreduce(self, tensors: Sequence[torch.Tensor], combine: Combine, scale: float) -> None:
        flat = pack(tensors)
        if scale != 1:
            flat.mul_(scale)  # Before the sum, which could overflow in 16 bits.
        if flat.is_floating_point() and combine in (Combine.min, Combine.max):
            nans = flat.isnan().to(torch.uint8)  # The libraries keep or drop a NaN, depending on whose it is.
            self._allreduce(nans, Combine.max)
            flat.masked_fill_(nans.bool(), torch.nan)
        self._allreduce(flat, combine)
        unpack(flat, tensors)

    def _allreduce(self, flat: torch.Tensor, combine: Combine) -> None:
        options = dist.AllreduceOptions()
        options.reduceOp = _OPERATORS[combine]  # type: ignore[assignment]
        self._backend.allreduce([flat], options).wait()

    @torch.inference_mode()
    def broadcast(self, tensors: Sequence[torch.Tensor], root: int) -> None:
        as_bytes = [_as_bytes(tensor) for tensor in tensors]
        flat = pack(as_bytes)
        options = dist.BroadcastOptions()
        options.rootRank = root
        self._backend.broadcast([flat], options).wait()
        unpack(flat, as_bytes)

    def alltoall(
        self, sent: torch.Tensor, sent_rows: list[int], received: torch.Tensor, received_rows: list[int]
    ) -> None:
        self._backend.alltoall_base(received, sent, received_rows, sent_rows, dist.AllToAllOptions()).wait()

    def close(self, *, abort: bool = False) -> None:
        self._backend.abort() if abort else self._backend.shutdown()
        del self._backend


def _as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    # view(-1) would keep the odd stride that a tensor of one element, or none, may have.
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)
