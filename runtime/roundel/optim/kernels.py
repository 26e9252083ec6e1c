"""The kernels of csrc/optim/. They trust addresses and sizes, so these calls check them."""

import hashlib
import math
import operator
from collections import defaultdict
from collections.abc import Sequence
from itertools import repeat
from typing import NamedTuple

import torch
from torch import Tensor

from roundel import _native
from roundel.comm import back_ends
from roundel.comm.ops.terms import name_dtype
from roundel.comm.transports.packing import DTYPES

STORED = (torch.float32, torch.float16, torch.bfloat16)
MOMENTS = frozenset([torch.float32, torch.bfloat16])


Parameter = tuple[Tensor, Tensor, Tensor, Tensor]  # Weights, gradient, means and squares.

_kind = operator.attrgetter("device", "dtype", "layout")
_TALLIED_AT_ONCE = 1 << 22  # It bounds the temporary memory.


class Tally(NamedTuple):
    """Counts of values, by their sizes. The last four are of the sizes that are finite and not zero."""

    below_largest: float
    below_smallest: float
    zero: float
    sized: float
    total: float
    lowest: float
    highest: float


def step_seed(*numbers: int) -> int:
    """64 uniform bits for stochastic rounding, alike on every rank."""
    return int.from_bytes(hashlib.blake2b(repr(numbers).encode(), digest_size=8).digest(), "little")


