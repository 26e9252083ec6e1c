"""Keeps Python's cycle collector out of work on a whole state dict."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def uncollected() -> Iterator[None]:
    """Thousands of short-lived containers would set off full collections, of 0.1 s each with torch loaded."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
