"""Tools for choosing a precision: simulated float formats, and statistics of the gradients."""

import operator
from collections.abc import Iterable
from typing import Any

import torch

from roundel.optim.formats import FloatFormat, check_seeded, quantized, read_format
from roundel.optim.statistics import Row, Statistics
from roundel.torch.eager import eager
from roundel.torch.table_handle import TableHandle


class GradientStatistics(Statistics):
    @eager
    def record(self, named_parameters: Iterable[tuple[str, torch.Tensor]], step: int) -> list[Row]:
        """Call it after `backward()`, while the gradients are still scaled. Gives no rows unless the step is due."""
        if not self._is_due(step := operator.index(step)):
            return []
        dense = ((name, each.grad) for name, each in named_parameters if not isinstance(each, TableHandle))
        return self._record([(name, gradient) for name, gradient in dense if gradient is not None], step)


@eager
def quantize(
    tensor: torch.Tensor, format: FloatFormat | None, *, backward: FloatFormat | None = None, seed: int | None = None
) -> torch.Tensor:
    """Rounds the values to the format, within their own dtype. The gradient passes through, rounded to `backward`."""
    formats = read_format(format), read_format(backward)
    check_seeded(seed, *formats)
    return _Quantize.apply(tensor, *formats, operator.index(seed or 0))  # type: ignore[no-any-return]


class _Quantize(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, tensor: torch.Tensor, forward: FloatFormat | None, backward: FloatFormat | None, seed: int
    ) -> torch.Tensor:
        ctx.format, ctx.seed = backward, seed
        return quantized(tensor, forward, seed, 0)

    @staticmethod
    @eager
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None, None]:
        return quantized(gradient, ctx.format, ctx.seed, 1) if ctx.format else gradient, None, None, None
