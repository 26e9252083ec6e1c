"""How a job's pods find each other, and how they keep others out."""

import hmac

from roundel.agent.protocol import CONTROL_PORT, METRICS_PORT
from roundel.job.model import DistributedJob
from roundel.job.spec import Object
from roundel_operator.children import identity
from roundel_operator.plan import members
from roundel_operator.settings import Egress

TOKEN_KEY = "token"


def token(job: DistributedJob, key: bytes) -> str:
    """The operator can always derive it again, and so needs no right to read Secrets."""
    return hmac.new(key, job.metadata.uid.encode(), "sha256").hexdigest()


def secret(job: DistributedJob, key: bytes) -> Object:
    return {
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": identity.metadata(job, identity.shared_name(job)),
        "immutable": True,
        "stringData": {TOKEN_KEY: token(job, key)},
    }


def service(job: DistributedJob) -> Object:
    """Leads to the current worker 0. Pods are given its IP address, so none waits on DNS or its cache of misses."""
    assert job.status.memory
    leader = {identity.WORKER_LABEL: "0", identity.ATTEMPT_LABEL: str(members.attempt(job.status.memory, 0))}
    return {
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": identity.metadata(job, identity.shared_name(job)),
        "spec": {
            "selector": {identity.UID_LABEL: job.metadata.uid, **leader},
            "ports": [{"name": "tcp-control", "port": CONTROL_PORT}],
            "publishNotReadyAddresses": True,
        },
    }


def network_policy(job: DistributedJob, egress: Egress) -> Object:
    """torch, NCCL and Horovod listen on ports of their own choosing, and let anyone in."""
    own_pods = {"matchLabels": {identity.UID_LABEL: job.metadata.uid}}
    pod = job.spec.template.spec
    containers = [*(container.dump() for container in pod.containers), *(pod.init_containers or ())]
    declared = [port for container in containers for port in container.get("ports") or ()]
    ports = [{"port": port} for port in (CONTROL_PORT, METRICS_PORT)]
    ports += [{"port": port.get("containerPort", 0), "protocol": port.get("protocol", "TCP")} for port in declared]
    spec: Object = {
        "podSelector": own_pods,
        "policyTypes": ["Ingress"],
        "ingress": [{"from": [{"podSelector": own_pods}]}, {"ports": ports}],
    }
    if egress.enabled:  # Naming egress at all forbids whatever is not listed, so it is for default-deny namespaces.
        dns = {"ports": [{"port": 53, "protocol": protocol} for protocol in ("UDP", "TCP")]}
        spec["policyTypes"].append("Egress")
        spec["egress"] = [{"to": [{"podSelector": own_pods}]}, dns, *egress.rules]
    metadata = identity.metadata(job, identity.shared_name(job))
    return {"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": metadata, "spec": spec}
