"""kopf's part: watching. Its handlers only name the job that needs a pass.

Event handlers are the one kind that puts neither a finalizer nor an annotation on the user's object.
"""

import asyncio
import logging
from collections.abc import Callable
from typing import Any

import aiohttp
import kopf

from roundel.job.model import API_VERSION, GROUP, KIND, PLURAL, VERSION
from roundel_operator.api import Api, ApiError
from roundel_operator.children import identity
from roundel_operator.sightings import Sightings, key_of
from roundel_operator.work_queue import Key

_log = logging.getLogger(__name__)
_RESYNC_SECONDS = 60


class _NoHistory(kopf.DiffBaseStorage):
    """kopf copies each object twice over to find what has changed in it, which no handler here asks."""

    def build(self, **_: Any) -> Any:
        return None

    def fetch(self, **_: Any) -> None:
        return None

    def store(self, **_: Any) -> None:
        return None


async def watch(api: Api, enqueue: Callable[[Key], None], sightings: Sightings, *, namespace: str) -> None:
    """Runs until it is cancelled, and raises when a watch dies. An empty namespace means all."""
    # kopf looks for the CRD only once, and a chart may have applied it just now.
    while not await _resync(api, enqueue, sightings, namespace):
        await asyncio.sleep(1)
    watching = asyncio.create_task(_run_kopf(enqueue, sightings, namespace))
    try:
        while not (await asyncio.wait([watching], timeout=_RESYNC_SECONDS))[0]:
            await _resync(api, enqueue, sightings, namespace)
    finally:
        watching.cancel()
    await watching
    raise asyncio.CancelledError  # kopf has taken the signal to stop.


async def _resync(api: Api, enqueue: Callable[[Key], None], sightings: Sightings, namespace: str) -> bool:
    """Finds what the watch has missed."""
    gone = sightings.keys()
    try:
        async for job in api.select(API_VERSION, KIND, namespace, metadata_only=True):
            gone.discard(key_of(job))
            if sightings.is_news(job):
                enqueue(key_of(job))
    except (ApiError, aiohttp.ClientError, TimeoutError) as error:
        _log.warning("cannot list the jobs: %s", error)
        return False
    for key in gone:
        enqueue(key)
    return True


async def _run_kopf(enqueue: Callable[[Key], None], sightings: Sightings, namespace: str) -> None:
    registry = kopf.OperatorRegistry()

    @kopf.on.login(registry=registry)
    def login(**context: Any) -> kopf.ConnectionInfo | None:
        return kopf.login_via_client(**context)

    @kopf.on.event(GROUP, VERSION, PLURAL, registry=registry)
    async def on_job(event: kopf.RawEvent, **_: Any) -> None:
        job: Any = event["object"]
        sightings.jobs.hear()
        if event["type"] == "DELETED" or sightings.is_news(job):
            enqueue(key_of(job))

    @kopf.on.event("", "v1", "pods", registry=registry)
    async def on_pod(meta: kopf.Meta, **_: Any) -> None:
        sightings.pods.hear()
        enqueue((meta["namespace"], meta["labels"][identity.JOB_LABEL]))

    settings = kopf.OperatorSettings()
    settings.persistence.diffbase_storage = _NoHistory()
    settings.posting.enabled = False
    settings.scanning.disabled = True
    settings.networking.connect_timeout, settings.networking.request_timeout = 10, 30
    settings.watching.server_timeout, settings.watching.client_timeout = 300, 330
    settings.watching.chunk_size = 200
    settings.queueing.idle_timeout = 0.2  # Until then, each object's worker holds on to its last event.
    # A handler's `labels` would filter in the client, after every pod in the cluster has been fetched.
    settings.watching.label_selectors["", "v1", "pods"] = identity.JOB_LABEL
    await kopf.operator(
        registry=registry,
        settings=settings,
        standalone=True,
        clusterwide=not namespace,
        namespaces=[namespace] if namespace else (),
    )
