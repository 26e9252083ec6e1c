import copy
import json
import re
from datetime import datetime

import pytest

from roundel.job import manifest as model
from tests.cluster.kube import RUNTIME, Refused, manifest, puppet
from tests.launch import wait_until

SLEEP = ["sleep", "600"]
RESTRICTED = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}


def test_a_script_that_raises_fails_the_job_with_its_rank_and_traceback(namespace):
    script = """
        import roundel.torch as rd
        rd.init()
        def load_batch():
            raise KeyError("no such column")
        if rd.rank() == 3:
            load_batch()
        rd.barrier()
    """
    namespace.apply(manifest(script, processes=2, spec={"maxRestarts": 0}))
    namespace.kubectl("wait", "--for=condition=Failed", "dj/job", "--timeout=120s")
    failure = namespace.status()["lastFailure"]
    assert (failure["rank"], failure["exitCode"], failure["node"]) == (3, 1, namespace.pods()[1]["spec"]["nodeName"])
    described = " ".join(namespace.kubectl("describe", "dj/job").split())
    for words in (
        "Phase: Failed",
        "Rank: 3",
        "Traceback (most recent call last)",
        "in load_batch",
        "KeyError: 'no such column'",
    ):
        assert words in described
    wait_until(lambda: all(pod["status"]["phase"] == "Failed" for pod in namespace.pods()))
    assert "[rank 3] KeyError" in namespace.logs()


def test_deleting_a_job_removes_all_that_it_owned(namespace):
    def children():
        return sorted(item["kind"] for item in namespace.get("pods,services,secrets,networkpolicies")["items"])

    namespace.apply(manifest(command=SLEEP))
    namespace.reach("Running")
    assert children() == ["NetworkPolicy", "Pod", "Pod", "Secret", "Service"]
    assert not namespace.get("dj", "job")["metadata"].get("finalizers")
    namespace.kubectl("delete", "dj/job")
    wait_until(lambda: not children())


def test_a_job_applied_again_under_its_name_gets_a_new_checkpoint_folder(namespace):
    namespace.claim()
    folders = []
    for _ in range(2):
        namespace.apply(
            manifest(name="n" * 63, checkpoint={}, command=["sh", "-c", "test $RANK = 1 || mkdir /checkpoints/mine"])
        )
        folders.append(namespace.reach("Succeeded", "n" * 63)["checkpoint"]["folder"])
        namespace.kubectl("delete", "dj", "--all")
    assert folders[0] != folders[1]


def test_a_job_can_be_created_suspended_edited_resumed_and_suspended_again(namespace):
    namespace.claim()
    namespace.apply(puppet(spec={"suspend": True}, image="mistaken:1"))
    namespace.kubectl("wait", "--for=condition=Suspended", "dj/job")
    assert not namespace.pods()
    namespace.apply(puppet(spec={"suspend": False}))
    namespace.trains(generation=0, size=2)
    assert namespace.events() == ["Suspended", "Starting", "Started"]
    namespace.edit(suspend=True)
    assert "startTime" not in namespace.reach("Suspended")
    wait_until(lambda: not namespace.pods())
    namespace.edit(suspend=False)
    assert namespace.trains(generation=1, size=2)["chargedRestarts"] == 0


def test_a_deadline_holds_although_the_operator_restarts_and_then_the_ttl_deletes_the_job(namespace, operator):
    namespace.apply(manifest(command=SLEEP, spec={"activeDeadlineSeconds": 30}))
    namespace.reach("Running")
    operator.stop()
    operator.start()
    status = namespace.reach("Failed")
    started, ended = (datetime.fromisoformat(status[field]) for field in ("startTime", "completionTime"))
    assert status["conditions"][0]["reason"] == "DeadlineExceeded" and 30 <= (ended - started).total_seconds() < 40
    wait_until(lambda: [pod["status"]["phase"] for pod in namespace.pods()] == ["Failed"] * 2)
    with pytest.raises(Refused, match="the job has finished"):
        namespace.kubectl("scale", "dj/job", "--replicas=3")
    namespace.edit(ttlSecondsAfterFinished=1)
    wait_until(lambda: not namespace.get("dj,pods")["items"])


