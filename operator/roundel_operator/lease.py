"""Lets one replica act at a time. The client library's own election survives a lost connection by carrying on."""

import asyncio
import contextlib
import logging
import time
from datetime import UTC, datetime

import aiohttp

from roundel.job.spec import Object
from roundel_operator.api import Api, ApiError

_log = logging.getLogger(__name__)
_VERSION = "coordination.k8s.io/v1"
_DURATION_SECONDS, _GIVE_UP_SECONDS, _RETRY_SECONDS = 15, 10, 2


class LeaseLostError(Exception):
    pass


class Lease:
    def __init__(self, api: Api, *, namespace: str, name: str, holder: str) -> None:
        self._api, self._namespace, self._name, self._holder = api, namespace, name, holder
        self._seen: Object | None = None
        self._seen_at = 0.0  # By this process's clock, since the holder's need not agree.
        self.held = False

    async def acquire(self) -> None:
        while not await self._try():
            await asyncio.sleep(_RETRY_SECONDS / 2)
        self.held = True
        _log.info("%s leads", self._holder)

    async def keep(self) -> None:
        """Raises well before another replica could take over."""
        renewed_at = time.monotonic()
        while (started_at := time.monotonic()) - renewed_at < _GIVE_UP_SECONDS:
            if await self._try():
                renewed_at = started_at
            await asyncio.sleep(_RETRY_SECONDS)
        self.held = False
        raise LeaseLostError(f"{self._holder} could not renew the lease")

    async def release(self) -> None:
        """The standby then takes over at once."""
        if self.held:
            self.held = False
            await self._try(holder="")

    async def _try(self, holder: str | None = None) -> bool:
        with contextlib.suppress(ApiError, aiohttp.ClientError, TimeoutError):
            async with asyncio.timeout(3):
                return await self._write(self._holder if holder is None else holder)
        return False

    async def _write(self, holder: str) -> bool:
        renewed = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        spec = {"holderIdentity": holder, "leaseDurationSeconds": _DURATION_SECONDS, "renewTime": renewed}
        lease = await self._api.get(_VERSION, "Lease", self._namespace, self._name)
        if lease is None:
            metadata = {"name": self._name, "namespace": self._namespace}
            body = {"apiVersion": _VERSION, "kind": "Lease", "metadata": metadata, "spec": spec}
            return await self._api.create(body)
        if lease["spec"] != self._seen:
            self._seen, self._seen_at = lease["spec"], time.monotonic()
        is_taken = lease["spec"].get("holderIdentity", "") not in ("", self._holder)
        if is_taken and time.monotonic() - self._seen_at < _DURATION_SECONDS:
            return False
        await self._api.replace(lease | {"spec": spec})
        return True
