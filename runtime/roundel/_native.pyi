import enum
from collections.abc import Sequence
from types import ModuleType

_Spans = list[tuple[int, int]]  # address, bytes
_Copies = list[tuple[int, int, int]]  # from, to, elements

class PeerLost(RuntimeError): ...

class Dtype(enum.Enum):
    float32 = 0
    float64 = 1
    float16 = 2
    bfloat16 = 3
    int8 = 4
    uint8 = 5
    int32 = 6
    int64 = 7

class Combine(enum.Enum):
    sum = 0
    min = 1
    max = 2
    product = 3

class _Medium:
    def allreduce(self, sent: _Spans, received: _Spans, dtype: Dtype, combine: Combine, scale: float, /) -> None: ...
    def reducescatter(
        self, sent: list[_Spans], received: _Spans, dtype: Dtype, combine: Combine, scale: float, /
    ) -> None: ...
    def allgather(self, sent: _Spans, received: list[_Spans], /) -> None: ...
    def broadcast(self, data: _Spans, root: int, /) -> None: ...
    def alltoall(self, sent: _Spans, received: _Spans, /) -> None: ...

class Window(_Medium):
    def __init__(self, fd: int, rank: int, names: Sequence[int], chunk_bytes: int, timeout: float, /) -> None: ...
    @staticmethod
    def file_bytes(size: int, /) -> int: ...
    def abandon(self, reason: str, /) -> None: ...
    def post(self, message: bytes, /) -> None: ...
    def collect(self, message: bytes, seconds: float, /) -> list[bytes] | None: ...

class Links(_Medium):
    def __init__(self, fds: list[int], rank: int, names: Sequence[int], timeout: float, /) -> None: ...

def dot_products(dtype: Dtype, a: int, b: int, bounds: list[int], /) -> list[list[float]]: ...
def convert(copies: _Copies, source: Dtype, target: Dtype, scale: float, /) -> None: ...
def copy_past_cache(copies: _Copies, threads: int, /) -> None: ...
def cuda_usable(device: int, /) -> bool: ...
def convert_on_cuda(
    copies: _Copies, source: Dtype, target: Dtype, scale: float, device: int, stream: int, /
) -> None: ...

class Method(enum.Enum):
    sgd = 0
    momentum = 1
    nesterov = 2
    adagrad = 3
    rowwise_adagrad = 4
    adam = 5
    lazy_adam = 6

PIECE: int
# The kernels of csrc/embedding/kernels.h and csrc/optim/kernels.h. Only a build with nvcc has `cuda`.
cpu: ModuleType
cuda: ModuleType
simulated: ModuleType