def test_scaling_keeps_the_pods_that_stay_and_training_goes_on_while_new_ones_wait(namespace):
    job = puppet(workers=4, pod={"schedulingGates": [{"name": "test"}]})
    namespace.claim()
    namespace.apply(job)

    def admit(workers):
        wait_until(lambda: len(namespace.uids()) == len(namespace.pods()) == workers.stop)
        for worker in workers:
            namespace.kubectl("patch", "pod", namespace.pod_name(worker), '--patch={"spec": {"schedulingGates": null}}')

    admit(range(4))
    namespace.trains(generation=0, size=4)
    staying = namespace.uids()[:2]
    namespace.kubectl("scale", "dj/job", "--replicas=2")
    namespace.trains(generation=1, size=2)
    namespace.kubectl("scale", "dj/job", "--replicas=3")
    admit(range(2, 3))
    assert namespace.trains(generation=2, size=3)["chargedRestarts"] == 0
    namespace.kubectl("scale", "dj/job", "--replicas=4")
    assert namespace.wait(lambda status: status["conditions"][0]["reason"] == "SchedulingGated")["phase"] == "Running"
    namespace.tell("finish")
    assert namespace.reach("Succeeded")["restarts"] == 2
    wait_until(lambda: len(namespace.pods()) == 3)
    assert namespace.uids()[:2] == staying


def test_a_worker_that_starts_late_costs_no_restart(namespace):
    """Its name would have been asked for too early, and the cluster's DNS remembers a miss for 30 s."""
    namespace.claim()
    namespace.apply(puppet(pod={"schedulingGates": [{"name": "test"}]}, spec={"maxRestarts": 0}))
    namespace.waiting_because("SchedulingGated")
    for worker in (1, 0):
        namespace.kubectl("patch", "pod", namespace.pod_name(worker), '--patch={"spec": {"schedulingGates": null}}')
        if worker:
            namespace.kubectl("wait", "--for=condition=Ready", "pod", namespace.pod_name(1))
            wait_until(lambda: "cannot reach worker 0" in namespace.kubectl("logs", namespace.pod_name(1)))
    namespace.trains(generation=0, size=2)


def test_half_a_gang_does_not_linger_under_a_quota_and_starts_when_it_is_raised(namespace):
    namespace.kubectl("create", "quota", "team", "--hard=pods=2,requests.cpu=4,limits.memory=100Gi")
    namespace.claim()
    namespace.apply(puppet(workers=4))
    wait_until(lambda: "exceeded quota: team" in namespace.waiting_because("CreateRefused"))
    wait_until(lambda: not namespace.pods())
    namespace.kubectl("patch", "quota/team", '--patch={"spec": {"hard": {"pods": "4"}}}')
    namespace.trains(generation=0, size=4)


def test_the_startup_deadline_frees_the_other_workers_and_the_job_tries_again(namespace):
    """A variable from the pod's own label gives worker 1, and it alone, a volume that cannot be mounted."""
    namespace.claim()
    worker = {"name": "WORKER", "valueFrom": {"fieldRef": {"fieldPath": "metadata.labels['roundel.dev/worker']"}}}
    mount = {"name": "data", "mountPath": "/data", "subPathExpr": "data-$(WORKER)"}
    volume = {"name": "data", "persistentVolumeClaim": {"claimName": "data"}}
    namespace.claim(name="data")
    namespace.folder().chmod(0o777)
    (broken := namespace.folder("data") / "data-1").symlink_to("/")
    spec, pod = {"startupDeadlineSeconds": 10}, {"volumes": [volume]}
    namespace.apply(puppet(spec=spec, pod=pod, env=[worker], volumeMounts=[mount]))
    assert re.search(r"pod job-1-.* subPath", namespace.waiting_because("StartupDeadline"))
    wait_until(lambda: not namespace.pods())
    broken.unlink()
    namespace.edit(startupDeadlineSeconds=600)
    namespace.trains(generation=0, size=2)


def test_a_sidecar_that_never_exits_is_stopped_and_the_logs_stay(namespace):
    job = manifest(workers=1, command=["echo", "done"], pod={"terminationGracePeriodSeconds": 1})
    sidecar = {"name": "sidecar", "image": RUNTIME, "command": SLEEP, "securityContext": RESTRICTED}
    job["spec"]["template"]["spec"]["containers"].insert(0, sidecar)
    namespace.apply(job)
    namespace.reach("Succeeded")
    wait_until(lambda: namespace.pods()[0]["status"]["phase"] != "Running")
    assert (namespace.status()["phase"], namespace.logs()) == ("Succeeded", "[rank 0] done\n")