def adam(numbers: tuple[float | int, ...], parameters: Sequence[Parameter], *, lazy: bool) -> None:
    """`numbers` are the kernel's Adam, up to its dtypes.

    A model has hundreds of tensors, so they are looked at a column at a time, which keeps the loops out of Python.
    """
    columns = list(zip(*parameters, strict=True))
    kinds = [set(map(_kind, column)) for column in columns]
    if any(len(each) > 1 for each in kinds):
        alike = defaultdict(list)
        for parameter in parameters:
            alike[tuple(map(_kind, parameter))].append(parameter)
        for some in alike.values():
            adam(numbers, some, lazy=lazy)
        return
    devices, dtypes, layouts = zip(*(each.pop() for each in kinds), strict=True)
    counts = [list(map(Tensor.numel, column)) for column in columns]
    if len(set(devices)) > 1 or counts.count(counts[0]) < 4:
        raise ValueError("a parameter, its gradient and its two moments must have one size, and be on one device")
    check_stored(dtypes[0], "FusedAdam")
    if dtypes[2] not in MOMENTS or dtypes[3] != dtypes[2]:
        raise ValueError(f"FusedAdam's moments are both float32 or both bfloat16, not {dtypes[2]} and {dtypes[3]}")
    if layouts[1] is not torch.strided or dtypes[1] not in (dtypes[0], torch.float32):
        adam(numbers, [(each[0], each[1].to_dense().float(), *each[2:]) for each in parameters], lazy=lazy)
        return
    used = columns
    if not all(all(map(Tensor.is_contiguous, column)) for column in columns):
        used = list(zip(*(_side_by_side(each, by_rows=lazy) for each in parameters), strict=True))
    weights, *others = map(_addresses, used)
    touched = list(map(_touched_rows, used[1])) if lazy else []
    lengths = [count // max(len(rows), 1) for count, rows in zip(counts[0], touched, strict=False)]
    entries = zip(weights, counts[0], *others, _addresses(touched) or repeat(0), lengths or repeat(0), strict=False)
    rule = *numbers, *(DTYPES[each] for each in dtypes[:3])
    back_ends.kernels_for(devices[0], "FusedAdam").adam(back_ends.place(devices[0]), rule, list(entries))
    for column in () if used is columns else (0, 2, 3):
        for original, copy in zip(columns[column], used[column], strict=True):
            if copy is not original:
                original.copy_(copy)
    torch._C._increment_version(columns[0])  # Autograd cannot see what the kernels write.


def quantize(numbers: tuple[float | int, ...], tensor: Tensor) -> None:
    """In place. `numbers` are the kernel's Format."""
    values, device = _gapless(tensor), tensor.device
    entries = [(*_addresses([values]), values.numel())]
    back_ends.kernels_for(device, "quantize").quantize(back_ends.place(device), numbers, DTYPES[tensor.dtype], entries)
    if values is not tensor:
        tensor.copy_(values)


def measure(tensors: Sequence[Tensor], limit: float = math.inf) -> tuple[float, float]:
    """Gives the sum of the squares of the values, once held within `limit`, and the largest size before that.

    Ranks with equal tensors get equal bits. On a GPU the host waits for them.
    """
    kinds = defaultdict(list)
    for tensor in tensors:
        kinds[_kind(tensor)].append(tensor)
    found = [(0.0, 0.0)]
    for (device, dtype, layout), alike in kinds.items():
        alike = alike if layout is torch.strided else [each.coalesce().values() for each in alike]
        if device.type == "cpu" and dtype in STORED:
            alike = alike if all(map(Tensor.is_contiguous, alike)) else list(map(_gapless, alike))
            entries = list(zip(_addresses(alike), map(Tensor.numel, alike), strict=True))
            found.append(_native.cpu.measure(back_ends.place(device), DTYPES[dtype], entries, limit))
        elif alike := [torch.view_as_real(each) if dtype.is_complex else each for each in alike if each.numel()]:
            found.append(_measure_in_torch(alike, limit))
    return math.fsum(squares for squares, _ in found), max(largest for _, largest in found)


def tally(tensor: Tensor, smallest: float, largest: float) -> Tally:
    """Of a dense tensor with some values, as float32."""
    if tensor.is_cpu and tensor.dtype in STORED:
        values = _gapless(tensor)
        entry = *_addresses([values]), values.numel()
        runs = _native.cpu.tally(back_ends.place(tensor.device), DTYPES[tensor.dtype], entry, smallest, largest)
    else:
        chunks = tensor.reshape(-1).split(_TALLIED_AT_ONCE)
        runs = torch.stack([_tally_in_torch(chunk, smallest, largest) for chunk in chunks]).tolist()
    *sums, lowest, highest = zip(*runs, strict=True)
    return Tally._make([*map(sum, sums), min(lowest), max(highest)])


def check_stored(dtype: torch.dtype, user: str) -> None:
    if dtype not in STORED:
        raise ValueError(f"{user} takes float32, float16 or bfloat16, not {name_dtype(dtype)}")


def _measure_in_torch(tensors: list[Tensor], limit: float) -> tuple[float, float]:
    """Without a limit nothing needs the largest size, and the norm stands in for it."""
    largest = float(torch.stack(torch._foreach_norm(tensors, math.inf)).max()) if limit < math.inf else 0.0
    if largest > limit:
        tensors = [each.clamp(-(most := min(limit, torch.finfo(each.dtype).max)), most) for each in tensors]
    if tensors[0].is_cpu:  # torch's sum would depend on the number of threads.
        squares = math.fsum(map(_sum_of_squares, map(_gapless, tensors)))
    else:
        norms = torch._foreach_norm(tensors, 2, dtype=torch.promote_types(tensors[0].dtype, torch.float32))
        squares = math.fsum(norm * norm for norm in torch.stack(norms).tolist())
    return squares, largest or math.sqrt(squares)


def _sum_of_squares(tensor: Tensor) -> float:
    (address,) = _addresses([tensor])
    return _native.dot_products(DTYPES[tensor.dtype], address, address, [0, tensor.numel()])[0][0]


def _tally_in_torch(values: Tensor, smallest: float, largest: float) -> Tensor:
    sizes = values.abs().float()
    counts = [(sizes < largest).sum(), (sizes < smallest).sum(), (sizes == 0).sum()]
    finite = sizes.nan_to_num_(0, 0)
    lowest = finite.where(finite > 0, math.inf).min()
    more = [finite.count_nonzero(), finite.sum(dtype=torch.float64), lowest, finite.max()]
    return torch.stack([each.double() for each in (*counts, *more)])


def _touched_rows(gradient: Tensor) -> Tensor:
    if not gradient.numel():
        return gradient
    rows = gradient.view(len(gradient) if gradient.dim() else 1, -1)
    return (rows.amax(1) != 0) | (rows.amin(1) != 0)


def _side_by_side(tensors: Sequence[Tensor], *, by_rows: bool) -> Sequence[Tensor]:
    """The tensors themselves, if their elements are in one order with no gaps. Otherwise contiguous ones."""
    if (
        not by_rows
        and len({(each.shape, each.stride()) for each in tensors}) == 1
        and _gapless(tensors[0]) is tensors[0]
    ):
        return tensors
    return [each.contiguous() for each in tensors]


def _gapless(tensor: Tensor) -> Tensor:
    is_gapless = tensor.is_contiguous() or torch.ops.aten.is_non_overlapping_and_dense(tensor)
    return tensor if is_gapless else tensor.contiguous()


def _addresses(tensors: Sequence[Tensor]) -> list[int]:
    addresses = list(map(Tensor.data_ptr, tensors))
    for address, tensor in zip(addresses, tensors, strict=True) if 0 in addresses else ():
        if not address and tensor.numel():
            raise ValueError(
                f"this {type(tensor).__name__} does not hold its own values, so Roundel's kernels cannot work on it. "
                "Use torch's own optimizers, or pass its local part."
            )
    return addresses
