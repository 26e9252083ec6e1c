"""Bad bytes, slow clients and wrong tokens, on the ports of a local run that this test starts."""

import contextlib
import json
import os
import random
import re
import resource
import socket
import subprocess
import urllib.request

from roundel.agent.server import MOST_CONNECTIONS
from tests.launch import wait_until
from tests.ranks.test_run import ROUNDEL, listening

SCRIPT = """
import os, time, roundel.telemetry as telemetry
print(os.getppid())
while not os.path.exists(f"go-{os.environ['TORCHELASTIC_RESTART_COUNT']}"):
    telemetry.progress(1)
    time.sleep(0.01)
exit(os.environ["TORCHELASTIC_RESTART_COUNT"] == "0")
"""
REQUESTS = [
    b"POST /sync HTTP/1.1\r\nAuthorization: Bearer wrong\r\nContent-Length: 2\r\n\r\n{}",
    b"POST /record HTTP/1.1\r\nAuthorization: Bearer \xff\r\nContent-Length: -1\r\n\r\n",
    b"PUT /global/0 HTTP/1.1\r\nContent-Length: 99999999999\r\n\r\nx",
    b"GET /metrics?name[]=%ff&x HTTP/1.1\r\nAccept: application/openmetrics-text;version=;escaping\r\n\r\n",
    b"GET //[ HTTP/1.0\r\n" + b"A: b\r\n" * 9000,
    b"\x16\x03\x01\x02\x00\x01",
]


def ports_of(pid):
    return [int(port, 16) for _, port in listening(pid)]


def mangled(draw):
    data = bytearray(draw.choice(REQUESTS))
    for _ in range(draw.randrange(4)):
        at = draw.randrange(len(data) + 1)
        data[at : at + draw.randrange(9)] = draw.randbytes(draw.randrange(9))
    return data


def test_a_job_restarts_and_succeeds_whatever_comes_to_its_ports(tmp_path):
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    command = [
        "prlimit",
        "--nofile=1024",
        ROUNDEL,
        "run",
        "--workers=2",
        "--max-restarts=1",
        "--",
        "python",
        "-c",
        SCRIPT,
    ]
    with contextlib.ExitStack() as stack:
        options = {"cwd": tmp_path, "env": os.environ | {"TMPDIR": str(tmp_path)}, "text": True}
        job = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, **options))
        stack.callback(job.terminate)
        url = re.search(r"http://\S+", job.stderr.readline())[0]
        leader = json.loads(min(job.stdout.readline(), job.stdout.readline()).split()[-1])
        ports, draw = wait_until(lambda: ports_of(leader)), random.Random(0)
        assert len(ports) == 3  # Control, metrics and Horovod's rendezvous.
        for port in ports * 150:
            with socket.create_connection(("127.0.0.1", port)) as client, contextlib.suppress(OSError):
                client.sendall(mangled(draw))
                client.shutdown(socket.SHUT_WR)
                client.recv(1)
        for port in ports * (2 * MOST_CONNECTIONS):  # More than the agent may have descriptors.
            stack.enter_context(socket.create_connection(("127.0.0.1", port))).sendall(b"POST /sy")
        (tmp_path / "go-0").touch()
        job.stdout.readline()
        with urllib.request.urlopen(url) as page:
            assert b"roundel_steps_total" in page.read()
        (tmp_path / "go-1").touch()
        errors = job.stderr.read()
        assert job.wait() == 0 and "Traceback" not in errors and "restart 2" not in errors, errors
