"""Threads that go on working while the interpreter exits, which those of concurrent.futures refuse to."""

import functools
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

FILE_THREADS = 3


class Threads:
    def __init__(self, name: str, count: int) -> None:
        self._jobs: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = queue.SimpleQueue()
        for _ in range(count):
            threading.Thread(target=self._serve, name=f"roundel-{name}", daemon=True).start()

    def submit[T](self, job: Callable[[], T]) -> "Future[T]":
        future: Future[T] = Future()
        self._jobs.put((job, future))
        return future

    def _serve(self) -> None:
        while True:
            job, future = self._jobs.get()
            try:
                finish = functools.partial(future.set_result, job())
            except BaseException as error:
                finish = functools.partial(future.set_exception, error)
            del job, future  # First, since torch aborts if a daemon thread frees a tensor as the interpreter exits.
            finish()
            del finish


@functools.cache
def for_saves() -> Threads:
    """One, so that every rank writes them in the same order."""
    return Threads("checkpoints", 1)


@functools.cache
def for_files() -> Threads:
    return Threads("files", FILE_THREADS)
