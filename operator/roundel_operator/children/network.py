"""How a job's pods find each other, and how they keep others out."""

import hmac

from roundel.agent.protocol import CONTROL_PORT, METRICS_PORT
from roundel.job.model import DistributedJob
from roundel.job.spec import Object
from roundel_operator.children import identity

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
    """Leads to worker 0. Pods are given its IP address, so no start ever waits on DNS or its cache of misses."""
    return {
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": identity.metadata(job, identity.shared_name(job)),
        "spec": {
            "selector": {identity.UID_LABEL: job.metadata.uid, identity.WORKER_LABEL: "0"},
            "ports": [{"name": "tcp-control", "port": CONTROL_PORT}],
            "publishNotReadyAddresses": True,
        },
    }


def network_policy(job: DistributedJob) -> Object:
    """torch, NCCL and Horovod listen on ports of their own choosing, and let anyone in."""
    own_pods = {"matchLabels": {identity.UID_LABEL: job.metadata.uid}}
    pod = job.spec.template.spec
    containers = [*(container.dump() for container in pod.containers), *(pod.init_containers or ())]
    declared = [port for container in containers for port in container.get("ports") or ()]
    ports = [{"port": port} for port in (CONTROL_PORT, METRICS_PORT)]
    ports += [{"port": port.get("containerPort", 0), "protocol": port.get("protocol", "TCP")} for port in declared]
    return {
        "apiVersion": "networking.k8s.io/v1",
        "kind": "NetworkPolicy",
        "metadata": identity.metadata(job, identity.shared_name(job)),
        "spec": {
            "podSelector": own_pods,
            "policyTypes": ["Ingress"],
            "ingress": [{"from": [{"podSelector": own_pods}]}, {"ports": ports}],
        },
    }
