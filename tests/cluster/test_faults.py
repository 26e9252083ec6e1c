import contextlib
import itertools
import re

import pytest

from tests.cluster.kube import Operator, hack, inside, manifest, puppet
from tests.launch import wait_until

SMALL = {"requests": {"cpu": "100m"}, "limits": {"memory": "100Mi"}}


def test_a_script_that_always_fails_is_restarted_exactly_as_often_as_allowed(namespace):
    cases = {
        "exits": (["sh", "-c", "test $RANK = 1 && exit 1; sleep 600"], "Error"),
        "killed": (["sh", "-c", "test $RANK = 1 && kill -KILL $$$$; sleep 600"], "Killed"),
        "rank-oom": (
            ["python", "-c", "import os, time; b'x' * (int(os.environ['RANK']) << 28); time.sleep(600)"],
            "OOMKilled",
        ),
        # The agent is the largest process, so the kernel picks it.
        "agent-oom": (["sh", "-c", "head -c 1G /dev/zero >/dev/shm/bloat"], "OOMKilled"),
    }
    for name, (command, _) in cases.items():
        workers = 1 if name == "agent-oom" else 2
        namespace.apply(manifest(name=name, workers=workers, command=command, resources=SMALL, spec={"maxRestarts": 2}))
    for name, (_, reason) in cases.items():
        status = namespace.reach("Failed", name)
        assert (status["restarts"], status["chargedRestarts"], status["lastFailure"]["reason"]) == (2, 2, reason), name
        wait_until(lambda name=name: {pod["status"]["phase"] for pod in namespace.pods(name)} == {"Failed"})
    assert "rank 1 failed first" in namespace.logs("exits")


def test_a_failing_probe_and_a_failing_init_container_are_the_jobs_own_failures(namespace):
    probe = {"tcpSocket": {"port": 8000}, "periodSeconds": 1, "failureThreshold": 2}
    namespace.apply(
        manifest(name="probe", workers=1, command=["sleep", "600"], livenessProbe=probe, spec={"maxRestarts": 1})
    )
    fetch = manifest(command=["sh", "-c", "echo no bucket; exit 3"])["spec"]["template"]["spec"]["containers"][0]
    namespace.apply(manifest(name="init", pod={"initContainers": [fetch | {"name": "fetch"}]}, spec={"maxRestarts": 1}))
    for name, words in [("probe", "see the probes"), ("init", "init container fetch: no bucket")]:
        status = namespace.reach("Failed", name)
        assert status["chargedRestarts"] == 1 and words in status["lastFailure"]["message"]


def test_a_pod_that_its_kubelet_turns_away_is_tried_again_for_free(namespace):
    job = manifest(workers=1, pod={"nodeName": "node1"}, resources={"requests": {"cpu": 64}}, spec={"maxRestarts": 0})
    namespace.apply(job)
    namespace.waiting_because("OutOfcpu")
    first = namespace.uids()
    namespace.wait(lambda status: namespace.uids() not in ([], first))
    assert (namespace.status()["phase"], namespace.status()["chargedRestarts"]) == ("Pending", 0)


def test_an_exit_code_can_end_the_job_at_once(namespace):
    namespace.start(puppet(spec={"failOnExitCodes": [3]}))
    namespace.tell("fail-1-0")
    status = namespace.reach("Failed")
    assert (status["restarts"], status["lastFailure"]["exitCode"]) == (0, 3)


def test_a_pod_that_fails_first_twice_running_moves_to_another_node(namespace):
    namespace.start(puppet(pod={"affinity": {}}))
    before, bad_node = namespace.uids(), namespace.pods()[1]["spec"]["nodeName"]
    namespace.tell("fail-1-0")
    assert namespace.trains(generation=1, size=2)["lastFailure"]["node"] == bad_node
    assert namespace.uids() == before and "Error" in namespace.events()
    namespace.tell("fail-1-1")
    assert namespace.trains(generation=2, size=2)["chargedRestarts"] == 2
    wait_until(lambda: len(namespace.pods()) == 2)
    assert namespace.uids()[0] == before[0] and namespace.pods()[1]["spec"]["nodeName"] != bad_node


def test_an_evicted_worker_is_replaced_for_free_while_the_other_keeps_its_pod(namespace):
    namespace.start(puppet(spec={"maxRestarts": 0}))
    for generation, worker in [(1, 1), (2, 0)]:
        before = namespace.uids()
        namespace.evict(worker)
        status = namespace.trains(generation=generation, size=2)
        assert (status["chargedRestarts"], status["lastFailure"]["reason"]) == (0, "EvictionByEvictionAPI")
        wait_until(lambda: len(namespace.pods()) == 2)
        assert [old == new for old, new in zip(before, namespace.uids(), strict=True)] == [worker != 0, worker != 1]


def test_an_oom_kill_that_takes_worker_0s_agent_is_named_and_charged_once(namespace):
    namespace.start(puppet(resources=SMALL))
    survivor = namespace.uids()[1]
    namespace.tell("bloat-0-0")
    status = namespace.trains(generation=1, size=2)
    assert (status["chargedRestarts"], status["lastFailure"]["reason"]) == (1, "OOMKilled")
    assert survivor in namespace.uids()


