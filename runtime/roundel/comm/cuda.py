"""Runs collectives of CUDA tensors over NCCL, on a stream of their own, without making the host wait."""

from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist

from roundel.comm.interfaces import Transport
from roundel.comm.process_group import ProcessGroup


class Cuda:
    def __init__(self, store: dist.Store, *, rank: int, size: int, timeout: float) -> None:
        self._connect = lambda: ProcessGroup.nccl(store, rank=rank, size=size, timeout=timeout)
        self._device: torch.device | None = None
        self._nccl: tuple[ProcessGroup, torch.cuda.Stream] | None = None

    def prepare(
        self, tensors: Sequence[torch.Tensor], move: Callable[[Transport], None]
    ) -> tuple[Callable[[], None], Callable[[], None]]:
        """Gives `launch`, for the sequencer to call, and `join`, for the caller once it has been launched."""
        device = tensors[0].device
        self._device = self._device or device
        if device != self._device:
            raise ValueError(f"a rank works with one GPU: this tensor is on {device}, earlier ones on {self._device}")
        ready = torch.cuda.current_stream(device).record_event()
        finished = torch.cuda.Event()

        def launch() -> None:
            with torch.cuda.device(device):
                # Connecting is itself collective, so it too happens in the sequencer's order.
                group, stream = self._nccl = self._nccl or (self._connect(), torch.cuda.Stream(device, priority=-1))
                with torch.cuda.stream(stream):
                    stream.wait_event(ready)
                    move(group)
                    finished.record(stream)
                for tensor in tensors:  # The caller may drop them without waiting.
                    tensor.record_stream(stream)

        return launch, lambda: torch.cuda.current_stream(device).wait_event(finished)

    def close(self, *, failed: bool) -> None:
        if self._nccl:
            self._nccl[0].close(abort=failed)  # Kernels that wait for a lost rank would never finish.
