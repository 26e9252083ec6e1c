"""What the policies need to know of a pod."""

from dataclasses import dataclass, replace
from datetime import datetime

from roundel.agent import protocol
from roundel.agent.protocol import Failure, Outcome
from roundel.job.spec import Object
from roundel_operator.children import identity

_ROUTINE_WAITS = ("ContainerCreating", "PodInitializing")


@dataclass(frozen=True)
class Cause:
    """Why something is so, as a condition gives it."""

    reason: str
    message: str


@dataclass(frozen=True)
class Pod:
    name: str
    uid: str
    gang: int
    worker: int
    node: str | None = None
    address: str | None = None
    started: bool = False  # The trainer, which may since have ended.
    outcome: Outcome | None = None  # Once the trainer has ended, or never will start.
    ended_at: datetime | None = None
    terminal: bool = False  # Nothing in it runs, sidecars included.
    being_stopped: bool = False
    gone_by: datetime | None = None  # Set once it has been deleted.
    disruption: Cause | None = None
    obstacle: Cause | None = None


def read(pod: Object, *, trainer: str) -> Pod:
    metadata, status = pod["metadata"], pod.get("status", {})
    worker = int(metadata["labels"][identity.WORKER_LABEL])
    state: Object = next((each["state"] for each in status.get("containerStatuses", ()) if each["name"] == trainer), {})
    conditions = {each["type"]: each for each in status.get("conditions", ())}
    return Pod(
        name=metadata["name"],
        uid=metadata["uid"],
        gang=int(metadata["labels"][identity.GANG_LABEL]),
        worker=worker,
        node=pod["spec"].get("nodeName"),
        address=status.get("podIP"),
        started="running" in state or "terminated" in state,
        outcome=_outcome(worker, status, state.get("terminated")),
        ended_at=_time(state.get("terminated", {}).get("finishedAt")),
        terminal=status.get("phase") in ("Succeeded", "Failed"),
        being_stopped=pod["spec"].get("activeDeadlineSeconds") == 1,
        gone_by=_time(metadata.get("deletionTimestamp")),
        disruption=_disruption(metadata, conditions),
        obstacle=_obstacle(metadata["name"], status, conditions),
    )


def _time(text: str | None) -> datetime | None:
    return datetime.fromisoformat(text) if text else None


def _outcome(worker: int, status: Object, terminated: Object | None) -> Outcome | None:
    left = protocol.read_outcome(terminated.get("message", "")) if terminated else None
    if terminated and terminated["exitCode"] == 0:  # An agent exits 0 only when every rank of the job has.
        return Outcome(None, left.progress) if left else Outcome(None)
    if status.get("phase") == "Failed" and status.get("reason"):  # The kubelet's own doing, such as a deadline.
        return Outcome(Failure(status["reason"], protocol.as_text(status.get("message", "")), worker))
    if terminated and left and left.failure:
        if terminated.get("reason") == "OOMKilled" and (left.failure.worker, left.failure.reason) == (worker, "Killed"):
            return replace(left, failure=replace(left.failure, reason="OOMKilled"))
        return left
    if terminated:
        return Outcome(_container_failure(worker, terminated))
    if status.get("phase") == "Failed":
        for each in status.get("initContainerStatuses", ()):
            if (ended := each["state"].get("terminated")) and ended["exitCode"]:
                failure = _container_failure(worker, ended)
                message = f"init container {each['name']}: {failure.message}"
                return Outcome(replace(failure, reason="InitContainerFailed", message=message))
        return Outcome(Failure("PodFailed", "the pod failed before its trainer started", worker))
    return None


def _container_failure(worker: int, terminated: Object) -> Failure:
    reason, code = terminated.get("reason", "Error"), terminated["exitCode"]
    message = protocol.as_text(terminated.get("message", "")) or f"{reason}, with exit code {code}"
    return Failure(reason, message, worker, exit_code=code)


def _disruption(metadata: Object, conditions: Object) -> Cause | None:
    target = conditions.get("DisruptionTarget", {})
    if target.get("status") == "True":
        return Cause(target.get("reason", "Disrupted"), f"pod {metadata['name']}: {target.get('message', '')}")
    if "deletionTimestamp" in metadata:
        return Cause("PodDeleted", f"pod {metadata['name']} was deleted")
    return None


def _obstacle(name: str, status: Object, conditions: Object) -> Cause | None:
    scheduled = conditions.get("PodScheduled", {})
    if scheduled.get("status") == "False":
        return Cause(scheduled.get("reason", "Unschedulable"), f"pod {name}: {scheduled.get('message', '')}")
    for each in (*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())):
        waiting = each["state"].get("waiting", {})
        if (reason := waiting.get("reason")) and reason not in _ROUTINE_WAITS:
            return Cause(reason, f"pod {name}, container {each['name']}: {waiting.get('message', reason)}")
    return None
