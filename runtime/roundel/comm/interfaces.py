"""The two things that a way of connecting ranks can offer."""

from collections.abc import Callable, Sequence
from typing import Protocol

import torch

from roundel._native import Combine


class Channel(Protocol):
    """Carries the sequencer's short messages."""

    def exchange(self, message: bytes, waiting: Callable[[], None]) -> list[bytes]:
        """Gives every rank's message, or nothing if all equal this one. Calls `waiting` while ranks are away."""

    def abandon(self, reason: str) -> None:
        """Makes the other ranks fail with `reason`."""

    def hang_up(self) -> None:
        """Drops this process's connections without a word, as a forked child must."""


class Transport(Protocol):
    """Moves contiguous tensors, in place. The sequencer has made sure that every rank makes the same call."""

    def allreduce(self, tensors: Sequence[torch.Tensor], combine: Combine, scale: float) -> None:
        """The tensors have one dtype. `scale` multiplies a sum of floats."""

    def broadcast(self, tensors: Sequence[torch.Tensor], root: int) -> None: ...

    def alltoall(
        self, sent: torch.Tensor, sent_rows: list[int], received: torch.Tensor, received_rows: list[int]
    ) -> None:
        """Rank r gets the r-th run of rows of `sent`, and fills the r-th run of `received`."""
