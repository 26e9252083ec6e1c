"""What must be done to the pods so that they match a status, and when to look again."""

from datetime import datetime, timedelta

from roundel.job.status import JobStatus, Memory
from roundel_operator.plan import members, waiting
from roundel_operator.plan.observed import Observed, Plan
from roundel_operator.plan.pods import Pod

WIND_DOWN = timedelta(seconds=10)  # For pods that are ending by themselves, or should have gone by now.
_PROGRESS_SECONDS, _IDLE_SECONDS = 10.0, 60.0


def for_status(seen: Observed, status: JobStatus, memory: Memory) -> Plan:
    pods = members.current(memory, seen.pods)
    # A pod from a later epoch means that this view of the job is stale, and not that the pod is.
    outdated = [pod for pod in seen.pods if pods.get(pod.worker) is not pod and pod.attempt <= memory.roster.epoch]
    delete = [pod for pod in outdated if pod.gone_by is None]
    workloads = {pod.kueue_group for pod in outdated if pod.kueue_group and pod.attempt < memory.roster.gang}
    if status.finished:
        live = [pod for pod in pods.values() if not (pod.terminal or pod.gone_by or pod.being_stopped)]
        workloads |= {pod.kueue_group for pod in pods.values() if pod.kueue_group and (pod.gone_by or not pod.node)}
        ended_at, ttl = status.completion_time or seen.now, seen.job.spec.ttl_seconds_after_finished
        # When the agents have ended the job themselves, they are given time to say so.
        patient = any(pod.outcome and pod.outcome.final for pod in pods.values())
        stop_at = ended_at + WIND_DOWN if patient else ended_at
        expiry = None if ttl is None else ended_at + timedelta(seconds=ttl)
        return Plan(
            status,
            delete=delete + [pod for pod in live if pod.node is None],
            stop=[pod for pod in live if pod.node and seen.now >= stop_at],
            drop_workloads=sorted(workloads),
            drop_service=not live or seen.now >= stop_at,
            expired=expiry is not None and seen.now >= expiry,
            wake_after=_soonest(seen.now, None, expiry, stop_at if live else None),
        )

    # A pod that is being stopped may still be saving the checkpoint that its successor should start from.
    lingering = [pod for pod in outdated if _may_be_training(pod, seen.now)]
    held = {pod.worker for pod in lingering}
    old_gang = any(pod.attempt < memory.roster.gang for pod in lingering)
    create = [each for each in range(len(memory.members)) if each not in pods and each not in held and not old_gang]
    spec = seen.job.spec
    moments = [
        _after(status.start_time, spec.active_deadline_seconds),
        _after(memory.holding_since, spec.startup_deadline_seconds),
        memory.retry_time,
        *(pod.gone_by + WIND_DOWN for pod in lingering if pod.gone_by),
    ]
    wake_after = _soonest(seen.now, _poll_seconds(seen, status, memory, list(pods.values())), *moments)
    wake_after = None if status.phase == "Suspended" else wake_after
    return Plan(status, create=create, delete=delete, drop_workloads=sorted(workloads), wake_after=wake_after)


def _may_be_training(pod: Pod, now: datetime) -> bool:
    """A pod on a lost node never finishes terminating, so none is waited for beyond the time when it should have."""
    if pod.kueue_group and pod.node and not (pod.terminal or pod.node_lost):
        return not is_overdue(pod, now)  # Kueue still counts it, and would delete its successor as one too many.
    if pod.node is None or pod.outcome or pod.terminal or pod.node_lost:
        return False
    return not is_overdue(pod, now)


def is_overdue(pod: Pod, now: datetime) -> bool:
    return pod.gone_by is not None and now >= pod.gone_by + WIND_DOWN


def _poll_seconds(seen: Observed, status: JobStatus, memory: Memory, pods: list[Pod]) -> float:
    """Pods send events. Agents, warnings about volumes, and quotas do not."""
    before = seen.job.status.memory
    if seen.standing and before and before.roster != memory.roster:
        return 0.1  # Worker 0 has yet to hear of it.
    condition = status.condition("Running")
    reason = condition.reason if condition else ""
    if not any(pod.node for pod in pods):
        return _PROGRESS_SECONDS if reason == waiting.REFUSED else _IDLE_SECONDS
    if status.phase != "Running" and all(pod.started for pod in pods):
        held_for = seen.now - (memory.holding_since or seen.now)
        return min(_PROGRESS_SECONDS, 0.3 + held_for.total_seconds() / 20)
    return 3.0 if reason == waiting.STARTING else _PROGRESS_SECONDS


def _after(moment: datetime | None, seconds: int | None) -> datetime | None:
    return None if moment is None or seconds is None else moment + timedelta(seconds=seconds)


def _soonest(now: datetime, seconds: float | None, *moments: datetime | None) -> float | None:
    waits = [(moment - now).total_seconds() for moment in moments if moment and moment > now]
    return min(waits if seconds is None else [seconds, *waits], default=None)
