"""The forms in which keys come, and the one form that the kernels take."""

from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch

from roundel.embedding.layout import MAX_KEYS

Counts = npt.NDArray[np.int64]


class Keys(NamedTuple):
    """Bags of int64 keys: one for each slot of the first sample, then of the next.

    Without `offsets`, each bag has `bag` keys.
    """

    values: torch.Tensor
    bags: int
    bag: int
    offsets: torch.Tensor | None = None

    @staticmethod
    def in_runs(values: torch.Tensor, counts: Counts) -> "Keys":
        """`counts` is [any number, slots]."""
        offsets = np.zeros(counts.size + 1, np.int64)
        np.cumsum(counts, out=offsets[1:])
        return Keys(values, counts.size, 0, torch.from_numpy(offsets).to(values.device, non_blocking=True))

    @staticmethod
    def of_slot(values: torch.Tensor, slot: int, slots: int) -> "Keys":
        return Keys.in_runs(values, (np.arange(slots) == slot) * len(values))

    def bag_numbers(self) -> torch.Tensor:
        """For each key, as int32."""
        if self.offsets is None:
            return torch.arange(self.bags, dtype=torch.int32, device=self.values.device).repeat_interleave(self.bag)
        return torch.repeat_interleave(self.offsets.diff().int(), output_size=len(self.values))


def read_keys(keys: torch.Tensor, offsets: torch.Tensor | None, slots: int, device: torch.device) -> Keys:
    _check_type("keys", keys)
    if keys.numel() > MAX_KEYS:
        raise ValueError(f"a lookup takes {MAX_KEYS:,} keys at most, not {keys.numel():,}")
    values = (keys if keys.dtype is torch.int64 and keys.device == device else keys.to(device, torch.int64)).ravel()
    if offsets is None:
        if len(shape := keys.shape) not in (2, 3) or shape[1] != slots:
            raise ValueError(
                f"keys have shape {list(shape)}, not [batch, {slots}] or [batch, {slots}, bag]. For ragged bags, "
                "pass offsets."
            )
        return Keys(values, shape[0] * slots, shape[2] if len(shape) == 3 else 1)
    _check_type("offsets", offsets)
    if keys.dim() != 1 or offsets.dim() != 1 or not 0 < len(offsets) <= MAX_KEYS or (len(offsets) - 1) % slots:
        raise ValueError(
            f"ragged bags take flat keys and batch * {slots} + 1 offsets, not shapes {list(keys.shape)} and "
            f"{list(offsets.shape)}"
        )
    if (offsets[0] != 0) | (offsets[-1] != len(keys)) | (offsets[1:] < offsets[:-1]).any():
        raise ValueError(f"offsets must rise from 0 to the number of keys, {len(keys)}")
    return Keys(values, len(offsets) - 1, 0, offsets.to(device, torch.int64, copy=True).contiguous())


def _check_type(name: str, tensor: torch.Tensor) -> None:
    if not isinstance(tensor, torch.Tensor) or tensor.dtype not in (torch.int64, torch.int32):
        raise TypeError(f"{name} must be an int64 or int32 tensor, not {getattr(tensor, 'dtype', type(tensor))}")


def weigh(keys: Keys, weights: torch.Tensor | None, *, mean: bool, padded: bool) -> torch.Tensor | None:
    """Each key's factor in its bag, in new memory. A mean divides by the sum of the bag's weights, unless that is 0."""
    if weights is None and not (mean and keys.bag != 1):
        return None
    real = keys.values != -1 if padded else torch.ones_like(keys.values, dtype=torch.bool)
    factors = real.float() if weights is None else weights.to(real.device, torch.float32).reshape(-1).where(real, 0)
    if not mean or not len(factors):
        return factors
    if keys.offsets is None:
        totals = (factors := factors.view(keys.bags, keys.bag)).sum(1, keepdim=True)
    else:
        totals = torch.segment_reduce(factors, "sum", offsets=keys.offsets, unsafe=True)
        totals = totals.index_select(0, keys.bag_numbers())  # Indexing would add its gradient up in any order.
    return (factors / totals.where(totals != 0, torch.inf)).view(-1)
