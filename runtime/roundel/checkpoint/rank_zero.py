"""What reading and writing share: rank 0 acts for all, on chunks of bounded size."""

from collections.abc import Callable
from typing import Any

import torch

from roundel.checkpoint.manifest import (
    CheckpointError,
    DamagedError,
)
from roundel.comm import engine
from roundel.comm.group import Group
from roundel.comm.ops import moves
from roundel.comm.ops.notes import share

CHUNK_BYTES = 32 << 20


def on_rank_zero[T](action: Callable[[], T], *, kind: str, group: Group | None = None, **terms: Any) -> T:
    """Collective. Rank 0 acts, and every rank gets the result, which must suit JSON, or raises its failure."""
    outcome: dict[str, Any] | None = None
    cause = None
    if (group or engine.world()).index == 0:
        try:
            outcome = {"result": action()}
        except Exception as error:
            outcome, cause = {"error": str(error), "damaged": isinstance(error, DamagedError)}, error
    shared = share(outcome, kind=kind, group=group, **terms)[0]
    if "error" in shared:
        raise (DamagedError if shared["damaged"] else CheckpointError)(shared["error"]) from cause
    result: T = shared["result"]
    return result


def gather_bytes(group: Group, data: bytes) -> tuple[torch.Tensor, list[int]]:
    """Collective. Gives rank 0 every rank's, end to end, and their sizes."""
    sent = torch.frombuffer(bytearray(data), dtype=torch.uint8)
    return moves.alltoall(group, sent, [len(sent)] + [0] * (group.size - 1), name="bytes for rank 0").run()


def flat(tensor: torch.Tensor) -> torch.Tensor:
    return (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).reshape(-1)
