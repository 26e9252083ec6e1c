"""How gradients sit within float16's range, for choosing a loss scale."""

import csv
import math
import operator
import os
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import torch

from roundel import telemetry
from roundel.comm import engine
from roundel.optim.formats import exponent
from roundel.optim.kernels import tally


class Row(NamedTuple):
    """The shares are of all values. The exponents are binary, and of the sizes that are finite and not zero."""

    step: int
    name: str
    elements: int
    saturated: float
    flushed: float
    zero: float
    min_exponent: int | None
    mean_exponent: int | None
    max_exponent: int | None


class Statistics:
    """Looks at step 0, at powers of two below `every`, and at its multiples. Rank 0 appends the rows to `log`.

    A value is saturated if it is `largest` or more, or NaN, and flushed if it is above zero but below `smallest`.
    """

    def __init__(
        self,
        log: str | os.PathLike[str] | None = None,
        *,
        every: int = 512,
        largest: float = 65504.0,
        smallest: float = 2.0**-24,
    ) -> None:
        if operator.index(every) < 1:
            raise ValueError(f"every is {every}, but it must be 1 or more")
        if not 0 < smallest < largest:
            raise ValueError(f"smallest is {smallest} and largest {largest}, but 0 < smallest < largest must hold")
        self._log = Path(log) if log else None
        self._every, self._largest, self._smallest = every, largest, smallest

    def _is_due(self, step: int) -> bool:
        """TensorFlow's integers serve too."""
        return (step % self._every == 0) | ((step < self._every) & (step & (step - 1) == 0))

    def _record(self, gradients: Iterable[tuple[str, torch.Tensor]], step: int) -> list[Row]:
        rows = [self._describe(step, name, gradient) for name, gradient in gradients if gradient.numel()]
        if total := sum(row.elements for row in rows):
            telemetry.note(
                gradient_saturated_ratio=sum(row.saturated * row.elements for row in rows) / total,
                gradient_flushed_ratio=sum(row.flushed * row.elements for row in rows) / total,
                gradient_zero_ratio=sum(row.zero * row.elements for row in rows) / total,
                gradient_min_exponent=min(_known(row.min_exponent for row in rows), default=math.nan),
                gradient_max_exponent=max(_known(row.max_exponent for row in rows), default=math.nan),
            )
        if self._log and not (engine.is_initialized() and engine.placement().rank):
            self._log.parent.mkdir(parents=True, exist_ok=True)
            with self._log.open("a", newline="", encoding="utf-8") as file:
                lines = ([f"{each:.6g}" if isinstance(each, float) else each for each in row] for row in rows)
                csv.writer(file, "excel-tab", lineterminator="\n").writerows([Row._fields] * (not file.tell()))
                csv.writer(file, "excel-tab", lineterminator="\n").writerows(lines)
        return rows

    def _describe(self, step: int, name: str, gradient: torch.Tensor) -> Row:
        values = (gradient.coalesce().values() if gradient.is_sparse else gradient).detach()
        found = tally(values if values.numel() else values.new_zeros(1), self._smallest, self._largest)
        sizes, count = (found.lowest, found.total / (found.sized or 1), found.highest), max(values.numel(), 1)
        low, mean, high = (exponent(size) if found.sized else None for size in sizes)
        shares = (count - found.below_largest) / count, (found.below_smallest - found.zero) / count, found.zero / count
        return Row(step, name, values.numel(), *shares, low, mean, high)


def _known(exponents: Iterable[int | None]) -> list[float]:
    return [each for each in exponents if each is not None]
