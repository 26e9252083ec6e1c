"""`roundel run`, and through it the agent, as a user runs it."""

import contextlib
import itertools
import json
import os
import re
import signal
import subprocess
import sys
import textwrap
import urllib.request
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.launch import wait_until

ROOT = Path(__file__).parents[2]
ROUNDEL = Path(sys.executable).with_name("roundel")


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TMPDIR", str(tmp_path))


def python(script, workers=2, processes=2):
    return ["--workers", str(workers), "--processes", str(processes), "--", "python", "-c", textwrap.dedent(script)]


def run(*words, cwd=None):
    return subprocess.run([ROUNDEL, "run", *words], cwd=cwd, capture_output=True, text=True, errors="replace")


@pytest.fixture
def start():
    started = []

    def start(*words):
        started.append(
            subprocess.Popen([ROUNDEL, "run", *words], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
        )
        return started[-1]

    yield start
    for process in started:
        process.terminate()
        process.communicate()


def printed(output):
    return {int(rank): json.loads(text) for rank, text in re.findall(r"^\[rank (\d+)\] (.*)", output, re.M)}


def is_gone(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].startswith("Z")
    except (FileNotFoundError, ProcessLookupError):
        return True


def test_each_rank_gets_torchruns_horovods_and_tensorflows_variables():
    done = run(*python("import json, os; print(json.dumps(dict(os.environ)))", workers=2, processes=3))
    assert done.returncode == 0, done.stderr
    seen = printed(done.stdout)
    for rank, worker, local_rank in [(0, 0, 0), (1, 0, 1), (2, 0, 2), (3, 1, 0), (4, 1, 1), (5, 1, 2)]:
        expected = {
            "RANK": rank,
            "LOCAL_RANK": local_rank,
            "GROUP_RANK": worker,
            "WORLD_SIZE": 6,
            "LOCAL_WORLD_SIZE": 3,
        }
        expected |= {"HOROVOD_RANK": rank, "HOROVOD_LOCAL_RANK": local_rank, "HOROVOD_CROSS_RANK": worker}
        assert {name: int(seen[rank][name]) for name in expected} == expected
        tensorflow = json.loads(seen[rank]["TF_CONFIG"])
        assert (tensorflow["task"]["index"], len(set(tensorflow["cluster"]["worker"]))) == (rank, 6)
    assert len({(each["MASTER_ADDR"], each["MASTER_PORT"], each["TORCHELASTIC_RUN_ID"]) for each in seen.values()}) == 1
    assert not list(Path().iterdir())  # Nothing was saved, so no folder is left.


def test_ranks_can_meet_at_horovods_rendezvous():
    script = """
        import http.client, os
        host, port = (os.environ[f"HOROVOD_GLOO_RENDEZVOUS_{part}"] for part in ("ADDR", "PORT"))
        server = http.client.HTTPConnection(host, port)
        def ask(*request):
            server.request(*request)
            answer = server.getresponse()
            return answer.status, answer.read()
        rank = int(os.environ["HOROVOD_RANK"])
        assert ask("GET", f"/global/{rank}") == (404, b"")
        assert ask("PUT", f"/global/{rank}", bytes([rank, 255]))[0] == 200
        while ask("GET", f"/global/{1 - rank}") != (200, bytes([1 - rank, 255])):
            pass
    """
    assert run(*python(script, processes=1)).returncode == 0


def test_lines_stay_whole_and_carry_their_rank():
    script = r"""
        import os
        mark = os.environ["RANK"].encode()
        for _ in range(500):
            for _ in range(10):
                os.write(1, mark * 30)
            os.write(1, b"\n")
        os.write(2, b"10%\r20%\r\n\xff no newline")
    """
    done = run(*python(script))
    assert sorted(done.stdout.splitlines()) == [
        f"[rank {rank}] {str(rank) * 300}" for rank in range(4) for _ in range(500)
    ]
    assert re.findall(r"\[rank 3\] (.*)", done.stderr) == ["10%", "20%", "\ufffd no newline"]


@pytest.mark.parametrize(
    ("teardown", "knows", "lag"),
    [("os._exit(1)", False, 0), ("time.sleep(600)", True, 0), ("time.sleep(600)", True, 3)],
)
def test_the_rank_that_raised_first_is_blamed_even_if_it_exits_last(teardown, knows, lag):
    script = f"""
        import atexit, os, pathlib, time, roundel.telemetry
        def wait_for(text):
            while text not in pathlib.Path("log").read_text():
                time.sleep(0.01)
        def linger():
            wait_for("an effect")
            {teardown}
        if os.environ["RANK"] == "1":
            atexit.register(linger)
            raise ValueError("the cause")
        wait_for("the cause")
        time.sleep({lag})  # As on a busy node.
        if {knows}:
            roundel.telemetry.note_peer_lost()
        raise ConnectionError("an effect")
    """
    with Path("log").open("w") as log:
        assert subprocess.run([ROUNDEL, "run", *python(script, workers=1)], stderr=log).returncode == 1
    assert re.search(r"failed: rank 1 failed first.*: ValueError: the cause$", Path("log").read_text())


HANDLED = "echo 'Traceback (most recent call last):' >&2 && touch handled && exec sleep 600"


@pytest.mark.parametrize(
    ("command", "code", "words"),
    [
        (["sh", "-c", "test $RANK = 1 && exit 42; sleep 600"], 42, "rank 1 failed first, with exit code 42"),
        (["sh", "-c", "test $RANK = 1 && kill -KILL $$; sleep 600"], 137, "killed by signal 9"),
        (["sh", "-c", "test $(RANK) = 1 || sleep 600; echo warning >&2; sleep 0.1; echo fatal; exit 2"], 2, "2: fatal"),
        (["sh", "-c", f"test $RANK = 0 && {HANDLED}; until test -e handled; do :; done; exit 4"], 4, "rank 1 failed"),
        (["no-such-program"], 127, "cannot run 'no-such-program': No such file"),
        (["sh", "-c", r"printf '\033[31mred\033]0;x\007' >&2; exit 1"], 1, "exit code 1: red]0;x"),
    ],
)
def test_a_failure_stops_every_rank_and_gives_its_exit_code(command, code, words):
    done = run("--workers", "2", "--", *command)
    assert done.returncode == code
    assert words in done.stderr.splitlines()[-1]


def test_a_script_that_exits_0_on_sigterm_has_time_to_finish_and_has_not_succeeded(start):
    Path("train.py").write_text(
        "import signal, sys, time\n"
        "signal.signal(signal.SIGTERM, lambda *_: (time.sleep(0.5), print('saved'), sys.exit(0)))\n"
        "print('ready')\ntime.sleep(600)\n"
    )
    process = start("--workers", "2", "--", "sh", "-c", "python train.py; true")
    assert all("ready" in process.stdout.readline() for _ in range(2))
    process.terminate()
    output, errors = process.communicate()
    assert (process.returncode, output.count("saved")) == (143, 2)
    assert "told to stop" in errors


@pytest.mark.parametrize("victim", ["roundel", "agent 0", "agent 1"])
def test_no_process_outlives_a_killed_run(victim, start):
    script = "import os, time; print([os.getpid(), os.getppid()]); time.sleep(600)"
    process = start(*python(script, processes=1))
    pids = printed(process.stdout.readline() + process.stdout.readline())
    os.kill({"roundel": process.pid, "agent 0": pids[0][1], "agent 1": pids[1][1]}[victim], signal.SIGKILL)
    assert process.wait() != 0
    wait_until(lambda: all(is_gone(pid) for pair in pids.values() for pid in pair))


def test_a_child_that_a_rank_leaves_behind_neither_holds_up_the_job_nor_survives_it():
    done = run("--", "sh", "-c", "setsid sleep 600 & echo $!")
    assert done.returncode == 0
    wait_until(lambda: is_gone(printed(done.stdout)[0]))


def listening(pid):
    """The local addresses and ports, in the kernel's hexadecimal, on which a process listens."""
    sockets = {str(link.readlink()) for link in Path(f"/proc/{pid}/fd").iterdir() if link.exists()}
    rows = [
        line.split() for table in ("tcp", "tcp6") for line in Path(f"/proc/net/{table}").read_text().splitlines()[1:]
    ]
    return [row[1].split(":") for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in sockets]


def test_a_local_run_exports_metrics_and_listens_on_loopback_only(start):
    script = """
        import os, time, torch, roundel.torch as rd
        rd.init()
        for _ in range(5):
            rd.progress(samples=8, loss=torch.tensor(0.5, requires_grad=True))
        print([os.getpid(), os.getppid()])
        time.sleep(600)
    """
    process = start(*python(script, processes=1))
    pids = printed(process.stdout.readline() + process.stdout.readline())
    with urllib.request.urlopen(re.search(r"http://\S+", process.stderr.readline())[0]) as response:
        samples = [
            each for family in text_string_to_metric_families(response.read().decode()) for each in family.samples
        ]
    assert all(each.labels["rank"] == "0" and each.labels["distributedjob"] == "python" for each in samples)
    values = {each.name: each.value for each in samples}
    expected = {
        "roundel_steps_total": 5,
        "roundel_samples_total": 40,
        "roundel_loss": 0.5,
        "roundel_step_seconds_count": 4,
    }
    assert {name: values[name] for name in expected} == expected
    assert {address for pair in pids.values() for pid in pair for address, _ in listening(pid)} == {"0100007F"}


FLAKY = """
    import json, os, subprocess, sys, time, roundel.telemetry
    generation = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    stray = subprocess.Popen(["sleep", "600"], start_new_session=True).pid
    print(json.dumps([generation, os.environ["MASTER_PORT"], stray]))
    if generation in {saves}:
        roundel.telemetry.note_saved(generation)
    if generation < 4:
        sys.exit(7) if os.environ["RANK"] == "1" else time.sleep(600)
"""


@pytest.mark.parametrize(("saves", "generations", "code"), [("[]", 3, 7), ("[2]", 5, 0)])
def test_ranks_restart_in_place_as_often_as_allowed_since_the_last_checkpoint(saves, generations, code):
    done = run("--max-restarts", "2", *python(FLAKY.format(saves=saves), processes=1))
    starts = [json.loads(text) for text in re.findall(r"^\[rank 0\] (.*)", done.stdout, re.M)]
    assert (done.returncode, [each[0] for each in starts]) == (code, list(range(generations)))
    assert all(before[1] != after[1] for before, after in itertools.pairwise(starts))
    assert all(is_gone(each[2]) for each in starts)


def write_job(command, **spec):
    template = {"spec": {"containers": [{"name": "trainer", "command": command}]}}
    job = {"apiVersion": "roundel.dev/v1alpha1", "kind": "DistributedJob", "metadata": {"name": "job"}}
    Path("job.json").write_text(json.dumps(job | {"spec": {"workers": 2, "template": template, **spec}}))
    return "job.json"


def test_setup_runs_once_in_each_worker_and_some_exit_codes_end_the_job_at_once():
    command = ["sh", "-c", "cat ready; test $RANK = 3 || sleep 600; exit $((5 + TORCHELASTIC_RESTART_COUNT))"]
    done = run(write_job(command, setup="echo ready | tee -a ready", processesPerWorker=2, failOnExitCodes=[6]))
    assert (done.returncode, done.stdout.count("[setup] ready"), done.stdout.count("[rank 3] ready")) == (6, 2, 4)
    done = run(write_job(["true"], setup="echo no index >&2; false; true"))
    assert (done.returncode, done.stderr.splitlines()[-1].endswith("exit code 1: no index")) == (1, True)


def test_torchrun_spans_the_workers_when_it_is_launched_once_in_each_and_is_refused_otherwise():
    Path("train.py").write_text(
        "import torch, roundel.torch as rd\nrd.init()\nrd.progress(1)\n"
        "print(f'{rd.rank()} of {rd.allreduce(torch.tensor(1), op=rd.Sum)}\\n', end='')\n"
    )
    Path("train.sh").write_text("cd . && torchrun train.py\n")
    done = run(write_job(["torchrun", "--nnodes=$(NNODES)", "train.py"], launch="PerWorker"))
    assert sorted(done.stdout.splitlines()) == ["[worker 0] 0 of 2", "[worker 1] 1 of 2"], done.stderr
    assert "succeeded at step 1" in done.stderr
    done = run(write_job(["bash", "train.sh"]))
    assert (done.returncode, done.stdout) == (1, "")
    assert "set spec.launch to PerWorker" in done.stderr and "restart" not in done.stderr


MANIFEST = """
kind: PersistentVolumeClaim
---
apiVersion: roundel.dev/v1alpha1
kind: DistributedJob
metadata: {name: café}
spec:
  workers: 2
  checkpoint: {claimName: checkpoints, subPath: kept}
  template:
    spec:
      containers:
        - {name: sidecar, image: other}
        - name: trainer
          env: [{name: WORD, value: "it's"}]
          command: [sh, -c]
          args: ['printf "%s %s\\n" "$(WORD)" "$$(basename $ROUNDEL_CHECKPOINT_DIR)"']
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_manifest_runs_as_it_would_in_a_pod(encoding):
    Path("job.yaml").write_text(MANIFEST.replace("café", "job # café\n"), encoding=encoding, newline="\r\n")
    assert sorted(run("job.yaml").stdout.splitlines()) == ["[rank 0] it's kept", "[rank 1] it's kept"]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (MANIFEST, "metadata.name: the name must start with a letter"),
        (MANIFEST.replace("workers", "wrokers"), "spec.wrokers: unknown field"),
        (MANIFEST.replace("  workers", "\tworkers"), "line 8"),
        ("", "but found nothing"),
        (None, "No such file"),
    ],
)
def test_a_bad_manifest_gets_a_message_and_no_traceback(text, words):
    if text is not None:
        Path("job.yaml").write_text(text)
    done = run("job.yaml")
    assert (done.returncode, "Traceback" in done.stderr) == (2, False)
    assert words in done.stderr


def test_the_library_also_runs_under_torchrun(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    Path("train.py").write_text(
        "import torch, roundel.torch as rd\nrd.init()\n"
        "assert rd.allreduce(torch.tensor(rd.rank() + 1), op=rd.Sum) == 3\n"
    )
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    done = subprocess.run([*torchrun, "--nproc-per-node=2", "train.py"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_the_script_in_the_manual_trains_and_then_resumes():
    Path("train.py").write_text(re.search(r"```python\n(.*?)```", (ROOT / "docs/library.md").read_text(), re.S)[1])
    first = run("--processes", "2", "--checkpoint-dir", "saved", "--", "python", "train.py")
    assert "step 100 is saved; to resume, add --checkpoint-dir saved" in first.stderr
    second = run("--checkpoint-dir", "saved", "--", "python", "train.py")
    assert second.stderr.endswith("succeeded at step 100\n")


def test_counters_outlive_a_restart_top_shows_them_and_the_end_waits_for_prometheus(start):
    script = """
        import os, sys, time, torch, roundel.torch as rd
        rd.init()
        table = rd.ShardedEmbedding([10], 4, sharding="row")
        for _ in range(5):
            rd.allreduce(torch.ones(250))
            rd.progress(samples=8, loss=0.5)
        rd.barrier()
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            sys.exit(1)
        print(os.getpid())
        while not os.path.exists("go"):
            time.sleep(0.01)
        rd.progress(samples=8)
    """
    process = start("--max-restarts=1", *python(script, workers=1))
    url = re.search(r"http://\S+", process.stderr.readline())[0]
    pids = printed(process.stdout.readline() + process.stdout.readline())

    def scrape():
        request = urllib.request.Request(url, headers={"X-Prometheus-Scrape-Timeout-Seconds": "10"})
        with urllib.request.urlopen(request) as page:
            return dict(
                re.findall(r'^roundel_(\w+){distributedjob="python",rank="1"} (.*)', page.read().decode(), re.M)
            )

    expected = {"steps_total": 10, "samples_total": 80, "collective_bytes_total": 10_000, "step_seconds_count": 8}
    expected |= {"embedding_rows": 5, "embedding_bytes": 80}
    assert {name: float(value) for name, value in scrape().items() if name in expected} == expected
    picture = subprocess.run([ROUNDEL, "top", "--interval=0.1"], capture_output=True, text=True).stdout
    assert re.search(r"python: running here.*\n +1 +worker 0 +10 +0 ", picture, re.S), picture
    Path("go").touch()
    wait_until(lambda: all(map(is_gone, pids.values())))
    assert scrape()["steps_total"] == "11.0"

    def has_ended():  # That scrape may have come a moment before the job was judged.
        with contextlib.suppress(OSError):
            scrape()
        return process.poll() == 0

    wait_until(has_ended, 20)
