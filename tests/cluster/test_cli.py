"""The `roundel` command as a kubectl plugin, and ordinary scripts that know nothing of Roundel."""

import json
import re
import signal
import subprocess

import pytest

from tests.cluster.kube import CLUSTER, ROOT, RUNTIME, hack, manifest, prometheus
from tests.launch import wait_until

SCRIPT = """
import os, sys, time, roundel.telemetry, helper
rank, generation = os.environ["RANK"], os.environ["TORCHELASTIC_RESTART_COUNT"]
print(f"\\x1b[2J[bold]{generation} {helper.WORD} {sys.argv[1:]} {sorted(os.listdir())}", flush=True)
while not os.path.exists("/checkpoints/end"):
    roundel.telemetry.progress(10)
    time.sleep(0.02)
print("last words")
sys.exit(7 if rank == "3" else 0)
"""


def command(namespace, verb, *words):
    return [CLUSTER, "exec", "kubectl", "roundel", verb, "-n", namespace.name, *words]


def roundel(*words):
    return subprocess.run(command(*words), capture_output=True, text=True)


def test_submit_ships_code_follows_new_pods_and_exits_as_the_job_does(namespace, tmp_path):
    for name, text in {
        "train.py": SCRIPT,
        "helper.py": "WORD = 'shipped'",
        ".env": "",
        "a.log": "",
        ".gitignore": "*.log",
    }.items():
        (tmp_path / name).write_text(text)
    namespace.claim()
    options = [f"--image={RUNTIME}", f"--code={tmp_path}", "--workers=2", "--processes=2", "--claim=checkpoints"]
    options += ["--name=job", "--max-restarts=0", "--", "python", "-B", "train.py", "$$ 'a b'"]
    with subprocess.Popen(command(namespace, "submit", *options), stdout=subprocess.PIPE, text=True) as submit:
        try:
            first = [submit.stdout.readline() for _ in range(4)]
            line = """[bold]0 shipped ["$$ 'a b'"] ['helper.py', 'train.py']\n"""
            assert sorted(first) == [f"[rank {rank}] {line}" for rank in range(4)]
            assert roundel(namespace, "logs", "job", "--rank=2").stdout == f"[rank 2] {line}"
            assert "no rank 4" in roundel(namespace, "logs", "job", "--rank=4").stderr
            picture = roundel(namespace, "top", "job").stdout
            rates = [float(each) for each in re.findall(r"^ +\d +node\d +[\d,]+ +(\d+)", picture, re.M)]
            assert len(rates) == 4 and all(100 < each <= 520 for each in rates), picture

            refused = roundel(namespace, "submit", *options)
            assert refused.returncode == 2 and "already exists" in refused.stderr
            namespace.evict(1)
            wait_until(lambda: "[rank 3] [bold]1 " in submit.stdout.readline())
            (next(namespace.folder().iterdir()) / "end").touch()
            assert submit.stdout.read().count("] last words") == 4 and submit.wait() == 7
        finally:
            submit.send_signal(signal.SIGINT)
    assert len(roundel(namespace, "logs", "job", "--follow").stdout.split("] last words")) == 5
    assert len(namespace.get("secrets")["items"]) == 2  # The token, and the code.
    namespace.kubectl("delete", "dj/job")
    wait_until(lambda: not namespace.get("secrets")["items"])


def test_submit_takes_a_manifest_from_standard_input(namespace):
    job = json.dumps(manifest("print('hello')", workers=1))
    done = subprocess.run(command(namespace, "submit", "-f", "-"), input=job, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "[rank 0] hello\n") and "job: Succeeded" in done.stderr


@pytest.fixture(scope="module")
def trainers_image(cluster):
    hack("trainers")


@pytest.mark.usefixtures("trainers_image")
@pytest.mark.parametrize(
    ("name", "saved", "length", "steps"),
    [
        ("huggingface", "*/checkpoint-*/trainer_state.json", "--steps=900", 900),
        ("lightning", "*/*.ckpt", "--epochs=100", 2900),
        ("fsdp", "*/*/.metadata", "--steps=1500", 1500),
    ],
)
def test_an_ordinary_script_shows_its_throughput_is_killed_and_resumes(namespace, name, saved, length, steps):
    namespace.kubectl("apply", "-f", ROOT / "examples/fsdp/claim.yaml")
    options = (
        "-f",
        ROOT / "examples" / name / "job.yaml",
        "--detach",
        "--env=OMP_NUM_THREADS=1",
        "--",
        "python",
        f"examples/{name}/train.py",
        length,
    )
    assert roundel(namespace, "submit", *options).stdout == f"{name}\n"
    folder = namespace.folder("shared-checkpoints")
    wait_until(lambda: any(folder.glob(saved)), 150)
    wait_until(lambda: len(prometheus(f'rate(roundel_samples_total{{namespace="{namespace.name}"}}[5s]) > 0')) == 2)
    kill = "for p in /proc/[0-9]*; do grep -qz ^RANK=1 $p/environ && kill -9 ${p#/proc/}; done 2>/dev/null; true"
    namespace.kubectl("exec", namespace.pods(name)[1]["metadata"]["name"], "--", "sh", "-c", kill)
    status = namespace.wait(lambda status: status.get("phase") == "Succeeded", name, 200)
    logs = namespace.logs(name)
    assert status["restarts"] == 1 and status["samplesPerSecond"] > 0 and status["step"] == steps
    assert status["chargedRestarts"] == 0 < status["checkpoint"]["resumedFromStep"] and 0 < status["goodput"] < 1
    assert logs.count("resuming from /checkpoints/") == logs.count(f"finished at step {steps}\n") == 2
