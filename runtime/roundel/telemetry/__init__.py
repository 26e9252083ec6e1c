"""What a rank tells its agent. Without an agent these calls do no harm."""

import functools
import os
import time
from typing import Any

from roundel.telemetry.block import VARIABLE, Block

_GPU_READ_SECONDS = 1.0
_next_gpu_read = 0.0


@functools.cache
def _block() -> Block:
    folder = os.environ.get(VARIABLE)
    return Block.attach(folder and f"{folder}/{os.environ.get('LOCAL_RANK', 0)}")


def progress(samples: int = 0, loss: Any = None) -> None:
    """Counts one step, in which this rank trained on `samples` samples. `loss` is a number or a scalar tensor.

    A loss on a GPU is read once a second at most, because reading it makes the host wait for the GPU.
    """
    global _next_gpu_read
    if not samples >= 0:
        raise ValueError(f"progress: samples is {samples}, but it counts this rank's samples in one step")
    block, now = _block(), time.monotonic()
    block.count_step(float(samples), now)
    if getattr(loss, "is_cuda", False):
        if now < _next_gpu_read:
            return
        _next_gpu_read = now + _GPU_READ_SECONDS
    if loss is not None:
        block.set_loss(float(loss.item() if hasattr(loss, "item") else loss))


def note_saved(step: int) -> None:
    _block().set_saved_step(step)


def note_resumed(step: int) -> None:
    _block().set_resumed_step(step)


def note_peer_lost() -> None:
    """If this rank now fails, it is not the first cause."""
    _block().set_peer_lost()
