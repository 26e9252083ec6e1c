"""A worker's pod: the user's template, with the agent put in front of the trainer's command."""

from roundel.agent import protocol
from roundel.job.model import DistributedJob
from roundel.job.spec import Object
from roundel_operator.children import identity, network

CHECKPOINT_DIR = "/checkpoints"
INSTALLER = "roundel-agent"
_NON_ROOT_ID = 65532
_TERMINATION_LOG = "/dev/termination-log"


def build(job: DistributedJob, *, worker: int, coordinator: str) -> Object:
    """For the gang that the job's status records. `coordinator` is the Service's address."""
    gang = job.status.gang or 0
    template = job.spec.template.dump()
    spec: Object = template["spec"]
    trainer = next(each for each in spec["containers"] if each["name"] == job.spec.template.spec.trainer.name)
    spec["restartPolicy"] = "Never"
    spec.setdefault("automountServiceAccountToken", bool(spec.get("serviceAccountName") or spec.get("serviceAccount")))
    config = protocol.Config(
        job=job.metadata.name,
        run_id=job.metadata.uid,
        gang=gang,
        worker=worker,
        workers=job.status.workers or job.spec.workers,
        processes=job.spec.processes,
        coordinator=coordinator,
        outcome_path=trainer.get("terminationMessagePath", _TERMINATION_LOG),
        grace_seconds=job.spec.template.spec.grace_seconds,
        checkpoint_dir=CHECKPOINT_DIR if job.spec.checkpoint else None,
        writes_checkpoints=_writes_checkpoints(job, worker),
    )
    _inject_agent(job, spec, trainer, config)
    if not any(mount.get("mountPath") in ("/dev/shm", "/dev/shm/") for mount in trainer["volumeMounts"]):
        _mount(spec, trainer, {"name": "roundel-shm", "emptyDir": {"medium": "Memory"}}, "/dev/shm")
    _mount_checkpoints(job, spec, trainer, worker)

    given = template.get("metadata", {})
    metadata = identity.metadata(job, identity.pod_name(job, gang=gang, worker=worker))
    place = {identity.WORKER_LABEL: str(worker), identity.GANG_LABEL: str(gang)}
    metadata["labels"] = given.get("labels", {}) | metadata["labels"] | place
    metadata["annotations"] = {
        "kubectl.kubernetes.io/default-container": trainer["name"],
        "prometheus.io/scrape": "true",
        "prometheus.io/port": str(protocol.METRICS_PORT),
    } | given.get("annotations", {})
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}


def _mount(spec: Object, container: Object, volume: Object, path: str, **options: object) -> None:
    spec.setdefault("volumes", []).append(volume)
    container.setdefault("volumeMounts", []).append({"name": volume["name"], "mountPath": path, **options})


def _inject_agent(job: DistributedJob, spec: Object, trainer: Object, config: protocol.Config) -> None:
    _mount(spec, trainer, {"name": INSTALLER, "emptyDir": {}}, protocol.AGENT_DIR, readOnly=True)
    security: Object = {
        "runAsNonRoot": True,
        "allowPrivilegeEscalation": False,
        "readOnlyRootFilesystem": True,
        "capabilities": {"drop": ["ALL"]},
        "seccompProfile": {"type": "RuntimeDefault"},
    }
    if spec.get("securityContext", {}).get("runAsUser") == 0:
        security["runAsUser"] = _NON_ROOT_ID
    resources = {"cpu": "100m", "memory": "32Mi"}  # A namespace with a quota refuses a container that names none.
    installer = {
        "name": INSTALLER,
        "image": job.status.agent_image,
        "command": ["cp", "-R", "/opt/roundel-agent/.", protocol.AGENT_DIR],
        "volumeMounts": [{"name": INSTALLER, "mountPath": protocol.AGENT_DIR}],
        "securityContext": security,
        "resources": {"requests": resources, "limits": resources},
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }
    spec["initContainers"] = [installer, *spec.get("initContainers", ())]

    trainer["command"], trainer["args"] = list(protocol.AGENT_COMMAND), job.spec.template.spec.trainer.command_line
    trainer["terminationMessagePolicy"] = "FallbackToLogsOnError"
    trainer.setdefault("ports", []).append({"name": "roundel-metrics", "containerPort": protocol.METRICS_PORT})
    sources = {
        protocol.TOKEN_VARIABLE: {"secretKeyRef": {"name": identity.shared_name(job), "key": network.TOKEN_KEY}},
        protocol.ADDRESS_VARIABLE: {"fieldRef": {"fieldPath": "status.podIP"}},
        protocol.CPUS_VARIABLE: {"resourceFieldRef": {"resource": "limits.cpu", "divisor": "1m"}},
    }
    trainer["env"] = [
        *trainer.get("env", ()),
        {"name": protocol.CONFIG_VARIABLE, "value": protocol.encode(config)},
        *({"name": name, "valueFrom": source} for name, source in sources.items()),
    ]


def _writes_checkpoints(job: DistributedJob, worker: int) -> bool:
    return job.spec.checkpoint is not None and (worker == 0 or job.spec.checkpoint.access == "AllWrite")


def _mount_checkpoints(job: DistributedJob, spec: Object, trainer: Object, worker: int) -> None:
    if (checkpoint := job.spec.checkpoint) is None:
        return
    name, read_only = "roundel-checkpoints", not _writes_checkpoints(job, worker)
    if read_only and checkpoint.access == "RankZeroOnly":
        _mount(spec, trainer, {"name": name, "emptyDir": {}}, CHECKPOINT_DIR, readOnly=True)
        return
    # The mount is read-only, and not the volume: whichever pod comes first, its kubelet must create the subPath.
    volume = {"name": name, "persistentVolumeClaim": {"claimName": checkpoint.claim_name}}
    _mount(spec, trainer, volume, CHECKPOINT_DIR, subPath=identity.checkpoint_folder(job), readOnly=read_only)
    security = spec.setdefault("securityContext", {})
    if "fsGroup" not in security:  # A new volume belongs to root.
        security["fsGroup"] = _NON_ROOT_ID
        security.setdefault("fsGroupChangePolicy", "OnRootMismatch")
