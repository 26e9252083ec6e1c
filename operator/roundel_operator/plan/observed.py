"""What a pass has seen, and what it decides."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

from roundel.agent.protocol import Standing
from roundel.job.model import DistributedJob
from roundel.job.status import JobStatus
from roundel_operator.plan.pods import Cause, Pod


@dataclass(frozen=True)
class Observed:
    job: DistributedJob
    pods: Sequence[Pod]
    now: datetime
    standing: Standing | None = None  # Worker 0's answer, if it gave one.
    warning: Cause | None = None  # The last about a pod that has a node, and yet does not start.
    claim_modes: Sequence[str] = ()  # Of a checkpoint claim that several waiting workers mount.


@dataclass(frozen=True)
class Plan:
    """The status is recorded first, so an operator that dies halfway through the rest comes to the same plan."""

    status: JobStatus
    create: Sequence[int] = ()  # Workers.
    delete: Sequence[Pod] = ()
    stop: Sequence[Pod] = ()  # These stay, for their logs.
    drop_workloads: Sequence[str] = ()  # Kueue's, which hold quota and keep their pods from going.
    drop_service: bool = False  # It holds an address, and shows in the environment of every new pod.
    expired: bool = False
    wake_after: float | None = None
