"""Finds a checkpoint folder that will not work before training starts, and not at the first save."""

import os
import secrets
from pathlib import Path

from roundel.agent.protocol import CHECKPOINT_UNUSABLE, Config, Failure


def check(config: Config) -> Failure | None:
    if config.checkpoint_dir is None:
        return None
    folder = Path(config.checkpoint_dir)
    try:
        if config.writes_checkpoints:
            probe = folder / f".roundel-probe-{secrets.token_hex(8)}"
            try:
                probe.write_bytes(b"probe")
            finally:
                probe.unlink(missing_ok=True)
        else:
            os.scandir(folder).close()
    except OSError as error:
        message = (
            f"user {os.geteuid()} cannot {'write' if config.writes_checkpoints else 'read'} {folder}: {error.strerror}."
        )
        if isinstance(error, PermissionError):
            message += " Set securityContext.runAsUser to its owner, or fsGroup, or change its mode."
        return Failure(CHECKPOINT_UNUSABLE, message, config.worker)
    return None
