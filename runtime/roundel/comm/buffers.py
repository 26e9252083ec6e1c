"""Large CPU tensors that reuse their memory.

malloc returns a big block to the kernel as soon as it is freed, and faulting the next one in costs more than the
lookup or exchange that fills it. These blocks come back here once the last tensor that uses them is gone.
"""

import contextlib
import math
import mmap
import threading
import time
import weakref
from collections import deque

import numpy as np
import torch

_CPU = torch.device("cpu")
_SMALLEST = 128 << 10
_HUGE_PAGE = 2 << 20
_OF_WIDTH = {1: "i1", 2: "i2", 4: "i4", 8: "i8", 16: "c16"}  # NumPy lacks some of torch's dtypes.
_IDLE_SECONDS = 20.0  # A block that no request has wanted for this long goes back to the kernel.


def _map(size: int) -> mmap.mmap:
    # Recent kernels align a mapping to huge pages when its length is a multiple of one.
    length = -(-size // _HUGE_PAGE) * _HUGE_PAGE if size > _HUGE_PAGE // 2 else max(size, 1)
    try:
        block = mmap.mmap(-1, length, flags=mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError(f"cannot allocate {size / 2**30:,.1f} GiB") from error
    with contextlib.suppress(OSError):  # A kernel may be built without huge pages.
        block.madvise(mmap.MADV_HUGEPAGE)
    return block


def prime_malloc() -> None:
    """glibc keeps freed memory for reuse only up to twice the largest block that it has seen freed, 32 MiB at most.

    The pool hides the large blocks from it, and the model's own tensors would then be faulted in afresh at each step.
    """
    np.empty(31 << 20, np.uint8)


def lasting(*shape: int, dtype: torch.dtype = torch.float32, device: torch.device | None = None) -> torch.Tensor:
    """Long-lived zeros. On the CPU they are on huge pages, which make random access much cheaper."""
    with torch.inference_mode(False):
        if device is not None and device.type != "cpu":
            return torch.zeros(shape, dtype=dtype, device=device)
        block = _map(math.prod(shape) * dtype.itemsize)
        return torch.from_numpy(np.ndarray(shape, _OF_WIDTH[dtype.itemsize], block)).view(dtype)


class _Pool:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._next_trim = 0.0
        self._free: list[tuple[mmap.mmap, float]] = []  # With the time at which each came back; oldest first.
        self._returned: deque[mmap.mmap] = deque()  # A finalizer can run anywhere, so it must not need the lock.

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size < _SMALLEST:
            if time.monotonic() > self._next_trim:
                with self._lock:
                    self._trim()
            return torch.empty(*shape or [()], dtype=dtype, device=_CPU)
        block = self._take(size)
        array = np.ndarray(shape, _OF_WIDTH[dtype.itemsize], block)
        weakref.finalize(array, self._returned.append, block).atexit = False
        return torch.from_numpy(array).view(dtype)

    def _trim(self) -> None:
        now = time.monotonic()
        self._next_trim = now + 1
        while self._returned:
            self._free.append((self._returned.popleft(), now))
        while self._free and self._free[0][1] < now - _IDLE_SECONDS:
            del self._free[0]

    def _take(self, size: int) -> mmap.mmap:
        with self._lock:
            self._trim()
            # The newest is the likeliest to be in the cache still.
            for index in reversed(range(len(self._free))):
                if size <= len(self._free[index][0]) <= 2.25 * size:
                    return self._free.pop(index)[0]
            # Sizes have changed. Giving up an outgrown block keeps a growing batch from piling them up.
            outgrown = [entry for entry in self._free if size / 2 < len(entry[0]) < size]
            if outgrown:
                self._free.remove(outgrown[0])
        return _map(size + size // 8)  # The number of distinct keys varies a little from batch to batch.


empty = _Pool().empty


def empty_for(tensor: torch.Tensor, *shape: int, dtype: torch.dtype | None = None) -> torch.Tensor:
    """On the tensor's device, and by default of its dtype."""
    dtype = dtype or tensor.dtype
    return empty(*shape, dtype=dtype) if tensor.is_cpu else torch.empty(shape, dtype=dtype, device=tensor.device)


def empty_like(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.nbytes >= _SMALLEST and tensor.is_cpu and tensor.is_contiguous():
        return empty(*tensor.shape, dtype=tensor.dtype)
    return torch.empty_like(tensor)
