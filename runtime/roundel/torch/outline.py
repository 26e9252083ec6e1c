"""An object's pickle without its dense tensors' values, which travel faster on their own."""

import hashlib
import io
import pickle
from typing import Any, NamedTuple

import torch

_Layout = tuple[torch.Size, tuple[int, ...], torch.dtype, bool]  # With the strides, and whether it is on a GPU.


class Outline(NamedTuple):
    pickled: bytes
    layouts: list[_Layout]  # The pickle has a position in this list for each tensor.

    @classmethod
    def of(cls, value: Any) -> tuple["Outline", list[torch.Tensor]]:
        """Also gives the tensors that were left out."""
        import cloudpickle  # Few scripts need it.

        tensors: list[torch.Tensor] = []
        layouts: dict[_Layout, int] = {}

        def take_out(each: Any) -> int | None:
            if not issubclass(type(each), torch.Tensor) or each.layout is not torch.strided:
                return None
            tensors.append(each)
            strides = (each if each.is_contiguous() else torch.empty_like(each, device="meta")).stride()
            return layouts.setdefault((each.shape, strides, each.dtype, each.is_cuda), len(layouts))

        writer = cloudpickle.Pickler(file := io.BytesIO())
        writer.persistent_id = take_out
        writer.dump(value)
        return cls(file.getvalue(), list(layouts)), tensors

    def digest(self) -> str:
        return hashlib.sha256(self.pickled + repr(self.layouts).encode()).hexdigest()

    def blank(self, gpu: torch.device | str) -> tuple[Any, list[torch.Tensor]]:
        """Gives the object, and the unfilled tensors within it."""
        reader = _Reader(self, gpu)
        return reader.load(), reader.tensors


class _Reader(pickle.Unpickler):
    def __init__(self, outline: Outline, gpu: torch.device | str) -> None:
        super().__init__(io.BytesIO(outline.pickled))
        self._layouts, self._gpu = outline.layouts, gpu
        self.tensors: list[torch.Tensor] = []

    def persistent_load(self, position: int) -> torch.Tensor:
        """Fused optimizers assume that state is laid out as its parameter is."""
        shape, strides, dtype, on_cuda = self._layouts[position]
        self.tensors.append(torch.empty_strided(shape, strides, dtype=dtype, device=self._gpu if on_cuda else "cpu"))
        return self.tensors[-1]
