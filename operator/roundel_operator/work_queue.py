"""Runs one pass at a time for each job, however many events arrive, and never gives up on one."""

import asyncio
import logging
import random
import time
from collections.abc import Awaitable, Callable

Key = tuple[str, str]  # Namespace and name.

_log = logging.getLogger(__name__)
_FIRST_BACKOFF, _LONGEST_BACKOFF = 0.1, 30.0


class WorkQueue:
    def __init__(self, reconcile: Callable[[Key], Awaitable[float | None]]) -> None:
        """`reconcile` gives the seconds after which it wants another pass, if it does."""
        self._reconcile = reconcile
        self._ready: asyncio.Queue[Key] = asyncio.Queue()
        self._wanted: set[Key] = set()
        self._busy: set[Key] = set()
        self._timers: dict[Key, asyncio.TimerHandle] = {}
        self._backoff: dict[Key, float] = {}

    def add(self, key: Key) -> None:
        if key not in self._wanted:
            self._wanted.add(key)
            if key not in self._busy:
                self._ready.put_nowait(key)

    @property
    def depth(self) -> int:
        return len(self._wanted)

    async def serve(self, *, concurrency: int) -> None:
        await asyncio.gather(*(self._work() for _ in range(concurrency)))

    async def _work(self) -> None:
        while True:
            key = await self._ready.get()
            self._wanted.remove(key)
            self._busy.add(key)
            if timer := self._timers.pop(key, None):
                timer.cancel()
            started_at = time.monotonic()
            delay = await self._pass(key)
            if key in self._wanted and self._ready.empty():  # A large job's events come in floods. Let them gather.
                await asyncio.sleep(min(1.0, time.monotonic() - started_at))
            self._busy.remove(key)
            if key in self._wanted:
                self._ready.put_nowait(key)
            elif delay is not None:
                self._timers[key] = asyncio.get_running_loop().call_later(delay, self.add, key)

    async def _pass(self, key: Key) -> float | None:
        backoff = self._backoff.pop(key, _FIRST_BACKOFF)
        try:
            return await self._reconcile(key)
        except Exception:
            _log.exception("%s/%s: the pass failed, and will be tried again", *key)
            self._backoff[key] = min(2 * backoff, _LONGEST_BACKOFF)
            return backoff * random.uniform(1, 1.5)
