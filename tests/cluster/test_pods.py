"""What a rank finds in its pod."""

import pytest

from tests.cluster.kube import NO_PYTHON, ROOT, Refused, inside, manifest
from tests.launch import wait_until


def test_each_rank_sees_its_place_in_the_job(namespace):
    script = """
        import json, os, pathlib, sys
        pathlib.Path("/dev/shm", os.environ["RANK"]).write_bytes(bytes(128 << 20))
        secrets = os.path.exists("/var/run/secrets/kubernetes.io")
        print(json.dumps({**os.environ, "argv": sys.argv[1:], "credentials": secrets}))
    """
    env = [{"name": "GREETING", "value": "a 'b' $c"}, {"name": "my.setting", "value": "1"}]
    namespace.apply(manifest(script, processes=2, env=env, args=["$(GREETING)", ""]))
    namespace.reach("Succeeded")
    printed, leader = namespace.printed(), namespace.pods()[0]["status"]["podIP"]
    places = {
        rank: [seen[name] for name in ("RANK", "LOCAL_RANK", "GROUP_RANK", "WORLD_SIZE")]
        for rank, seen in printed.items()
    }
    assert places == {0: list("0004"), 1: list("1104"), 2: list("2014"), 3: list("3114")}
    for seen in printed.values():
        assert (seen["MASTER_ADDR"], seen["argv"], seen["my.setting"]) == (leader, ["a 'b' $c", ""], "1")
        assert not seen["credentials"]
        assert not [name for name in seen if name.startswith("ROUNDEL_AGENT")]


@pytest.mark.parametrize(("limit", "threads"), [("1", "1"), (2, "2")])
def test_threads_fit_the_pods_cpu_limit(namespace, limit, threads):
    resources = {"requests": {"cpu": "100m"}, "limits": {"cpu": limit}}
    namespace.apply(manifest(workers=1, command=["sh", "-c", "echo $OMP_NUM_THREADS"], resources=resources))
    namespace.reach("Succeeded")
    assert namespace.logs() == f"[rank 0] {threads}\n"


@pytest.mark.parametrize(
    ("access", "worker_1"),
    [
        ({}, {"write": "Read-only file system", "sees": True}),
        ({"access": "RankZeroOnly"}, {"write": "Read-only file system", "sees": False}),
        ({"access": "AllWrite"}, {"write": "ok", "sees": True}),
    ],
)
def test_worker_1_cannot_write_to_checkpoints_unless_all_may(namespace, access, worker_1):
    script = """
        import json, os, pathlib, torch.distributed as dist
        folder, write = pathlib.Path(os.environ["ROUNDEL_CHECKPOINT_DIR"]), "ok"
        assert str(folder) == "/checkpoints" and os.geteuid() != 0
        try:
            (folder / os.environ["RANK"]).write_text("x")
        except OSError as error:
            write = error.strerror
        dist.init_process_group("gloo")
        dist.barrier()
        print(json.dumps({"write": write, "sees": (folder / "0").exists()}))
        dist.destroy_process_group()
    """
    namespace.claim()
    namespace.apply(manifest(script, checkpoint=access))
    namespace.reach("Succeeded")
    assert namespace.printed() == {0: {"write": "ok", "sees": True}, 1: worker_1}


def test_a_checkpoint_folder_that_cannot_be_written_fails_the_job_before_it_trains(namespace):
    namespace.claim()
    # The volume's root looks right, so the kubelet leaves what is below it alone.
    inside("sh", "-ec", 'mkdir -m 755 "$0/theirs"; chgrp 65532 "$0"; chmod 2775 "$0"', namespace.folder())
    namespace.apply(manifest("print('training')", checkpoint={"subPath": "theirs"}))
    failure = namespace.reach("Failed")["lastFailure"]
    assert failure["reason"] == "CheckpointUnusable"
    assert "user 65532 cannot write /checkpoints: Permission denied" in failure["message"]
    wait_until(lambda: all(pod["status"]["phase"] == "Failed" for pod in namespace.pods()))
    assert "training" not in namespace.logs()


def test_the_files_on_a_jobs_other_claim_keep_their_group_and_mode(namespace):
    namespace.claim()
    namespace.claim(name="data")
    namespace.folder().chmod(0o777)
    (file := namespace.folder("data") / "part").touch(0o444)
    volume = {"name": "data", "persistentVolumeClaim": {"claimName": "data"}}
    mount = {"name": "data", "mountPath": "/data", "readOnly": True}
    namespace.apply(
        manifest(command=["cat", "/data/part"], checkpoint={}, pod={"volumes": [volume]}, volumeMounts=[mount])
    )
    namespace.reach("Succeeded")
    assert (file.stat().st_gid, file.stat().st_mode & 0o777) == (0, 0o444)


def test_an_image_with_neither_python_nor_a_shell_gets_a_clear_message(namespace):
    namespace.apply(manifest(workers=1, image=NO_PYTHON, command=["/pause"]))
    assert "needs Python 3.10 or newer" in namespace.reach("Failed")["lastFailure"]["message"]


def test_the_control_port_refuses_a_wrong_token(namespace):
    namespace.apply(manifest(workers=1, command=["sleep", "600"]))
    namespace.reach("Running")
    ask = "import sys, urllib.request as r; r.urlopen(r.Request(sys.argv[1], b'', {'Authorization': 'Bearer guess'}))"

    def answer():
        with pytest.raises(Refused) as raised:
            inside("python3", "-c", ask, f"http://{namespace.pods()[0]['status']['podIP']}:29400/record")
        return "HTTP Error" in str(raised.value) and str(raised.value)

    assert "HTTP Error 403" in wait_until(answer)


def test_ranks_follow_the_gpu_limit_and_may_each_see_one_gpu(namespace):
    for node in ("node1", "node2"):
        capacity = '--patch={"status": {"capacity": {"nvidia.com/gpu": "3"}}}'
        inside("kubectl", "patch", "node", node, "--subresource=status", capacity)
    script = "import json, os; print(json.dumps({'gpu': os.environ['CUDA_VISIBLE_DEVICES']}))"
    gpus = {"limits": {"nvidia.com/gpu": 3}}
    namespace.apply(manifest(script, processes=None, spec={"gpuVisibility": "PerRank"}, resources=gpus))
    namespace.reach("Succeeded")
    assert namespace.printed() == {rank: {"gpu": str(rank % 3)} for rank in range(6)}


def test_the_gpu_cluster_example_gives_valid_pods_of_8_ranks(namespace):
    namespace.kubectl("label", "namespace", namespace.name, "pod-security.kubernetes.io/enforce-")
    namespace.claim()
    namespace.kubectl("apply", "-f", ROOT / "examples/gpu-cluster/job.yaml")
    assert "Insufficient" in namespace.waiting_because("Unschedulable", "pretrain")
    assert ['"processes":8' in str(pod) for pod in namespace.pods("pretrain")] == [True] * 4


def test_ranks_on_the_nodes_own_network_find_each_other(namespace):
    script = """
        import json, os, torch, roundel.torch as rd
        rd.init()
        total = rd.allreduce(torch.ones(10**6), op=rd.Sum)[0].item()
        print(json.dumps({"master": os.environ["MASTER_ADDR"], "sum": total}))
    """
    namespace.kubectl("label", "namespace", namespace.name, "pod-security.kubernetes.io/enforce-")
    namespace.apply(manifest(script, pod={"hostNetwork": True, "affinity": {}}))
    namespace.reach("Succeeded")
    assert namespace.printed() == {
        rank: {"master": namespace.pods()[0]["status"]["hostIP"], "sum": 2} for rank in (0, 1)
    }
