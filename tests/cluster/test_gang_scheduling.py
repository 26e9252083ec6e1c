"""The schedulers themselves are not here. The tests play their part, against the real API server."""

import json

import pytest

from tests.cluster.kube import inside, puppet
from tests.launch import wait_until

KUEUE = "kueue.x-k8s.io"
QUANTITIES = {"type": "object", "additionalProperties": {"x-kubernetes-int-or-string": True}}
GROUP_FIELDS = {"minMember": {"type": "integer"}, "minResources": QUANTITIES}
KINDS = [
    (KUEUE, "v1beta1", "Workload", {}),
    ("scheduling.x-k8s.io", "v1alpha1", "PodGroup", GROUP_FIELDS),
    ("scheduling.volcano.sh", "v1beta1", "PodGroup", {"queue": {"type": "string"}, **GROUP_FIELDS}),
]


@pytest.fixture(scope="module", autouse=True)
def kinds(cluster):
    for group, version, kind, fields in KINDS:
        plural = f"{kind.lower()}s"
        schema = {"type": "object", "properties": {"spec": {"type": "object", "properties": fields}}}
        served = {"name": version, "served": True, "storage": True, "schema": {"openAPIV3Schema": schema}}
        definition = {
            "apiVersion": "apiextensions.k8s.io/v1",
            "kind": "CustomResourceDefinition",
            "metadata": {"name": f"{plural}.{group}"},
            "spec": {
                "group": group,
                "scope": "Namespaced",
                "names": {"kind": kind, "plural": plural},
                "versions": [served],
            },
        }
        inside("kubectl", "apply", "-f", "-", stdin=json.dumps(definition))
    inside("kubectl", "wait", "--for=condition=Established", "crd", "--all")


def patch(namespace, pod, body, *options):
    namespace.kubectl("patch", "pod", pod["metadata"]["name"], f"--patch={json.dumps(body)}", *options)


class Kueue:
    def __init__(self, namespace):
        self.namespace = namespace

    def gated(self, count):
        def all_there():
            pods = [pod for pod in self.namespace.pods() if pod["spec"].get("schedulingGates")]
            return len(pods) == count and pods

        return wait_until(all_there)

    def admit(self, size, count=None):
        """Gives the group's name."""
        pods = self.gated(count or size)
        (group,) = {pod["metadata"]["labels"][f"{KUEUE}/pod-group-name"] for pod in pods}
        self.namespace.apply({"apiVersion": f"{KUEUE}/v1beta1", "kind": "Workload", "metadata": {"name": group}})
        for pod in pods:
            assert pod["metadata"]["labels"][f"{KUEUE}/queue-name"] == "team"
            assert pod["metadata"]["annotations"][f"{KUEUE}/pod-group-total-count"] == str(size)
            patch(
                self.namespace,
                pod,
                {"metadata": {"finalizers": [f"{KUEUE}/managed"]}, "spec": {"schedulingGates": None}},
            )
        return group

    def let_go_once_dropped(self, group):
        wait_until(lambda: group not in self.namespace.kubectl("get", "workloads", "--output=name"))
        for pod in self.namespace.get("pods", f"--selector={KUEUE}/pod-group-name={group}")["items"]:
            patch(self.namespace, pod, {"metadata": {"finalizers": None}})


def queued_job(namespace, **spec):
    """Kueue's webhook would add the gate."""
    job = puppet(spec={"maxRestarts": 0, **spec}, pod={"schedulingGates": [{"name": f"{KUEUE}/admission"}]})
    job["metadata"]["labels"] = {f"{KUEUE}/queue-name": "team"}
    namespace.claim()
    namespace.apply(job)
    return Kueue(namespace)


def test_under_kueue_a_lost_pod_rejoins_its_group_and_a_preemption_or_resize_queues_a_new_one(namespace):
    kueue = queued_job(namespace)
    namespace.waiting_because("SchedulingGated")
    assert "holdingSince" not in namespace.status()["memory"]
    first = kueue.admit(2)
    namespace.trains(generation=0, size=2)

    namespace.kubectl("delete", "pod", namespace.pod_name(1), "--wait=false")  # Its finalizer keeps it there.
    assert kueue.admit(2, count=1) == first
    namespace.trains(generation=1, size=2)

    preempted = {"type": "TerminationTarget", "status": "True", "reason": "WorkloadEvictedDueToPreempted"}
    patch(namespace, namespace.pods()[0], {"status": {"conditions": [preempted]}}, "--subresource=status")
    kueue.let_go_once_dropped(first)
    second = kueue.admit(2)
    assert namespace.trains(generation=2, size=2)["chargedRestarts"] == 0

    namespace.kubectl("scale", "dj/job", "--replicas=3")
    kueue.let_go_once_dropped(second)
    third = kueue.admit(3)
    namespace.trains(generation=3, size=3)
    assert len({first, second, third}) == 3 and "WorkloadEvictedDueToPreempted" in namespace.events()

    namespace.kubectl("delete", "dj/job")
    kueue.let_go_once_dropped(third)
    wait_until(lambda: not namespace.pods())


def test_under_kueue_a_failed_job_frees_its_quota_and_keeps_its_logs(namespace):
    kueue = queued_job(namespace)
    group = kueue.admit(2)
    namespace.trains(generation=0, size=2)
    namespace.tell("fail-0-0")
    namespace.reach("Failed")
    marks = f"{KUEUE}/retriable-in-group"
    wait_until(lambda: [pod["metadata"]["annotations"].get(marks) for pod in namespace.pods()] == ["false"] * 2)
    assert "rank 0 failed first" in namespace.logs()
    namespace.kubectl("delete", "dj/job")
    kueue.let_go_once_dropped(group)


@pytest.mark.parametrize(
    ("scheduler", "group", "marked_in", "mark", "more"),
    [
        ("volcano", "scheduling.volcano.sh", "annotations", "scheduling.k8s.io/group-name", {"queue": "research"}),
        ("scheduler-plugins-scheduler", "scheduling.x-k8s.io", "labels", "scheduling.x-k8s.io/pod-group", {}),
    ],
)
def test_a_pod_group_follows_the_jobs_size_and_goes_when_it_ends(namespace, scheduler, group, marked_in, mark, more):
    def bind(size):
        wait_until(lambda: len(namespace.pods()) == size)
        (pod_group,) = namespace.get(f"podgroups.{group}")["items"]
        resources = {"cpu": f"0.{size}", "memory": str(size * 100 * 2**20)}
        assert pod_group["spec"] == {"minMember": size, "minResources": resources, **more}
        for pod in namespace.pods():
            assert pod["metadata"][marked_in][mark] == pod_group["metadata"]["name"]
            if "nodeName" not in pod["spec"]:
                binding = {"apiVersion": "v1", "kind": "Binding", "metadata": {"name": pod["metadata"]["name"]}}
                namespace.kubectl("create", "-f", "-", stdin=json.dumps(binding | {"target": {"name": "node1"}}))

    job = puppet(workers=3, pod={"schedulerName": scheduler})
    job["metadata"]["annotations"] = {"scheduling.volcano.sh/queue-name": "research"}
    namespace.claim()
    namespace.apply(job)
    bind(3)
    namespace.trains(generation=0, size=3)
    namespace.kubectl("scale", "dj/job", "--replicas=2")
    namespace.trains(generation=1, size=2)
    bind(2)
    namespace.tell("finish")
    namespace.reach("Succeeded")
    wait_until(lambda: not namespace.get(f"podgroups.{group}")["items"])
