"""Starts the operator in its pod. The chart sets the variables."""

import asyncio
import logging
import os

import aiohttp
from kubernetes.aio import client, config

from roundel_operator import watches
from roundel_operator.api import Api
from roundel_operator.reconcile import Reconciler
from roundel_operator.work_queue import WorkQueue

_PASSES_AT_ONCE = 16


async def main() -> None:
    config.load_incluster_config()
    async with client.ApiClient() as connection, aiohttp.ClientSession() as session, asyncio.TaskGroup() as tasks:
        key, agent_image = os.environ["ROUNDEL_OPERATOR_KEY"].encode(), os.environ["ROUNDEL_AGENT_IMAGE"]
        queue = WorkQueue(Reconciler(Api(connection), session, key, agent_image))
        serving = tasks.create_task(queue.serve(concurrency=_PASSES_AT_ONCE))
        await watches.watch(queue.add, address=os.environ["POD_IP"])
        serving.cancel()


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    for chatty in ("kopf.objects", "aiohttp.access"):  # A line for every event, and for every probe.
        logging.getLogger(chatty).setLevel(logging.WARNING)
    asyncio.run(main())
