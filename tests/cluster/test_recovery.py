import re

import pytest

from roundel.agent.inside import landlock
from tests.cluster.kube import PLAIN_TORCH, ROOT, manifest
from tests.launch import wait_until

_USER = {"runAsNonRoot": True, "runAsUser": 65532, "seccompProfile": {"type": "RuntimeDefault"}}
PLAIN = {"image": PLAIN_TORCH, "pod": {"securityContext": _USER}}
SMALL = {"resources": {"requests": {"cpu": "100m", "memory": "100Mi"}, "limits": {"memory": "1Gi"}}}


def test_killed_ranks_and_deleted_pods_end_with_an_unbroken_runs_weights(namespace):
    namespace.claim()
    script = (ROOT / "tests/recovery/chaos.py").read_text()
    namespace.apply(manifest(script, checkpoint={}, args=["2", "150", "0.2"], spec={"maxRestarts": 5}, **SMALL))
    for worker, how in [(1, ["--force", "--grace-period=0"]), (0, ["--grace-period=1"])]:
        restarts = max(1, namespace.status().get("restarts", 0)) if worker else namespace.status()["restarts"] - 1
        reached = namespace.status().get("step", 0)
        namespace.wait(lambda status: status.get("restarts", 0) > restarts and status.get("step", 0) > reached)  # noqa: B023
        namespace.kubectl("delete", "pod", namespace.pod_name(worker), "--wait=false", *how)
        namespace.wait(lambda status: status["restarts"] >= 4 - worker)  # noqa: B023
    namespace.reach("Succeeded")
    namespace.apply(manifest(script, name="unbroken", checkpoint={}, args=["0", "150"], **SMALL))
    namespace.reach("Succeeded", "unbroken")
    (digest,) = re.findall(r"digest (\w+)", namespace.logs("unbroken"))
    assert f"digest {digest}" in namespace.logs()


def test_a_resize_an_eviction_and_a_suspension_each_lose_no_step(namespace):
    script = """
        import os, time, torch, roundel.torch as rd
        rd.init()
        table = rd.ShardedEmbedding([10], 1, sharding="row", initializer=rd.initializers.Constant(0))
        optimizer = rd.optim.SparseSGD(table.parameters(), 1)
        checkpoints = rd.Checkpointer(table=table, every=10**6)
        for step in range(checkpoints.restore(), 10**6):
            assert abs(table.gather()[0] + step) < 0.01
            table.zero_grad()
            table(torch.zeros(1, 1, dtype=int)).sum().backward()
            optimizer.step()
            if rd.rank() == 0:
                print(step, rd.size(), os.environ["TORCHELASTIC_RESTART_COUNT"], file=open("/checkpoints/steps", "a"))
            time.sleep(0.1)
            checkpoints.step(step + 1)
    """
    namespace.claim()
    namespace.apply(manifest(script, checkpoint={"subPath": "run"}, spec={"maxRestarts": 0}, **SMALL))
    path = namespace.folder() / "run/steps"

    def done():
        return [tuple(map(int, line.split())) for line in path.read_text().splitlines()] if path.exists() else []

    def trains(size, generation):
        wait_until(lambda: sum(each[1:] == (size, generation) for each in done()) > 3, 120)

    trains(2, 0)
    assert namespace.pods()[0]["spec"]["terminationGracePeriodSeconds"] == 300
    for generation, size in [(1, 3), (2, 2)]:
        namespace.kubectl("scale", "dj/job", f"--replicas={size}")
        trains(size, generation)
    namespace.evict(0)
    trains(2, 3)
    namespace.edit(suspend=True)
    wait_until(lambda: not namespace.pods())
    stopped_at = len(done())
    namespace.edit(suspend=False)
    trains(2, 4)
    assert [step for step, *_ in done()] == list(range(len(done())))
    status = namespace.wait(lambda status: status["checkpoint"].get("resumedFromStep") == stopped_at)
    assert (status["checkpoint"]["lostSteps"], status["chargedRestarts"]) == (0, 0)


def test_status_says_how_many_steps_a_save_that_cannot_finish_has_lost(namespace):
    script = """
        import time, torch, roundel.torch as rd
        rd.init()
        checkpoints = rd.Checkpointer(model=torch.nn.Linear(1, 1))
        if not checkpoints.restore():
            for step in range(1, 8):
                rd.progress()
                checkpoints.save(step) if step == 4 else checkpoints.step(step)
        time.sleep(1000)
    """
    namespace.claim()
    namespace.apply(manifest(script, checkpoint={}, pod={"terminationGracePeriodSeconds": 3}, **SMALL))
    namespace.wait(lambda status: status.get("step") == 7)
    namespace.kubectl("delete", "pod", namespace.pod_name(0))
    status = namespace.wait(lambda status: status["checkpoint"].get("resumedFromStep") == 4)
    assert (status["checkpoint"]["lastStep"], status["checkpoint"]["lostSteps"]) == (4, 3)


@pytest.mark.parametrize("writer", [1, 2])
def test_a_refused_write_ends_the_job_at_once_with_the_fix(namespace, writer):
    if writer == 1 and landlock._version() < 2:
        pytest.skip("this kernel has no Landlock")
    script = f"""
        import os, tempfile, time, torch
        os.rename(tempfile.mkstemp()[1], tempfile.mkdtemp() + "/moved")
        if os.environ["RANK"] in ("0", "{writer}"):
            torch.save(1, "/checkpoints/" + os.environ["RANK"])
        time.sleep(100)
    """
    namespace.claim()
    namespace.apply(manifest(script, processes=2, checkpoint={}, **PLAIN))
    status = namespace.reach("Failed")
    assert (status["lastFailure"]["reason"], status["lastFailure"]["rank"]) == ("CheckpointWriteRefused", writer)
    assert status["restarts"] == 0 and "checkpoint.access: AllWrite" in status["conditions"][0]["message"]
    assert status["checkpoint"]["enforcedBy"] == ("Mounts" if landlock._version() < 2 else "MountsAndLandlock")


def test_a_plain_script_gets_throughput_a_named_stall_and_a_warm_restart(namespace):
    script = """
        import os, time, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
        optimizer = torch.optim.SGD(model.parameters())
        for step in range(20):
            if (step, dist.get_rank(), os.environ["TORCHELASTIC_RESTART_COUNT"]) == (10, 1, "0"):
                time.sleep(1000)
            model(torch.ones(1)).backward()
            optimizer.step()
            time.sleep(0.02)
        dist.destroy_process_group()
    """
    env = [{"name": "ROUNDEL_STALL_SECONDS", "value": "2"}]
    namespace.apply(manifest(script, **PLAIN, env=env, spec={"samplesPerStep": 64}))
    namespace.kubectl("wait", "--for=condition=Stalled", "dj/job", "--timeout=90s")
    status = namespace.status()
    assert "the other ranks wait for rank 1;" in status["conditions"][1]["message"]
    assert (status["phase"], status["step"], status["restarts"]) == ("Running", 10, 0)
    wait_until(lambda: namespace.logs().count("ready for a warm restart") == 2)
    namespace.edit(stallTimeoutSeconds=8)
    status = namespace.reach("Succeeded")
    assert (status["restarts"], status["lastFailure"]["reason"], status["lastFailure"]["rank"]) == (1, "Stalled", 1)
    assert status["samplesPerSecond"] == pytest.approx(64 * status["stepsPerSecond"], rel=0.05)
    assert namespace.logs().count("starting the ranks again, warm") == 2 and "Stalled" in namespace.events()
