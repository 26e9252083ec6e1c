"""The transport over a torch.distributed group: Gloo between pods, NCCL between GPUs."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from roundel._native import Combine

_OPERATORS = {
    Combine.sum: dist.ReduceOp.SUM,
    Combine.min: dist.ReduceOp.MIN,
    Combine.max: dist.ReduceOp.MAX,
    Combine.product: dist.ReduceOp.PRODUCT,
}


def pack(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """One flat tensor with the values of all. A single tensor is not copied."""
    return tensors[0].view(-1) if len(tensors) == 1 else torch.cat([tensor.view(-1) for tensor in tensors])


def unpack(flat: torch.Tensor, tensors: Sequence[torch.Tensor]) -> None:
    if len(tensors) > 1:
        parts = flat.split([tensor.numel() for tensor in tensors])
        torch._foreach_copy_([tensor.view(-1) for tensor in tensors], list(parts))


class ProcessGroup:
    """The group is Roundel's own, so a script may use torch.distributed beside it."""

    def __init__(self, backend: Any) -> None:
        self._backend = backend

    @classmethod
    def gloo(cls, store: dist.Store, *, rank: int, size: int, timeout: float) -> "ProcessGroup":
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
        options = dist.AllreduceOptions()
        options.reduceOp = _OPERATORS[combine]  # type: ignore[assignment]
        self._backend.allreduce([flat], options).wait()
        unpack(flat, tensors)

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

    def close(self) -> None:
        self._backend.shutdown()
        del self._backend


def _as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    # view(-1) would keep the odd stride that a tensor of one element, or none, may have.
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)
