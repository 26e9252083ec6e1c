"""A state dict's pickle without the values of its dense tensors, which travel faster on their own.

Only those within plain containers are left out. Any other object may use its tensors as it is unpickled.
"""

import pickle
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

_ATOMS = frozenset([int, float, bool, str, type(None)])


@dataclass(frozen=True)
class _Blank:
    shape: torch.Size
    strides: tuple[int, ...]  # Fused optimizers assume that state is laid out as its parameter is.
    dtype: torch.dtype
    on_cuda: bool


def take_apart(state: Any) -> tuple[bytes, list[torch.Tensor]]:
    """Gives the outline, and the tensors that it lacks."""
    import cloudpickle  # Few scripts need it.

    tensors: list[torch.Tensor] = []
    blanks: dict[tuple[Any, ...], _Blank] = {}  # One that comes again costs the pickle two bytes.

    def take_out(tensor: torch.Tensor) -> Any:
        if tensor.layout is not torch.strided:
            return tensor
        tensors.append(tensor)
        strides = (tensor if tensor.is_contiguous() else torch.empty_like(tensor, device="meta")).stride()
        fields = tensor.shape, strides, tensor.dtype, tensor.is_cuda
        return blanks.get(fields) or blanks.setdefault(fields, _Blank(*fields))

    return cloudpickle.dumps(_swap(torch.Tensor, take_out, state)), tensors


def rebuild(outline: bytes, gpu: torch.device | str) -> tuple[Any, list[torch.Tensor]]:
    """Gives the state dict, and the tensors within it that have yet to be filled."""
    tensors: list[torch.Tensor] = []

    def put_in(blank: _Blank) -> torch.Tensor:
        device = gpu if blank.on_cuda else "cpu"
        tensors.append(torch.empty_strided(blank.shape, blank.strides, dtype=blank.dtype, device=device))
        return tensors[-1]

    return _swap(_Blank, put_in, pickle.loads(outline)), tensors


def _swap(kind: type, replace: Callable[[Any], Any], value: Any) -> Any:
    """`tree_map_only`, which is several times slower over the commonest containers."""
    if (actual := type(value)) is kind:
        return replace(value)
    if actual is dict:
        return {key: _swap(kind, replace, each) for key, each in value.items()}
    if actual is list:
        return [_swap(kind, replace, each) for each in value]
    return value if actual in _ATOMS else tree_map_only(kind, replace, value)
