import asyncio
import time
from datetime import UTC, datetime

from roundel_operator.children import network, pod
from roundel_operator.plan.job import plan
from roundel_operator.plan.observed import Observed
from roundel_operator.settings import Egress, Site
from roundel_operator.sightings import Echo
from roundel_operator.work_queue import WorkQueue
from tests.unit.jobs import job

SITE = {
    "agentImage": "agent",
    "imagePullSecrets": [{"name": "registry"}],
    "jobDefaults": {
        "env": [{"name": "NCCL_IB_HCA", "value": "mlx5"}, {"name": "NCCL_DEBUG", "value": "WARN"}],
        "limits": {"rdma/ib": 1},
        "tolerations": [{"key": "gpu", "operator": "Exists"}],
    },
}


def build(**parts):
    status = plan(Observed(job(**parts), [], datetime.now(UTC)), agent_image="agent").status
    return pod.build(job(status, **parts), Site.model_validate(SITE), 1, coordinator="10.0.0.1")


def test_a_pod_keeps_what_its_template_says_and_gets_the_sites_defaults_for_the_rest():
    mount = {"name": "mine", "mountPath": "/dev/shm"}
    trainer = {"args": ["--x"], "volumeMounts": [mount], "resources": {"limits": {"nvidia.com/gpu": 8}}, "future": 1}
    trainer["env"] = [{"name": "NCCL_DEBUG", "value": "INFO"}]
    patient = {"key": "node.kubernetes.io/unreachable", "tolerationSeconds": 900}
    built = build(trainer=trainer, pod={"serviceAccountName": "mine", "tolerations": [patient], "hostNetwork": True})
    spec, (container,) = built["spec"], built["spec"]["containers"]
    variables = {each["name"]: each.get("value") for each in container["env"]}
    assert (container["args"], container["future"]) == (["train", "--x"], 1)
    assert [each for each in container["volumeMounts"] if each["mountPath"] == "/dev/shm"] == [mount]
    assert '"processes":8' in variables["ROUNDEL_AGENT_CONFIG"]
    assert (variables["NCCL_IB_HCA"], variables["NCCL_DEBUG"]) == ("mlx5", "INFO")
    assert container["resources"]["limits"] == {"nvidia.com/gpu": 8, "rdma/ib": 1}
    assert [each.get("tolerationSeconds") for each in spec["tolerations"]] == [30, None, 900]
    assert (spec["automountServiceAccountToken"], spec["dnsPolicy"]) == (True, "ClusterFirstWithHostNet")
    assert spec["imagePullSecrets"] == [{"name": "registry"}] and "securityContext" not in spec
    assert built["metadata"]["labels"]["sidecar.istio.io/inject"] == "false"
    assert built["metadata"]["annotations"]["cluster-autoscaler.kubernetes.io/safe-to-evict"] == "false"


def test_other_pods_are_admitted_only_on_the_control_metrics_and_declared_ports():
    declaring = job(trainer={"ports": [{"containerPort": 6006}]})
    spec = network.network_policy(declaring, Egress())["spec"]
    own, others = spec["ingress"]
    assert own == {"from": [{"podSelector": {"matchLabels": {"roundel.dev/job-uid": "uid"}}}]}
    assert ([each["port"] for each in others["ports"]], spec["policyTypes"]) == ([29400, 29401, 6006], ["Ingress"])
    assert network.network_policy(declaring, Egress(enabled=True))["spec"]["egress"][0] == {"to": own["from"]}


def test_a_watch_is_dead_only_when_a_write_of_ours_never_comes_back():
    echo, later, written_at = Echo(), time.monotonic() + 1000, time.monotonic()
    echo.hear()  # The event may overtake the write's own answer.
    echo.expect(since=written_at)
    assert not echo.is_dead(later)
    echo.expect(since=time.monotonic())
    assert echo.is_dead(later) and not echo.is_dead(time.monotonic())
    echo.hear()
    assert not echo.is_dead(later)


def test_the_queue_merges_events_never_overlaps_a_jobs_passes_and_retries_a_failure():
    async def scenario():
        log, finished = [], asyncio.Event()

        async def reconcile(key):
            log.append("begin")
            if len(log) == 1:
                for _ in range(5):
                    queue.add(key)
            await asyncio.sleep(0)
            log.append("end")
            if len(log) == 4:
                raise ConnectionError
            if len(log) == 6:
                finished.set()

        queue = WorkQueue(reconcile)
        queue.add(("namespace", "job"))
        serving = asyncio.create_task(queue.serve(concurrency=4))
        await finished.wait()
        serving.cancel()
        return log

    assert asyncio.run(scenario()) == ["begin", "end"] * 3
