"""Reads what `plan` needs. It asks afresh each time: a cache fed by kopf's events could keep ghosts for ever."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta

import aiohttp

from roundel.agent import protocol
from roundel.agent.protocol import Record, Standing
from roundel.job.model import DistributedJob
from roundel.job.status import Memory
from roundel_operator.api import PAGE, Api
from roundel_operator.children import identity, network
from roundel_operator.plan import members, pods
from roundel_operator.plan.observed import Observed
from roundel_operator.plan.pods import Cause, Pod

_log = logging.getLogger(__name__)
_TIMEOUT = aiohttp.ClientTimeout(total=3, connect=1)
_LARGEST_ANSWER = 1 << 16  # The answer comes from a user's pod.
_USUAL_START = timedelta(seconds=3)


@dataclass(frozen=True)
class Observer:
    api: Api
    session: aiohttp.ClientSession
    key: bytes

    async def pods(self, namespace: str, name: str, memory: Memory | None) -> list[Pod]:
        """Those of the job, and any that an earlier job of that name has left.

        To select by label from etcd, the API server reads every pod in the namespace. Its cache is far cheaper, and
        lagging harms no plan but one: that a pod is lost. But the cache answers in one piece, however long.
        """
        known = memory.members if memory else []
        if len(known) <= PAGE:
            cached = await self._list(namespace, name, resourceVersion="0")
            uids = {pod.uid for pod in cached}
            if memory is None or uids.issuperset(members.seen_uids(memory)):
                return cached
        return await self._list(namespace, name)

    async def _list(self, namespace: str, name: str, **options: str) -> list[Pod]:
        selector = f"{identity.JOB_LABEL}={name}"
        listed = self.api.select("v1", "Pod", namespace, metadata_only=False, labelSelector=selector, **options)
        return [pod async for each in listed if (pod := pods.read(each))]

    async def job(self, job: DistributedJob, own: Sequence[Pod], now: datetime) -> Observed:
        memory = job.status.memory
        if memory is None or job.status.finished:
            return Observed(job, own, now)
        current = members.current(memory, own)
        standing = warning = None
        if (
            (leader := current.get(0))
            and leader.address
            and leader.started
            and not (leader.outcome or leader.node_lost)
        ):
            standing = await self._exchange(job, leader.address, members.record(memory))
        waiting = [pod for pod in current.values() if not (pod.started or pod.outcome)]
        stuck = (pod for pod in waiting if pod.placed_at and not pod.obstacle and now - pod.placed_at > _USUAL_START)
        if pod := next(stuck, None):
            warning = await self._last_warning(job, pod)
        is_spread = waiting and any(pod.node for pod in current.values()) and len(current) > 1
        return Observed(job, own, now, standing, warning, await self._claim_modes(job) if is_spread else ())

    async def _exchange(self, job: DistributedJob, address: str, record: Record) -> Standing | None:
        """Gives worker 0 the record, and gets its standing. Repeating it does no harm, and training never waits."""
        url = f"http://{protocol.endpoint(address, protocol.CONTROL_PORT)}{protocol.RECORD_PATH}"
        headers = {"Authorization": f"Bearer {network.token(job, self.key)}"}
        try:
            async with self.session.post(
                url, data=protocol.encode(record), headers=headers, timeout=_TIMEOUT, allow_redirects=False
            ) as response:
                response.raise_for_status()
                length = min(response.content_length or 0, _LARGEST_ANSWER)
                return protocol.decode(Standing, await response.content.readexactly(length))
        except (aiohttp.ClientError, TimeoutError, EOFError, ValueError) as error:
            _log.debug("no answer from %s: %r", address, error)
            return None

    async def _last_warning(self, job: DistributedJob, pod: Pod) -> Cause | None:
        """A volume that will not mount shows nowhere in the pod itself."""
        selector = f"involvedObject.uid={pod.uid},type=Warning,reason!=FailedScheduling"
        events = [each async for each in self.api.select("v1", "Event", job.metadata.namespace, fieldSelector=selector)]
        last = max(events, key=lambda event: event.get("lastTimestamp") or "", default=None)
        return Cause(last.get("reason", "Warning"), f"pod {pod.name}: {last.get('message', '')}") if last else None

    async def _claim_modes(self, job: DistributedJob) -> Sequence[str]:
        checkpoint = job.spec.checkpoint
        if checkpoint is None or checkpoint.access == "RankZeroOnly":
            return ()
        claim = await self.api.get("v1", "PersistentVolumeClaim", job.metadata.namespace, checkpoint.claim_name)
        return list(claim["spec"].get("accessModes", ())) if claim else ()
