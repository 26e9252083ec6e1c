import re

import pytest

from tests.cluster.kube import PLAIN_TORCH, ROOT, hack, manifest, prometheus
from tests.launch import wait_until


def auc(logs):
    return float(re.search(r"AUC ([\d.]+)", logs)[1])


def test_the_example_trains_on_two_nodes_and_prometheus_sees_it(namespace):
    namespace.kubectl("apply", "-f", ROOT / "examples/dlrm/claim.yaml", "-f", ROOT / "examples/dlrm/job.yaml")
    namespace.kubectl("wait", "--for=condition=Succeeded", "dj/dlrm", "--timeout=240s")
    status = namespace.status("dlrm")
    assert (status["step"], status["checkpoint"]["lastStep"], status["restarts"]) == (400, 400, 0)
    assert status["samplesPerSecond"] == pytest.approx(2048 * status["stepsPerSecond"], rel=0.05)
    assert {pod["spec"]["nodeName"] for pod in namespace.pods("dlrm")} == {"node1", "node2"}
    assert auc(namespace.logs("dlrm")) > 0.78
    scraped = prometheus(
        f'max_over_time(roundel_samples_total{{namespace="{namespace.name}", distributedjob="dlrm"}}[1h])'
    )
    assert sorted(series["metric"]["rank"] for series in scraped) == ["0", "1", "2", "3"]
    assert all(0 < float(series["value"][1]) <= 400 * 512 for series in scraped)


def test_a_second_job_with_the_same_sub_path_resumes_on_another_number_of_ranks(namespace):
    namespace.claim("ReadWriteOnce")
    shared = {"access": "RankZeroOnly", "subPath": "runs/one"}
    for name, workers, processes, steps in [("first", 2, 2, 25), ("second", 3, 1, 50)]:
        args = ["--steps", str(steps)]
        namespace.apply(manifest(name=name, workers=workers, processes=processes, checkpoint=shared, args=args))
        status = namespace.reach("Succeeded", name)
    assert status["checkpoint"] == {"folder": "runs/one", "lastStep": 50, "resumedFromStep": 25}
    assert status["step"] == 50
    assert "on 3 ranks; resuming at step 25" in namespace.logs("second")

    namespace.apply(manifest(name="unbroken", workers=1, checkpoint={}, args=["--steps", "50"]))
    assert "resumedFromStep" not in namespace.reach("Succeeded", "unbroken")["checkpoint"]
    assert auc(namespace.logs("second")) == pytest.approx(auc(namespace.logs("unbroken")), abs=0.002)


def test_an_unchanged_ddp_script_runs_in_an_image_with_no_roundel(namespace):
    script = """
        import importlib.util, json, torch, torch.distributed as dist
        assert importlib.util.find_spec("roundel") is None
        dist.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
        model(torch.tensor([[float(dist.get_rank())]])).backward()
        print(json.dumps({"gradient": model.module.weight.grad.item()}))
        del model
        dist.destroy_process_group()
    """
    job = manifest(script, processes=2, image=PLAIN_TORCH)
    job["spec"]["template"]["spec"]["securityContext"]["runAsUser"] = 1000  # Like most images, this one runs as root.
    namespace.apply(job)
    status = namespace.reach("Succeeded")
    assert namespace.printed() == {rank: {"gradient": 1.5} for rank in range(4)}
    assert not {"step", "stepsPerSecond", "samplesPerSecond"} & status.keys()


def test_status_shows_live_progress(namespace):
    script = """
        import time, roundel.telemetry
        while True:
            roundel.telemetry.progress(samples=10, loss=0.25)
            time.sleep(0.01)
    """
    namespace.apply(manifest(script))
    status = namespace.wait(lambda status: "samplesPerSecond" in status)
    assert status["samplesPerSecond"] == pytest.approx(20 * status["stepsPerSecond"], rel=0.3)
    assert re.search(r"job +Running +2 +\d+ +\d+", namespace.kubectl("get", "dj"))
    losses = f'roundel_loss{{namespace="{namespace.name}"}} == 0.25'
    wait_until(lambda: len(prometheus(losses)) == 2)


def test_torchrun_launched_once_in_each_pod_forms_one_job(namespace):
    setup = """cat >/dev/shm/train.py <<'END'
import os, torch, roundel.torch as rd
rd.init()
os.write(1, f"$(HOME) $$ {rd.allreduce(torch.tensor(rd.rank()), op=rd.Sum)}\\n".encode())
END"""
    spec = {"launch": "PerWorker", "setup": setup}
    namespace.apply(manifest(processes=2, spec=spec, command=["bash", "-c", "torchrun /dev/shm/train.py"]))
    namespace.apply(manifest(name="multiplied", processes=2, command=["torchrun", "train.py"]))
    namespace.reach("Succeeded")
    assert sorted(re.findall(r"\[worker (.)\] \$\(HOME\) \$\$ 6", namespace.logs())) == list("0011")
    status = namespace.reach("Failed", "multiplied")
    assert status["restarts"] == 0 and "set spec.launch to PerWorker" in status["lastFailure"]["message"]


@pytest.fixture(scope="module")
def horovod_image(cluster):
    hack("horovod")


@pytest.mark.usefixtures("horovod_image")
@pytest.mark.parametrize(("name", "size", "ending"), [("horovod", 4, ", spread 0.0"), ("tensorflow", 2, "")])
def test_the_real_library_trains_with_no_launcher(namespace, name, size, ending):
    namespace.kubectl("apply", "-f", ROOT / "examples" / name / "job.yaml")
    assert namespace.reach("Succeeded", name)["restarts"] == 0
    lines = re.findall(r"\[rank .\] (rank . of.*)", namespace.logs(name))
    assert sorted(lines) == [f"rank {rank} of {size}: error 0.0000{ending}" for rank in range(size)]


@pytest.fixture(scope="module")
def tensorflow_image(cluster):
    hack("tensorflow")


@pytest.mark.usefixtures("tensorflow_image")
def test_tensorflow_and_keras_jobs_train_and_their_throughput_reaches_prometheus(namespace):
    manifests = ["dlrm/claim.yaml", "dlrm/job-tensorflow.yaml", "digits/job-keras.yaml"]
    namespace.kubectl("apply", *(f"--filename={ROOT / 'examples' / each}" for each in manifests))
    namespace.kubectl("wait", "--for=condition=Succeeded", "dj/dlrm-tensorflow", "dj/digits-keras", "--timeout=240s")
    status = namespace.status("dlrm-tensorflow")
    assert (status["step"], status["checkpoint"]["lastStep"], status["restarts"]) == (400, 400, 0)
    assert status["samplesPerSecond"] == pytest.approx(2048 * status["stepsPerSecond"], rel=0.05)
    assert auc(namespace.logs("dlrm-tensorflow")) > 0.78
    assert namespace.status("digits-keras")["step"] == 10 * 45
    scraped = prometheus(
        f'max_over_time(roundel_samples_total{{namespace="{namespace.name}", distributedjob="dlrm-tensorflow"}}[1h])'
    )
    assert sorted(series["metric"]["rank"] for series in scraped) == ["0", "1"]
    assert all(0 < float(series["value"][1]) <= 400 * 1024 for series in scraped)
