import asyncio
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from roundel.agent.protocol import Failure, Outcome, Progress
from roundel.job.model import DistributedJob
from roundel_operator.children import network, pod
from roundel_operator.plan.job import Observed, plan
from roundel_operator.plan.pods import Cause, Pod
from roundel_operator.work_queue import WorkQueue

NOW = datetime(2030, 1, 1, tzinfo=UTC)


def job(status=None, workers=2, trainer=None, **pod_spec):
    containers = [{"name": "main", "command": ["train"], **(trainer or {})}]
    return DistributedJob.model_validate(
        {
            "apiVersion": "roundel.dev/v1alpha1",
            "kind": "DistributedJob",
            "metadata": {"name": "job", "uid": "uid"},
            "spec": {"workers": workers, "template": {"spec": {"containers": containers, **pod_spec}}},
            "status": status.dump() if status else {},
        }
    )


def running(worker, gang=0, **changes):
    return Pod(
        **{
            "name": f"{gang}-{worker}",
            "uid": "",
            "gang": gang,
            "worker": worker,
            "node": "n",
            "started": True,
            **changes,
        }
    )


def ended(worker, reason):
    return running(worker, outcome=Outcome(Failure(reason, "", worker)))


def decide(status, pods, now=NOW, workers=2, progress=None):
    return plan(Observed(job(status, workers), pods, now, progress or Progress()), agent_image="agent")


RUNNING = decide(None, [running(0), running(1)]).status


@pytest.mark.parametrize(
    ("pods", "phase", "reason"),
    [
        ([ended(0, "Error"), running(1)], "Failed", "Error"),
        ([ended(0, "WorkerLost"), ended(1, "OOMKilled")], "Failed", "OOMKilled"),
        ([ended(0, "WorkerLost"), running(1)], "Restarting", "WorkerLost"),
        ([ended(0, "Error"), running(1, disruption=Cause("Preempted", ""))], "Restarting", "Preempted"),
        ([ended(0, "Error")], "Restarting", "PodDeleted"),
        ([running(1, outcome=Outcome(None))], "Succeeded", "Completed"),
    ],
)
def test_a_jobs_own_failure_ends_it_and_a_lost_pod_does_not(pods, phase, reason):
    status = decide(RUNNING, pods).status
    assert (status.phase, status.condition("Running").reason) == (phase, reason)


def test_a_pod_on_a_lost_node_holds_up_the_next_gang_only_until_it_should_have_gone():
    stuck = running(1, disruption=Cause("DeletionByTaintManager", ""), gone_by=NOW + timedelta(seconds=30))
    first = decide(RUNNING, [stuck])
    assert not first.create
    assert decide(first.status, [stuck], NOW + timedelta(seconds=41)).create == [0, 1]


def test_a_rate_that_is_no_longer_known_is_absent_and_the_step_stays():
    pods = [running(0), running(1)]
    status = decide(RUNNING, pods, progress=Progress(7, 0.12345, 1234.5)).status
    assert (status.step, status.steps_per_second, status.samples_per_second) == (7, 0.123, 1234)
    later = decide(status, pods).status.dump()
    assert later["step"] == 7 and "samplesPerSecond" not in later


events = st.tuples(st.sampled_from(["start", "start", "fail", "vanish", "resize", "pass", "crash"]), st.integers(0, 3))


@given(st.lists(events, max_size=30))
def test_any_history_runs_one_gang_at_a_time_settles_and_stays_finished(history):
    status, workers, now, pods = None, 2, NOW, {}
    calm = [("pass", 0), *(("start", index) for index in range(4))] * 4
    for event, index in [*history, *calm]:
        now += timedelta(seconds=5)
        chosen = sorted(pods)[index % len(pods)] if pods else None
        if event == "resize":
            workers = index + 1
        elif event in ("pass", "crash"):
            decided = decide(status, list(pods.values()), now, workers)
            assert not (status and status.finished) or decided.status == status
            status = decided.status
            if event == "pass":  # A crash comes between recording the plan and acting on it.
                for worker in decided.create:
                    assert (status.gang, worker) not in pods
                    assert all(each.gang == status.gang or each.outcome for each in pods.values())
                    pods[status.gang, worker] = running(worker, status.gang, started=False)
                for each in [*decided.delete, *decided.stop]:
                    del pods[each.gang, each.worker]
        elif chosen and event == "vanish":
            del pods[chosen]
        elif chosen:
            outcome = Outcome(Failure("Error", "", chosen[1])) if event == "fail" else pods[chosen].outcome
            pods[chosen] = replace(pods[chosen], started=True, outcome=outcome)
    assert (status.phase, len(pods)) in [("Running", workers), ("Failed", 0)]


def test_a_pod_keeps_what_its_template_says():
    mount = {"name": "mine", "mountPath": "/dev/shm"}
    trainer = {"args": ["--x"], "volumeMounts": [mount], "resources": {"limits": {"nvidia.com/gpu": 8}}, "future": 1}
    built = pod.build(job(RUNNING, trainer=trainer, serviceAccountName="mine"), worker=1, coordinator="10.0.0.1")
    (container,) = built["spec"]["containers"]
    assert (container["args"], container["future"]) == (["train", "--x"], 1)
    assert [each for each in container["volumeMounts"] if each["mountPath"] == "/dev/shm"] == [mount]
    assert '"processes":8' in container["env"][0]["value"]
    assert built["spec"]["automountServiceAccountToken"] and "securityContext" not in built["spec"]


def test_other_pods_are_admitted_only_on_the_control_metrics_and_declared_ports():
    own, others = network.network_policy(job(trainer={"ports": [{"containerPort": 6006}]}))["spec"]["ingress"]
    assert own == {"from": [{"podSelector": {"matchLabels": {"roundel.dev/job-uid": "uid"}}}]}
    assert [each["port"] for each in others["ports"]] == [29400, 29401, 6006]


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
