import contextlib
import os
import secrets
import subprocess

import pytest

from tests.cluster.kube import CLUSTER, Namespace, Operator, Refused, inside


@pytest.fixture(scope="session")
def cluster():
    check = subprocess.run([CLUSTER, "check"], capture_output=True, text=True)
    if check.returncode:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(check.stderr.strip())
    was_up = subprocess.run([CLUSTER, "exec", "true"], capture_output=True).returncode == 0
    try:
        subprocess.run([CLUSTER, "up"], check=True)
        yield
    finally:
        if not was_up:
            subprocess.run([CLUSTER, "down"], check=True)


@pytest.fixture
def operator(cluster):
    yield (handle := Operator())
    handle.restore()


@pytest.fixture
def namespace(cluster):
    """Every test runs under the `restricted` Pod Security level."""
    name = f"test-{secrets.token_hex(4)}"
    inside("kubectl", "create", "namespace", name)
    inside("kubectl", "label", "namespace", name, "pod-security.kubernetes.io/enforce=restricted")
    yield Namespace(name)
    print(Namespace(name).kubectl("describe", "dj,pods"))  # pytest shows it only after a failure.
    with contextlib.suppress(Refused):
        print(Namespace(name).kubectl("logs", "--tail=40", "--selector=roundel.dev/job", "--ignore-errors"))
    inside("kubectl", "delete", "namespace", name, "--wait=false")
