"""The next step for one job.

A *gang* is one set of pods, which start together and end together. A job's own failure ends it. A pod that is taken
away, or a change of size, starts a new gang.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta

from roundel.agent.protocol import DISRUPTIONS, Failure, Progress
from roundel.job.model import DistributedJob
from roundel.job.status import CheckpointStatus, JobStatus, LastFailure, Phase
from roundel_operator.children import identity
from roundel_operator.plan.pods import Cause, Pod
from roundel_operator.plan.status import enter, with_progress

REFRESH_SECONDS = 10.0
_WIND_DOWN = timedelta(seconds=10)  # For pods that are ending by themselves, or should have gone by now.
_REFUSED = "CreateRefused"


@dataclass(frozen=True)
class Observed:
    job: DistributedJob
    pods: Sequence[Pod]
    now: datetime
    progress: Progress = field(default_factory=Progress)


@dataclass(frozen=True)
class Plan:
    """The status is recorded first, so an operator that dies halfway through the rest comes to the same plan."""

    status: JobStatus
    create: Sequence[int] = ()  # Workers.
    delete: Sequence[Pod] = ()
    stop: Sequence[Pod] = ()  # These stay, for their logs.
    wake_after: float | None = REFRESH_SECONDS


def plan(seen: Observed, *, agent_image: str) -> Plan:
    job, status = seen.job, seen.job.status
    if not status.finished:
        status = _judge(seen, status if status.phase else _first_status(seen, agent_image))
        status = status.model_copy(update={"observed_generation": job.metadata.generation})
    current = [pod for pod in seen.pods if pod.gang == status.gang]
    outdated = [pod for pod in seen.pods if pod.gang != status.gang]
    delete = [pod for pod in outdated if pod.gone_by is None]
    if status.finished:
        live = [pod for pod in current if not (pod.terminal or pod.gone_by or pod.being_stopped)]
        # Running agents end by themselves, and leave the job's outcome as they go.
        overdue = status.completion_time is None or seen.now - status.completion_time >= _WIND_DOWN
        unplaced = [pod for pod in live if pod.node is None]
        stop = [pod for pod in live if pod.node and overdue]
        return Plan(status, delete=delete + unplaced, stop=stop, wake_after=REFRESH_SECONDS if live else None)
    if any(_may_be_training(pod, seen.now) for pod in outdated):
        return Plan(status, delete=delete)
    return Plan(status, create=_missing(status, current), delete=delete)


def refused(status: JobStatus, message: str, now: datetime, *, for_good: bool) -> JobStatus:
    """The API server would not create one of the job's children. A quota may be raised; an invalid pod stays so."""
    if for_good:
        failed = enter(status, "Failed", Cause("InvalidSpec", message), now)
        return failed.model_copy(update={"last_failure": LastFailure(reason="InvalidSpec", message=message)})
    return enter(status, _waiting_phase(status), Cause(_REFUSED, message), now)


def _first_status(seen: Observed, agent_image: str) -> JobStatus:
    job = seen.job
    return JobStatus(
        phase="Pending",
        gang=0,
        workers=job.spec.workers,
        selector=identity.selector(job),
        agent_image=agent_image,
        restarts=0,
        start_time=seen.now,
        checkpoint=CheckpointStatus(folder=identity.checkpoint_folder(job)) if job.spec.checkpoint else None,
    )


def _judge(seen: Observed, status: JobStatus) -> JobStatus:
    pods = sorted((pod for pod in seen.pods if pod.gang == status.gang), key=lambda pod: pod.worker)
    outcomes = [pod.outcome for pod in pods if pod.outcome]
    if success := next((outcome for outcome in outcomes if outcome.failure is None), None):
        ended_at = min((pod.ended_at for pod in pods if pod.ended_at), default=seen.now)
        if len(outcomes) < len(pods) and seen.now - ended_at < _WIND_DOWN:
            return status
        return enter(
            with_progress(status, success.progress), "Succeeded", Cause("Completed", "all ranks exited 0"), seen.now
        )

    failures = [outcome.failure for outcome in outcomes if outcome.failure]
    status = with_progress(status, outcomes[0].progress if outcomes else seen.progress)
    if lost := _taken_away(status, pods):
        return _restart(seen, status, lost, pods)
    # A pod that died whole, as of an OOM kill, knows why. Its peers know only that it is gone.
    if own := min((each for each in failures if each.reason not in DISRUPTIONS), key=_vagueness, default=None):
        return enter(_record(status, own, pods), "Failed", Cause(own.reason, own.headline), seen.now)
    if failures:
        return _restart(seen, status, failures[0], pods)
    if seen.job.spec.workers != status.workers:
        return _next_gang(seen, status, Cause("Resized", f"from {status.workers} to {seen.job.spec.workers} workers"))
    if len(pods) == status.workers and all(pod.started for pod in pods):
        return enter(status, "Running", Cause("Started", f"all {status.workers} workers have started"), seen.now)
    return enter(status, _waiting_phase(status), _why_waiting(status, pods), seen.now)


def _vagueness(failure: Failure) -> tuple[bool, bool]:
    return failure.secondary, failure.reason != "OOMKilled"


def _missing(status: JobStatus, pods: Sequence[Pod]) -> list[int]:
    return sorted(set(range(status.workers or 0)).difference(pod.worker for pod in pods))


def _taken_away(status: JobStatus, pods: Sequence[Pod]) -> Failure | None:
    for pod in pods:
        if pod.disruption:
            return Failure(pod.disruption.reason, pod.disruption.message, pod.worker)
    if status.phase == "Running" and (missing := _missing(status, pods)):
        return Failure("PodDeleted", f"worker {missing[0]}'s pod is gone", missing[0])
    return None


def _record(status: JobStatus, failure: Failure, pods: Sequence[Pod]) -> JobStatus:
    last = LastFailure(
        reason=failure.reason,
        worker=failure.worker,
        rank=failure.rank,
        node=next((pod.node for pod in pods if pod.worker == failure.worker), None),
        exit_code=failure.exit_code,
        message=failure.message or None,
    )
    return status.model_copy(update={"last_failure": last})


def _restart(seen: Observed, status: JobStatus, failure: Failure, pods: Sequence[Pod]) -> JobStatus:
    status = _record(status, failure, pods).model_copy(update={"restarts": (status.restarts or 0) + 1})
    return _next_gang(seen, status, Cause(failure.reason, failure.headline))


def _next_gang(seen: Observed, status: JobStatus, cause: Cause) -> JobStatus:
    status = status.model_copy(update={"gang": (status.gang or 0) + 1, "workers": seen.job.spec.workers})
    return enter(with_progress(status, Progress()), "Restarting", cause, seen.now)


def _waiting_phase(status: JobStatus) -> Phase:
    return "Restarting" if status.gang else "Pending"


def _why_waiting(status: JobStatus, pods: Sequence[Pod]) -> Cause:
    known = status.condition("Running")
    # While there is nothing newer to say, the reason for a restart or a refusal stands.
    if known and _missing(status, pods) and (known.reason == _REFUSED or (status.gang and not pods)):
        return Cause(known.reason, known.message)
    starting = next((pod for pod in pods if not pod.started), None)
    hint = f"waiting for pod {starting.name}; its events say why" if starting else "creating the pods"
    return next((pod.obstacle for pod in pods if pod.obstacle), Cause("Starting", hint))


def _may_be_training(pod: Pod, now: datetime) -> bool:
    """A pod on a lost node never finishes terminating, so it is waited for only until it should have."""
    return pod.node is not None and pod.outcome is None and (pod.gone_by is None or now < pod.gone_by + _WIND_DOWN)
