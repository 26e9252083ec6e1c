"""The local cluster, through the kubectl that a user would run."""

import json
import subprocess
import textwrap
from pathlib import Path

import yaml

from tests.launch import wait_until

ROOT = Path(__file__).parents[2]
CLUSTER = ROOT / "hack" / "cluster"
RUNTIME, PLAIN_TORCH, NO_PYTHON = "roundel-runtime:0.1.0", "plain-torch:0.1.0", "pause:0.1.0"


class Refused(Exception):
    pass


def inside(*command, stdin=None):
    done = subprocess.run([CLUSTER, "exec", *command], input=stdin, capture_output=True, text=True)
    if done.returncode:
        raise Refused(done.stderr)
    return done.stdout


def example():
    return yaml.safe_load((ROOT / "examples/dlrm/job.yaml").read_text())


def manifest(script=None, *, name="job", workers=2, processes=1, checkpoint=None, pod=None, **trainer):
    """The example job, which passes `restricted` and spreads over the nodes, with another script in it."""
    job = example()
    job["metadata"]["name"] = name
    spec = job["spec"]
    spec.update(workers=workers, processesPerWorker=processes)
    spec["checkpoint"] = None if checkpoint is None else {"claimName": "checkpoints", **checkpoint}
    template = spec["template"]["spec"]
    template["affinity"]["podAntiAffinity"]["preferredDuringSchedulingIgnoredDuringExecution"][0]["podAffinityTerm"][
        "labelSelector"
    ]["matchLabels"] = {"roundel.dev/job": name}
    container = template["containers"][0]
    container["resources"]["requests"] = {"cpu": "100m", "memory": "100Mi"}
    if script:
        container["command"] = ["python", "-c", textwrap.dedent(script)]
    container.update(trainer)
    template.update(pod or {})
    job["spec"] = {key: value for key, value in spec.items() if value is not None}
    return job


class Namespace:
    def __init__(self, name):
        self.name = name

    def kubectl(self, *words, stdin=None):
        return inside("kubectl", "--namespace", self.name, *words, stdin=stdin)

    def apply(self, body):
        self.kubectl("apply", "-f", "-", stdin=json.dumps(body))

    def claim(self, mode="ReadWriteMany"):
        claim = yaml.safe_load((ROOT / "examples/dlrm/claim.yaml").read_text())
        claim["spec"]["accessModes"] = [mode]
        self.apply(claim)

    def get(self, *words):
        return json.loads(self.kubectl("get", *words, "--output=json"))

    def status(self, name="job"):
        return self.get("dj", name).get("status", {})

    def wait(self, condition, name="job", seconds=120):
        """Gives the first status that meets the condition. A job that ends without meeting it fails at once."""

        def met():
            status = self.status(name)
            if condition(status):
                return status
            assert status.get("phase") not in ("Succeeded", "Failed"), json.dumps(status, indent=1)
            return None

        return wait_until(met, seconds)

    def reach(self, phase, name="job"):
        return self.wait(lambda status: status.get("phase") == phase, name)

    def waiting_because(self, reason, name="job"):
        """Gives the message."""
        status = self.wait(lambda status: status.get("conditions", [{}])[0].get("reason") == reason, name)
        assert status["phase"] == "Pending"
        return status["conditions"][0]["message"]

    def pods(self, name="job"):
        found = self.get("pods", f"--selector=roundel.dev/job={name}")["items"]
        return sorted(found, key=lambda pod: int(pod["metadata"]["labels"]["roundel.dev/worker"]))

    def logs(self, name="job"):
        return self.kubectl("logs", "--tail=-1", f"--selector=roundel.dev/job={name}")

    def printed(self, name="job"):
        """The JSON object that each rank printed, by the rank that its line was marked with."""
        lines = (line.removeprefix("[rank ").split("] ", 1) for line in self.logs(name).splitlines() if "] {" in line)
        return {int(rank): json.loads(text) for rank, text in lines}