@pytest.mark.parametrize("worker", [0, 1])
def test_a_worker_that_has_finished_is_not_run_again_when_its_pod_is_deleted(namespace, worker):
    namespace.start(puppet())
    namespace.tell(f"finish-{worker}")
    wait_until(lambda: "finished" in namespace.logs())
    namespace.wait(lambda status: worker or status["memory"]["ledger"]["leaderCompleted"])
    namespace.kubectl("delete", "pod", namespace.pod_name(worker))
    wait_until(lambda: [pod["status"]["phase"] for pod in namespace.pods()] == ["Running"] * 2)
    namespace.tell("finish")
    assert namespace.reach("Succeeded")["restarts"] == 0
    assert namespace.kubectl("logs", namespace.pod_name(worker)) == ""


def node_of(namespace, worker):
    return namespace.pods()[worker]["spec"]["nodeName"].removeprefix("node")


def test_a_job_resumes_on_another_node_when_worker_0s_is_switched_off(namespace, operator):
    impatient = {
        "key": "node.kubernetes.io/unreachable",
        "operator": "Exists",
        "effect": "NoExecute",
        "tolerationSeconds": 0,
    }
    namespace.start(puppet(spec={"maxRestarts": 0}, pod={"tolerations": [impatient]}))
    node, (lost, survivor) = node_of(namespace, 0), namespace.uids()
    hack("node-stop", node)
    try:
        status = namespace.trains(generation=1, size=2)
        assert (status["chargedRestarts"], status["lastFailure"]["node"]) == (0, f"node{node}")
        assert survivor in namespace.uids() and lost in [pod["metadata"]["uid"] for pod in namespace.pods()]
    finally:
        hack("node-start", node)
    wait_until(lambda: len(namespace.pods()) == 2)
    namespace.tell("finish")
    assert namespace.reach("Succeeded")["restarts"] == 1


def test_a_node_that_reboots_costs_no_restart_of_the_budget(namespace, operator):
    namespace.start(puppet(spec={"maxRestarts": 0}))
    node = node_of(namespace, 1)
    hack("node-stop", node)
    hack("node-start", node)
    assert "node restarted" in namespace.trains(generation=1, size=2)["lastFailure"]["message"]


def test_a_pod_that_still_runs_after_it_was_replaced_is_sent_away(namespace):
    """Its kubelet is frozen, so it knows nothing of having been deleted."""
    namespace.start(puppet())
    node, old = node_of(namespace, 1), namespace.pods()[1]
    container = old["status"]["containerStatuses"][0]["containerID"].removeprefix("containerd://")
    inside("kubectl", "cordon", f"node{node}")
    hack("node-exec", node, "pkill", "-STOP", "--exact", "kubelet")
    try:
        namespace.kubectl("delete", "pod", old["metadata"]["name"], "--force")
        namespace.trains(generation=1, size=2)
        tasks = ["node-exec", node, "ctr", "--namespace=k8s.io", "tasks", "list"]
        wait_until(lambda: not re.search(f"{container}.*RUNNING", hack(*tasks)))
    finally:
        hack("node-exec", node, "pkill", "-CONT", "--exact", "kubelet")
        inside("kubectl", "uncordon", f"node{node}")
    namespace.tell("finish")
    assert namespace.reach("Succeeded")["restarts"] == 1


def test_workers_that_cannot_reach_each_other_say_so_with_the_address(namespace):
    block = "FORWARD --source 10.244.0.0/16 --protocol tcp --dport 29400 --jump DROP"
    allowed = [pod["status"]["podIP"] for pod in Operator().get("pods")["items"]]
    rules = [block, *(f"FORWARD --source {address} --jump ACCEPT" for address in allowed)]
    with contextlib.ExitStack() as stack:
        for node, rule in itertools.product("12", rules):
            hack("node-exec", node, "iptables", "--table=mangle", "--insert", *rule.split())
            stack.callback(hack, "node-exec", node, "iptables", "--table=mangle", "--delete", *rule.split())
        namespace.claim()
        namespace.apply(puppet())
        message = namespace.waiting_because("WorkersCutOff")
        assert all(pod["status"]["podIP"] in message for pod in namespace.pods())
    namespace.trains(generation=0, size=2)


def test_killing_the_leader_during_a_start_a_restart_and_a_resize_loses_nothing(namespace, operator):
    namespace.claim()
    steps = [
        (lambda: namespace.apply(puppet()), 2),
        (lambda: namespace.evict(0), 2),
        (lambda: namespace.kubectl("scale", "dj/job", "--replicas=3"), 3),
    ]
    for generation, (begin, size) in enumerate(steps):
        begin()
        killed = operator.kill_leader()
        assert namespace.trains(generation=generation, size=size)["chargedRestarts"] == 0
        wait_until(lambda size=size: len(namespace.pods()) == size)
        assert operator.leader()["metadata"]["name"] != killed


def test_a_job_restarts_and_ends_rightly_while_no_operator_runs(namespace, operator):
    namespace.start(puppet())
    operator.stop()
    namespace.tell("fail-1-0")
    wait_until(lambda: [each["generation"] for each in namespace.printed().values()] == [1, 1])
    namespace.tell("finish")
    wait_until(lambda: all(pod["status"]["phase"] == "Succeeded" for pod in namespace.pods()))
    operator.start()
    status = namespace.reach("Succeeded")
    assert (status["restarts"], status["chargedRestarts"]) == (1, 1)
