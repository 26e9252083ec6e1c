"""Carries out a plan. Every request here can be repeated without harm."""

import asyncio
import functools
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from roundel.job.model import API_VERSION, KIND, DistributedJob
from roundel.job.spec import Object
from roundel_operator.api import Api, ApiError
from roundel_operator.children import gang, identity, network, pod
from roundel_operator.plan.observed import Observed, Plan
from roundel_operator.settings import Site

_REQUESTS_AT_ONCE = 32


class RefusedError(Exception):
    def __init__(self, cause: ApiError, *, some_created: bool) -> None:
        super().__init__(str(cause))
        self.invalid = cause.code in (400, 422)
        self.lasting = cause.code in (400, 403, 404, 422)
        self.some_created = some_created


@dataclass(frozen=True)
class Actor:
    api: Api
    site: Site
    key: bytes
    own_namespace: str

    async def carry_out(self, seen: Observed, plan: Plan) -> None:
        job = seen.job.model_copy(update={"status": plan.status})
        namespace, shared = job.metadata.namespace, identity.shared_name(job)
        await self.drop_workloads(namespace, plan.drop_workloads)
        await _for_each(plan.delete, lambda each: self.api.delete("v1", "Pod", namespace, each.name, uid=each.uid))
        # A deadline that has passed makes the kubelet stop a pod, and leaves its logs readable.
        deadline = {"spec": {"activeDeadlineSeconds": 1}}
        await _for_each(plan.stop, lambda each: self.api.patch("v1", "Pod", namespace, each.name, deadline))
        if plan.status.finished:  # Kueue then frees the quota once the pods have ended, and deletes none of them.
            unmarked = [each for each in seen.pods if each.kueue_group and not (each.last_try or each.gone_by)]
            last_try = {"metadata": {"annotations": gang.KUEUE_LAST_TRY}}
            await _for_each(unmarked, lambda each: self.api.patch("v1", "Pod", namespace, each.name, last_try))
        if plan.drop_service:
            await self.api.delete("v1", "Service", namespace, shared)
        idle = plan.status.finished or not plan.status.workers
        if idle and (version := gang.pod_group_version(job, self.site)):
            await self.api.delete(version, "PodGroup", namespace, shared)  # It would go on reserving resources.
        if plan.expired:
            await self.api.delete(API_VERSION, KIND, namespace, job.metadata.name, uid=job.metadata.uid)
        if plan.create or (plan.delete and not idle):
            await self._create(job, plan.create)

    async def drop_workloads(self, namespace: str, names: Iterable[str]) -> None:
        for name in names:
            for version in gang.KUEUE_VERSIONS:
                if await self.api.delete(version, "Workload", namespace, name):
                    break

    async def _create(self, job: DistributedJob, workers: Sequence[int]) -> None:
        created = False
        try:
            service, *_ = await _for_each(await self._shared_children(job), functools.partial(self._ensure, job))
            address = service["spec"]["clusterIP"]

            async def create(worker: int) -> None:
                nonlocal created
                await self.api.create(pod.build(job, self.site, worker, coordinator=address), strict=not created)
                created = True

            # What is wrong with the first pod would be wrong with thousands, so only it is checked for stray fields.
            for batch in (workers[:1], workers[1:]):
                await _for_each(batch, create)
        except ApiError as error:
            raise RefusedError(error, some_created=created) from error
        except (AttributeError, KeyError, TypeError, ValueError) as error:  # The CRD checks only a template's outline.
            raise RefusedError(ApiError(422, f"the template is malformed: {error!r}"), some_created=created) from error

    async def _ensure(self, job: DistributedJob, child: Object) -> Object:
        if child["kind"] != "Secret":
            return await self.api.apply(child)
        try:  # Secrets are only ever created: the right to patch one is the right to read it.
            await self.api.create(child)
        except ApiError as error:  # A full quota is noticed before the fact that the Secret exists.
            if error.code != 403 or job.status.phase == "Pending":
                raise
        return child

    async def _shared_children(self, job: DistributedJob) -> list[Object]:
        children = [network.service(job), network.secret(job, self.key), network.network_policy(job, self.site.egress)]
        if gang.pod_group_version(job, self.site):
            children.append(gang.pod_group(job, self.site, pod.build(job, self.site, 0, coordinator="")))
        for index, reference in enumerate(self.site.image_pull_secrets if self.site.copy_image_pull_secrets else ()):
            if source := await self.api.get("v1", "Secret", self.own_namespace, reference["name"]):
                metadata = identity.metadata(job, identity.pull_secret_name(job, index))
                children.append(
                    {key: source[key] for key in ("apiVersion", "kind", "type", "data")} | {"metadata": metadata}
                )
        return children


async def _for_each[T](items: Sequence[T], request: Callable[[T], Awaitable[Any]]) -> list[Any]:
    """Stops at the first failure, and raises it once no request is in flight that the next pass could miss."""
    results: list[Any] = [None] * len(items)
    pending = enumerate(items)
    failures: list[Exception] = []

    async def work() -> None:
        for index, item in pending:
            if failures:
                return
            try:
                results[index] = await request(item)
            except Exception as error:
                failures.append(error)

    await asyncio.gather(*(work() for _ in range(min(len(items), _REQUESTS_AT_ONCE))))
    if failures:
        raise failures[0]
    return results
