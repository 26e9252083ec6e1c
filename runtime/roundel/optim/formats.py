"""Float formats of any width, simulated within the floats that tensors really have."""

import math
import operator
from typing import Any, NamedTuple

import torch

from roundel.comm import buffers
from roundel.optim import kernels


class FloatFormat(NamedTuple):
    """A sign, an exponent and a fraction. The lowest exponent is for subnormals, and none is spent on infinity.

    `top_exponent` is that of the largest value. Unless it is given, it follows each tensor: it is that of the largest
    size, or of the mean size plus `deviations` standard deviations, raised by `headroom`.
    """

    exponent_bits: int
    fraction_bits: int
    top_exponent: int | None = None
    stochastic: bool = False
    subnormals: bool = True
    headroom: int = 0
    deviations: float | None = None


def read_format(given: Any) -> FloatFormat | None:
    """Optimizers store a format as the plain tuple of its fields."""
    if given is None:
        return None
    if not isinstance(given, tuple | list):
        raise TypeError(f"a format is a FloatFormat(exponent_bits, fraction_bits), not {given!r}")
    read = FloatFormat(*given)
    ranges = {"exponent_bits": (1, 8), "fraction_bits": (0, 23), "top_exponent": (-126, 127), "headroom": (-64, 64)}
    for field, (low, high) in ranges.items():
        if not low <= operator.index(value := getattr(read, field) or 0) <= high:
            raise ValueError(f"a format's {field} is from {low} to {high}, not {value}")
    if not 0 <= (read.deviations or 0) < math.inf:
        raise ValueError(f"a format's deviations is {read.deviations}, but it cannot be negative")
    return read


def check_seeded(seed: object, *formats: FloatFormat | None) -> None:
    if seed is None and any(each and each.stochastic for each in formats):
        raise ValueError("stochastic rounding needs a seed that is new at each step, such as the step's number")


def quantized(tensor: torch.Tensor, float_format: FloatFormat | None, *seeds: int) -> torch.Tensor:
    copy = buffers.empty_like(tensor).copy_(tensor.detach())
    quantize_(copy, float_format, kernels.step_seed(*seeds))
    return copy


def quantize_(tensor: torch.Tensor, float_format: FloatFormat | None, seed: int) -> None:
    kernels.check_stored(tensor.dtype, "quantize")
    if float_format is None or not tensor.numel():
        return
    stored, top = torch.finfo(tensor.dtype), float_format.top_exponent
    if top is None:
        top = exponent(_top_size(tensor, float_format.deviations)) + float_format.headroom
    top = min(max(top, -126), 127)
    fraction_bits = min(float_format.fraction_bits, -exponent(stored.eps))
    bottom = max(top - (2**float_format.exponent_bits - 2), -126)
    smallest = 2.0 ** (bottom - fraction_bits * float_format.subnormals)
    largest = (2 - 2.0**-fraction_bits) * 2.0 ** min(top, exponent(stored.max))
    kernels.quantize((fraction_bits, bottom + 127, smallest, largest, bool(float_format.stochastic), seed), tensor)


def exponent(size: float) -> int:
    return math.frexp(size)[1] - 1


def _top_size(tensor: torch.Tensor, deviations: float | None) -> float:
    """Of the finite values."""
    if deviations is None:
        if not tensor.is_cpu and math.isfinite(largest := float(torch.linalg.vector_norm(tensor, math.inf))):
            return largest
        return kernels.tally(tensor, 0, 0).highest
    deviation, mean = torch.std_mean(tensor.abs().nan_to_num_(0, 0).double(), correction=0)
    return float((mean + deviations * deviation).float())  # Unlike processors may differ in a double's last bits.
