import enum

_Spans = list[tuple[int, int]]  # address, bytes
_Matrix = tuple[int, int, int]  # address, rows, dim
_Layout = tuple[int, int, int, int]  # address of rows, address of starts, slots, ranks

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

class Window:
    def __init__(self, fd: int, rank: int, size: int, first_rank: int, chunk_bytes: int, timeout: float, /) -> None: ...
    @staticmethod
    def file_bytes(size: int, /) -> int: ...
    def abandon(self, reason: str, /) -> None: ...
    def post(self, message: bytes, /) -> None: ...
    def collect(self, message: bytes, seconds: float, /) -> list[bytes] | None: ...
    def allreduce(self, data: _Spans, dtype: Dtype, combine: Combine, scale: float, /) -> None: ...
    def broadcast(self, data: _Spans, root: int, /) -> None: ...
    def alltoall(self, sent: _Spans, received: _Spans, /) -> None: ...

def locate(layout: _Layout, keys: int, batch: int, bag: int, addresses: int, threads: int, /) -> int: ...
def group(
    addresses: int, count: int, bound: int, distinct: int, offsets: int, positions: int, scratch: int, threads: int, /
) -> int: ...
def number_positions(offsets: int, positions: int, groups: int, index: int, count: int, /) -> None: ...
def sum_bags(source: _Matrix, index: int, bag: int, out: _Matrix, threads: int, /) -> None: ...
def sum_groups(
    source: _Matrix, offsets: int, positions: int, bag: int, scale: float, out: _Matrix, squares: int, threads: int, /
) -> float: ...
def initialise(layout: _Layout, rank: int, seed: int, bound: float, shard: _Matrix, threads: int, /) -> None: ...
def step_sgd(shard: _Matrix, rows: int, gradients: _Matrix, scale: float, lr: float, threads: int, /) -> None: ...
def step_rowwise_adagrad(
    shard: _Matrix,
    accumulators: int,
    rows: int,
    gradients: _Matrix,
    squares: int,
    scale: float,
    lr: float,
    eps: float,
    threads: int,
    /,
) -> None: ...
