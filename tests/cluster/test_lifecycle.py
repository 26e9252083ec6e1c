import copy
import json

import pytest

from roundel.job import manifest as model
from tests.cluster.kube import RUNTIME, Refused, inside, manifest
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
    namespace.apply(manifest(script, processes=2))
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


def test_a_rank_that_runs_out_of_memory_is_said_to_have(namespace):
    limits = {"requests": {"cpu": "100m"}, "limits": {"memory": "200Mi"}}
    namespace.apply(manifest("data = b'x' * (400 << 20)", workers=1, resources=limits))
    assert namespace.reach("Failed")["lastFailure"]["reason"] == "OOMKilled"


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


COUNTER = """
    import json, time, torch, roundel.torch as rd
    rd.init()
    checkpoints = rd.Checkpointer(model=torch.nn.Linear(1, 1))
    step = checkpoints.restore()
    checkpoints.save(step + 1)
    print(json.dumps({"resumed": step, "size": rd.size()}))
    while True:
        rd.barrier()
        time.sleep(0.1)
"""


def test_a_deleted_pod_or_a_new_size_restarts_the_job_from_its_checkpoint(namespace):
    def all_print(resumed, size):
        namespace.wait(lambda status: (status.get("phase"), status.get("gang")) == ("Running", resumed))
        wait_until(lambda: len(namespace.pods()) == size)
        wait_until(lambda: namespace.printed() == {rank: {"resumed": resumed, "size": size} for rank in range(size)})

    namespace.claim()
    namespace.apply(manifest(COUNTER, checkpoint={}))
    all_print(resumed=0, size=2)
    namespace.kubectl("delete", "pod", namespace.pods()[1]["metadata"]["name"], "--wait=false")
    all_print(resumed=1, size=2)
    namespace.kubectl("scale", "dj/job", "--replicas=3")
    all_print(resumed=2, size=3)
    status = namespace.status()
    assert (status["restarts"], status["workers"], status["lastFailure"]["reason"]) == (1, 3, "PodDeleted")


def test_a_job_ends_rightly_while_no_operator_runs(namespace):
    operator = ["kubectl", "--namespace=roundel"]
    namespace.apply(manifest(command=["sh", "-c", "until test -e /dev/shm/go; do sleep 0.1; done"]))
    namespace.reach("Running")
    inside(*operator, "scale", "deployment/roundel-operator", "--replicas=0")
    try:
        inside(*operator, "wait", "--for=delete", "pods", "--all")
        for pod in namespace.pods():
            namespace.kubectl(
                "exec", pod["metadata"]["name"], "--", "sh", "-c", "(sleep 0.5; touch /dev/shm/go) >&- 2>&- &"
            )
        wait_until(lambda: all(pod["status"]["phase"] == "Succeeded" for pod in namespace.pods()))
    finally:
        inside(*operator, "scale", "deployment/roundel-operator", "--replicas=1")
    assert namespace.reach("Succeeded")["restarts"] == 0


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
    assert "Insufficient nvidia.com/gpu" in namespace.waiting_because("Unschedulable", "gpus")
    assert "absent:1" in namespace.waiting_because("ErrImageNeverPull", "image")
    assert '"absent" not found' in namespace.waiting_because("Unschedulable", "claim")
    assert "violates PodSecurity" in namespace.waiting_because("CreateRefused", "policy")
    assert 'unknown field "spec.containers[0].resorces"' in namespace.reach("Failed", "typo")["lastFailure"]["message"]
    namespace.kubectl("label", "namespace", namespace.name, "pod-security.kubernetes.io/enforce-")
    namespace.wait(lambda status: status["conditions"][0]["reason"] != "CreateRefused", "policy")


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