def test_a_job_that_cannot_start_says_why(namespace):
    namespace.apply(manifest(name="gpus", resources={"limits": {"nvidia.com/gpu": 8}}))
    namespace.apply(manifest(name="image", image="absent:1", imagePullPolicy="Never"))
    namespace.apply(manifest(name="claim", checkpoint={"claimName": "absent"}))
    namespace.apply(manifest(name="policy", securityContext={}))
    namespace.apply(manifest(name="typo", resorces={}))
    namespace.apply(
        manifest(
            name="volume",
            pod={"volumes": [{"name": "v", "configMap": {"name": "absent"}}]},
            volumeMounts=[{"name": "v", "mountPath": "/v"}],
        )
    )
    namespace.apply(manifest(name="good", command=["true"]))
    namespace.reach("Succeeded", "good")
    assert 'configmap "absent" not found' in namespace.waiting_because("FailedMount", "volume")
    assert "Insufficient nvidia.com/gpu" in namespace.waiting_because("Unschedulable", "gpus")
    assert "absent:1" in namespace.waiting_because("ErrImageNeverPull", "image")
    assert '"absent" not found' in namespace.waiting_because("Unschedulable", "claim")
    assert "violates PodSecurity" in namespace.waiting_because("CreateRefused", "policy")
    assert 'unknown field "spec.containers[0].resorces"' in namespace.reach("Failed", "typo")["lastFailure"]["message"]
    namespace.kubectl("label", "namespace", namespace.name, "pod-security.kubernetes.io/enforce-")
    namespace.wait(lambda status: status["conditions"][0]["reason"] != "CreateRefused", "policy")


def test_a_read_write_once_claim_that_two_nodes_want_is_named_with_the_fix(namespace):
    on_node_1 = {"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": ["node1"]}]}
    volume = {"capacity": {"storage": "10Gi"}, "accessModes": ["ReadWriteOnce"], "storageClassName": namespace.name}
    namespace.claim(name="backing")
    volume |= {
        "local": {"path": str(namespace.folder("backing"))},
        "nodeAffinity": {"required": {"nodeSelectorTerms": [on_node_1]}},
    }
    namespace.apply(
        {"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": namespace.name}, "spec": volume}
    )
    namespace.claim("ReadWriteOnce", storageClassName=namespace.name)
    namespace.apply(puppet(resources={"requests": {"cpu": "1100m"}}))
    assert "access to RankZeroOnly" in namespace.waiting_because("ClaimNotShared")


SIDECAR = {"name": "other", "image": RUNTIME}
BAD_JOBS = [
    (manifest(name="1job"), "must start with a letter"),
    (manifest(name="a.b"), "must start with a letter"),
    (manifest(name="n" * 64), "at most 63"),
    (manifest(workers=0), "greater than or equal to 1"),
    (manifest(workers=5000), "less than or equal to 4096"),
    (manifest(command=None), "needs a command"),
    (manifest(pod={"containers": [SIDECAR, SIDECAR]}), "name the one that trains"),
    (manifest(pod={"restartPolicy": "OnFailure"}), "must be Never"),
    (manifest(checkpoint={"subPath": "../other"}), "relative path"),
    (manifest(checkpoint={"subPath": "/other"}), "relative path"),
    (manifest(spec={"launch": "PerWorker", "gpuVisibility": "PerRank"}), "needs launch PerRank"),
    (manifest(spec={"failOnExitCodes": [0]}), "greater than or equal to 1"),
    (manifest(checkpoint={"access": "Some"}), "RankZeroWrites"),
    (manifest(checkpoint={"claim": "x"}), "unknown field"),
]


def test_the_api_server_and_the_model_refuse_the_same_jobs_in_the_same_words(namespace):
    for job, words in BAD_JOBS:
        with pytest.raises(Refused, match=words):
            namespace.apply(job)
        with pytest.raises(model.ManifestError, match=words):
            model.parse(json.dumps(job).encode())


def test_defaults_are_filled_in_and_an_edit_that_would_not_take_effect_is_refused(namespace):
    job = manifest(workers=None, processes=None, checkpoint={})
    namespace.apply(job)
    spec = namespace.get("dj", "job")["spec"]
    assert (spec["workers"], spec["checkpoint"]["access"]) == (1, "RankZeroWrites")
    namespace.apply(job)
    edited = copy.deepcopy(job)
    edited["spec"]["template"]["spec"]["containers"][0]["image"] = "other:1"
    with pytest.raises(Refused, match="template cannot change"):
        namespace.apply(edited)
    with pytest.raises(Refused, match="processesPerWorker cannot change"):
        namespace.kubectl("patch", "dj/job", "--type=merge", '--patch={"spec": {"processesPerWorker": 2}}')
