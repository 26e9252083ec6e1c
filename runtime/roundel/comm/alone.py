"""The channel and the transport of a job with one rank."""

from collections.abc import Callable, Sequence

import torch

from roundel._native import Combine


class Alone:
    def exchange(self, message: bytes, waiting: Callable[[], None]) -> list[bytes]:
        return []

    def abandon(self, reason: str) -> None:
        """Nobody else is waiting."""

    def hang_up(self) -> None:
        """Nothing is open."""

    def allreduce(self, tensors: Sequence[torch.Tensor], combine: Combine, scale: float) -> None:
        """The sum of one tensor, and its mean, is that tensor."""

    def broadcast(self, tensors: Sequence[torch.Tensor], root: int) -> None:
        """This rank is the root."""

    def alltoall(
        self, sent: torch.Tensor, sent_rows: list[int], received: torch.Tensor, received_rows: list[int]
    ) -> None:
        received.copy_(sent)
