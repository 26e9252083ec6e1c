"""The names, labels and ownership of a job's children."""

import hashlib
import json

from roundel.job.model import GROUP, DistributedJob
from roundel.job.spec import POD_FIELDS, Object

JOB_LABEL = f"{GROUP}/job"
UID_LABEL = f"{GROUP}/job-uid"
WORKER_LABEL = f"{GROUP}/worker"
ATTEMPT_LABEL = f"{GROUP}/attempt"
KUEUE_QUEUE = "kueue.x-k8s.io/queue-name"
KUEUE_LABELS = (KUEUE_QUEUE, "kueue.x-k8s.io/priority-class", "kueue.x-k8s.io/max-exec-time-seconds")


def _tag(job: DistributedJob, *more: object) -> str:
    """Keeps a re-applied job from colliding with its namesake's children, which may outlive it for a while."""
    return hashlib.sha256(repr((job.metadata.uid, *more)).encode()).hexdigest()[:8]


def shared_name(job: DistributedJob) -> str:
    """Of the Service, the Secret and the NetworkPolicy."""
    return f"{job.metadata.name[:54]}-{_tag(job)}"


def pull_secret_name(job: DistributedJob, index: int) -> str:
    return f"{shared_name(job)}-pull-{index}"


def gang_name(job: DistributedJob, gang: int) -> str:
    return f"{job.metadata.name[:54]}-{_tag(job, 'gang', gang)}"


def pod_name(job: DistributedJob, *, worker: int, attempt: int) -> str:
    return f"{job.metadata.name[:49]}-{worker}-{_tag(job, attempt)}"


def pod_hash(job: DistributedJob) -> str:
    """Defaults are left out, so that a release which adds a field restarts no job."""
    fields = job.spec.model_dump(mode="json", include=set(POD_FIELDS), exclude_defaults=True)
    labels = job.metadata.labels or {}
    return _tag(job, json.dumps(fields, sort_keys=True), [labels.get(name) for name in KUEUE_LABELS])


def checkpoint_folder(job: DistributedJob) -> str:
    checkpoint = job.spec.checkpoint
    return (checkpoint and checkpoint.sub_path) or f"{job.metadata.name}-{_tag(job)}"


def selector(job: DistributedJob) -> str:
    return f"{UID_LABEL}={job.metadata.uid}"


def reference(job: DistributedJob) -> Object:
    return {"apiVersion": job.api_version, "kind": job.kind, "name": job.metadata.name, "uid": job.metadata.uid}


def metadata(job: DistributedJob, name: str) -> Object:
    return {
        "name": name,
        "namespace": job.metadata.namespace,
        "labels": {JOB_LABEL: job.metadata.name, UID_LABEL: job.metadata.uid},
        "ownerReferences": [reference(job) | {"controller": True, "blockOwnerDeletion": True}],
    }
