"""kopf's part: watching. Its handlers only name the job that needs a pass.

Event handlers are the one kind that puts neither a finalizer nor an annotation on the user's object.
"""

from collections.abc import Callable
from typing import Any

import kopf

from roundel.agent import protocol
from roundel.job.model import GROUP, PLURAL, VERSION
from roundel_operator.children import identity
from roundel_operator.work_queue import Key

HEALTH_PORT = 8080


async def watch(enqueue: Callable[[Key], None], *, address: str) -> None:
    """Returns when the process is told to stop, and raises when a watch dies. `address` is this pod's."""
    registry = kopf.OperatorRegistry()

    @kopf.on.login(registry=registry)
    def login(**context: Any) -> kopf.ConnectionInfo | None:
        return kopf.login_via_client(**context)

    @kopf.on.event(GROUP, VERSION, PLURAL, registry=registry)
    async def on_job(event: kopf.RawEvent, **_: Any) -> None:
        job: Any = event["object"]
        seen = job.get("status", {}).get("observedGeneration") == job["metadata"]["generation"]
        if not (seen and event["type"] == "MODIFIED"):  # Or each status write would cause the next.
            enqueue((job["metadata"]["namespace"], job["metadata"]["name"]))

    @kopf.on.event("", "v1", "pods", labels={identity.JOB_LABEL: kopf.PRESENT}, registry=registry)
    async def on_pod(meta: kopf.Meta, **_: Any) -> None:
        enqueue((meta["namespace"], meta["labels"][identity.JOB_LABEL]))

    settings = kopf.OperatorSettings()
    settings.posting.enabled = False
    settings.scanning.disabled = True
    settings.networking.connect_timeout, settings.networking.request_timeout = 10, 30
    settings.watching.server_timeout, settings.watching.client_timeout = 300, 330
    settings.watching.chunk_size = 500
    # The decorator's `labels` filters in the client, after every pod in the cluster has been fetched.
    settings.watching.label_selectors["", "v1", "pods"] = identity.JOB_LABEL
    await kopf.operator(
        registry=registry,
        settings=settings,
        standalone=True,
        clusterwide=True,
        liveness_endpoint=f"http://{protocol.endpoint(address, HEALTH_PORT)}/healthz",
    )
