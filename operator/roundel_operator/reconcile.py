"""One pass over one job: observe, plan, record the plan in status, act."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from http import HTTPStatus
from typing import TypeVar

import aiohttp
import pydantic

from roundel.agent.protocol import Progress
from roundel.job import manifest
from roundel.job.model import KIND, DistributedJob
from roundel.job.spec import Object
from roundel.job.status import JobStatus
from roundel_operator import agents
from roundel_operator.api import Api, ApiError
from roundel_operator.children import identity, network, pod
from roundel_operator.plan import pods
from roundel_operator.plan.job import Observed, plan, refused
from roundel_operator.work_queue import Key

T = TypeVar("T")

_log = logging.getLogger(__name__)
_REQUESTS_AT_ONCE = 32
_INVALID = (HTTPStatus.BAD_REQUEST, HTTPStatus.UNPROCESSABLE_ENTITY)
_ROUTINE_REASONS = ("Starting", "Started", "Completed", "Resized")


@dataclass(frozen=True)
class Reconciler:
    api: Api
    session: aiohttp.ClientSession
    key: bytes
    agent_image: str

    async def __call__(self, key: Key) -> float | None:
        """Reads the job and its pods afresh each time. A cache could show ghosts, or miss the last pass's writes."""
        try:
            stored = await self.api.get(KIND, *key)
            if stored is None or "deletionTimestamp" in stored["metadata"]:
                return None
            return await self._pass(stored, datetime.now(UTC).replace(microsecond=0))
        except ApiError as error:
            if error.code in (HTTPStatus.CONFLICT, HTTPStatus.NOT_FOUND):  # The job changed under this pass.
                return 0.05
            raise

    async def _pass(self, stored: Object, now: datetime) -> float | None:
        try:
            job = DistributedJob.model_validate(stored, by_name=False)
        except pydantic.ValidationError as error:  # The CRD is of another release than this operator.
            status = JobStatus.model_validate(stored.get("status", {}))
            if not status.finished:
                await self._record(stored, refused(status, manifest.explain(error), now, for_good=False))
            return None
        namespace = job.metadata.namespace
        decided = plan(await self._observe(job, now), agent_image=self.agent_image)
        stored = await self._record(stored, decided.status)
        await _for_each(decided.delete, lambda each: self.api.delete("Pod", namespace, each.name, uid=each.uid))
        # A deadline that has passed makes the kubelet stop a pod, and leaves its logs readable.
        deadline = {"spec": {"activeDeadlineSeconds": 1}}
        await _for_each(decided.stop, lambda each: self.api.patch("Pod", namespace, each.name, deadline))
        if decided.status.finished and not job.status.finished:  # It holds an address, and shows in every new pod.
            await self.api.delete("Service", namespace, identity.shared_name(job))
        if decided.create:
            try:
                await self._create(job.model_copy(update={"status": decided.status}), decided.create)
            except ApiError as error:
                status = refused(decided.status, str(error), now, for_good=error.code in _INVALID)
                await self._record(stored, status)
                return 0 if status.finished else decided.wake_after
        return decided.wake_after

    async def _observe(self, job: DistributedJob, now: datetime) -> Observed:
        listed = await self.api.select("Pod", job.metadata.namespace, identity.selector(job))
        owned = [
            pods.read(each, trainer=job.spec.template.spec.trainer.name)
            for each in listed  # `kubectl debug --copy-to` may copy a pod's labels, but not its owner.
            if any(owner["uid"] == job.metadata.uid for owner in each["metadata"].get("ownerReferences", ()))
        ]
        leader = next((each for each in owned if (each.gang, each.worker) == (job.status.gang, 0)), None)
        progress = Progress()
        if job.status.phase == "Running" and leader and leader.address and not leader.outcome:
            progress = await agents.ask_progress(self.session, leader.address, network.token(job, self.key))
        return Observed(job, owned, now, progress)

    async def _create(self, job: DistributedJob, workers: Sequence[int]) -> None:
        await _for_each([network.secret(job, self.key), network.network_policy(job)], self.api.create)
        service = await self.api.create(network.service(job))
        service = service or await self.api.get("Service", job.metadata.namespace, identity.shared_name(job))
        if service is None:
            raise ApiError(HTTPStatus.NOT_FOUND, "the job's Service was deleted")
        address = service["spec"]["clusterIP"]
        for batch in (workers[:1], workers[1:]):  # If the first pod is refused, so would thousands be.
            await _for_each(batch, lambda worker: self.api.create(pod.build(job, worker=worker, coordinator=address)))

    async def _record(self, stored: Object, status: JobStatus) -> Object:
        """Writes a status that has changed, and posts an event if it is a transition."""
        before = JobStatus.model_validate(stored.get("status", {}))
        if status.dump() == before.dump():
            return stored
        stored = await self.api.replace_status(stored | {"status": status.dump()})
        old, new = before.condition("Running"), status.condition("Running")
        if new and (old is None or (old.reason, before.gang) != (new.reason, status.gang)):
            await self._post_event(stored, new.reason, f"{status.phase}: {new.message}")
        return stored

    async def _post_event(self, stored: Object, reason: str, message: str) -> None:
        metadata, now = stored["metadata"], datetime.now(UTC).isoformat()
        involved = {key: metadata[key] for key in ("name", "namespace", "uid")}
        _log.info("%s/%s: %s: %r", metadata["namespace"], metadata["name"], reason, message)
        event = {
            "apiVersion": "v1",
            "kind": "Event",
            "metadata": {"generateName": f"{metadata['name']}-", "namespace": metadata["namespace"]},
            "involvedObject": {"apiVersion": stored["apiVersion"], "kind": KIND, **involved},
            "type": "Normal" if reason in _ROUTINE_REASONS else "Warning",
            "reason": reason,
            "message": message[:1024],
            "source": {"component": "roundel-operator"},
            "firstTimestamp": now,
            "lastTimestamp": now,
            "count": 1,
        }
        try:
            await self.api.create(event)
        except ApiError as error:  # Status says the same, and the job must not wait on an event.
            _log.warning("cannot post an event: %s", error)


async def _for_each(items: Sequence[T], request: Callable[[T], Awaitable[object]]) -> None:
    """Raises the first failure, once no request is in flight that the next pass could miss."""
    for start in range(0, len(items), _REQUESTS_AT_ONCE):
        results = await asyncio.gather(*map(request, items[start : start + _REQUESTS_AT_ONCE]), return_exceptions=True)
        for result in results:
            if isinstance(result, BaseException):
                raise result
