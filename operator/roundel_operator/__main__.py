"""Starts the operator in its pod. The chart sets the variables."""

import asyncio
import base64
import contextlib
import gc
import logging
import os
import secrets
import signal

import aiohttp
from kubernetes.aio import client, config

from roundel_operator import monitoring, watches
from roundel_operator.act import Actor
from roundel_operator.api import Api
from roundel_operator.lease import Lease
from roundel_operator.observe import Observer
from roundel_operator.reconcile import Reconciler
from roundel_operator.settings import Site
from roundel_operator.sightings import Sightings
from roundel_operator.work_queue import WorkQueue

_PASSES_AT_ONCE = 16


async def _own_key(api: Api, namespace: str, name: str) -> bytes:
    """The first replica makes it. A chart could not: rendered without a cluster, it would give a new one each time."""
    metadata = {"name": name, "namespace": namespace}
    while (secret := await api.get("v1", "Secret", namespace, name)) is None:
        data = {"key": secrets.token_hex(32)}
        await api.create({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": data})
    return base64.b64decode(secret["data"]["key"])


async def _operate(api: Api, session: aiohttp.ClientSession) -> None:
    site, namespace = Site.model_validate_json(os.environ["ROUNDEL_SITE"]), os.environ["POD_NAMESPACE"]
    key, sightings = await _own_key(api, namespace, f"{site.name}-key"), Sightings()
    reconciler = Reconciler(api, Observer(api, session, key), Actor(api, site, key, namespace), sightings)
    queue = WorkQueue(monitoring.measured(reconciler))
    lease = Lease(api, namespace=namespace, name=site.name, holder=os.environ["POD_ID"])
    async with monitoring.serving(queue, lease, sightings):
        await lease.acquire()
        try:
            async with asyncio.TaskGroup() as tasks:  # If one of these fails, the process ends.
                tasks.create_task(lease.keep())
                tasks.create_task(queue.serve(concurrency=_PASSES_AT_ONCE))
                await watches.watch(api, queue.add, sightings, namespace=site.watch_namespace)
        finally:
            await lease.release()


async def main() -> None:
    # With the default, aiohttp looks for proxies and a .netrc, on another thread, before every request.
    configuration = client.Configuration()
    configuration.client_session_kwargs = {"trust_env": False}
    config.load_incluster_config(configuration)
    async with client.ApiClient(configuration) as connection, aiohttp.ClientSession() as session:
        operating = asyncio.create_task(_operate(Api(connection), session))
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, operating.cancel)
        with contextlib.suppress(asyncio.CancelledError):
            await operating


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    logging.getLogger("kopf.objects").setLevel(logging.WARNING)  # It would write a line for every event.
    gc.freeze()  # Parsing a page of pods sets off collections, which need not walk the imported modules each time.
    gc.set_threshold(20_000)
    asyncio.run(main())
