"""Checks the tensors of a collective, and puts what the ranks must agree on into words."""

import functools
import hashlib
from collections.abc import Sequence

import torch

Description = tuple[torch.dtype, torch.Size, bool]  # The last is whether it is on a GPU.


def describe(tensors: Sequence[torch.Tensor]) -> tuple[Description, ...]:
    """Also refuses what the kernels, which trust a tensor's address and size, cannot read."""
    descriptions = []
    for tensor in tensors:
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"a collective takes a tensor, not {type(tensor).__name__}")
        on_cuda = tensor.is_cuda
        if tensor.layout is not torch.strided or not (on_cuda or tensor.is_cpu):
            raise ValueError(f"a collective takes dense CPU or CUDA tensors, not {tensor.layout} on {tensor.device}")
        if tensor.is_conj() or tensor.is_neg() or (not tensor.data_ptr() and tensor.numel()):
            raise ValueError(f"this {type(tensor).__name__} does not hold its own values; pass a plain copy of it")
        descriptions.append((tensor.dtype, tensor.shape, on_cuda))
    return tuple(descriptions)


def tensor_terms(
    kind: str, tensors: Sequence[Description], *, by_rows: bool = False, ragged: bool = False
) -> dict[str, str]:
    """`by_rows` says that dimension 0 is cut or joined, and `ragged` that ranks may differ in it."""
    if not tensors:
        raise ValueError(f"{kind}: the list of tensors is empty")
    dtypes, shapes, on_cuda = zip(*tensors, strict=True)
    if len(set(on_cuda)) > 1:
        raise ValueError(f"{kind}: tensors that travel together must all be on the CPU, or all on the GPU")
    if any(dtype in _QUANTIZED for dtype in dtypes):
        raise ValueError(f"{kind}: a quantized tensor's scale would not travel with it; dequantize it first")
    if (by_rows or ragged) and not all(shapes):
        raise ValueError(f"{kind} works along dimension 0, which a scalar lacks: pass tensor.reshape(1)")
    sizes = [["*", *shape[1:]] if ragged else shape for shape in shapes]
    return {
        "kind": kind,
        "dtype": abridge(" ".join(map(name_dtype, dtypes if len(set(dtypes)) > 1 else dtypes[:1]))),
        "shape": abridge(" ".join(f"[{', '.join(map(str, each))}]" for each in sizes)),
        "device": "cuda" if on_cuda[0] else "cpu",
    }


@functools.cache
def name_dtype(dtype: torch.dtype | None) -> str:
    return str(dtype).removeprefix("torch.")


def abridge(description: object) -> str:
    """Short enough to announce, and still different whenever the description is."""
    text = str(description)
    return text if len(text) <= 200 else f"{text[:150]}... (digest {hashlib.sha256(text.encode()).hexdigest()[:12]})"


_QUANTIZED = {torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4}
