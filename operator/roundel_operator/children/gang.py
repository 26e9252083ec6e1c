"""What gang schedulers need in order to admit a job's pods all together, or not at all."""

import contextlib
from decimal import Decimal

from kubernetes.utils.quantity import parse_quantity

from roundel.job.model import DistributedJob
from roundel.job.spec import Object
from roundel_operator.children import identity
from roundel_operator.children.identity import KUEUE_LABELS, KUEUE_QUEUE
from roundel_operator.settings import Site

KUEUE_GROUP = "kueue.x-k8s.io/pod-group-name"
KUEUE_LAST_TRY = {"kueue.x-k8s.io/retriable-in-group": "false"}
KUEUE_VERSIONS = ("kueue.x-k8s.io/v1beta2", "kueue.x-k8s.io/v1beta1")

VOLCANO, COSCHEDULING = "scheduling.volcano.sh/v1beta1", "scheduling.x-k8s.io/v1alpha1"
_VOLCANO_QUEUE = "scheduling.volcano.sh/queue-name"


def kueue_labels(job: DistributedJob) -> dict[str, str]:
    """From the job, or else from its template. Empty unless they name a queue."""
    template = job.spec.template.metadata
    labels = ((template and template.labels) or {}) | (job.metadata.labels or {})
    return {name: labels[name] for name in KUEUE_LABELS if name in labels} if KUEUE_QUEUE in labels else {}


def pod_group_version(job: DistributedJob, site: Site) -> str | None:
    scheduler = job.spec.template.spec.scheduler_name
    return VOLCANO if scheduler == "volcano" else COSCHEDULING if scheduler in site.coschedulers else None


def mark(pod: Object, job: DistributedJob, site: Site, *, gang: int, workers: int) -> None:
    labels, annotations = pod["metadata"]["labels"], pod["metadata"]["annotations"]
    if kueue := kueue_labels(job):
        # A Workload's size is fixed and it is admitted once, so each gang is a group of its own.
        labels |= kueue | {KUEUE_GROUP: identity.gang_name(job, gang)}
        annotations["kueue.x-k8s.io/pod-group-total-count"] = str(workers)
        annotations["kueue.x-k8s.io/pod-group-pod-index-label"] = identity.WORKER_LABEL
    version = pod_group_version(job, site)
    if version == VOLCANO:
        annotations["scheduling.k8s.io/group-name"] = identity.shared_name(job)
    elif version == COSCHEDULING:
        labels["scheduling.x-k8s.io/pod-group"] = identity.shared_name(job)


def pod_group(job: DistributedJob, site: Site, pod: Object) -> Object:
    """`pod` is any one of the job's."""
    version, workers = pod_group_version(job, site), job.status.workers or 0
    totals = {name: f"{(amount * workers).normalize():f}" for name, amount in _requests(pod["spec"]).items()}
    spec: Object = {"minMember": workers, "minResources": totals}
    if version == VOLCANO:
        annotations = pod["metadata"]["annotations"] | (job.metadata.annotations or {})
        optional = {"queue": annotations.get(_VOLCANO_QUEUE), "priorityClassName": pod["spec"].get("priorityClassName")}
        spec |= {name: value for name, value in optional.items() if value}
    metadata = identity.metadata(job, identity.shared_name(job))
    return {"apiVersion": version, "kind": "PodGroup", "metadata": metadata, "spec": spec}


def _requests(spec: Object) -> dict[str, Decimal]:
    """Of the containers that run for the pod's whole life."""
    sidecars = [each for each in spec["initContainers"] if each.get("restartPolicy") == "Always"]
    totals: dict[str, Decimal] = {}
    for container in (*spec["containers"], *sidecars):
        resources = container.get("resources", {})
        for name, amount in (resources.get("limits", {}) | resources.get("requests", {})).items():
            with contextlib.suppress(ValueError):  # The API server will say so, of the pod.
                totals[name] = totals.get(name, Decimal(0)) + parse_quantity(str(amount))
    return totals
