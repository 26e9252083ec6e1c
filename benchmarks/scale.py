"""The operator at scale, beside Kubernetes' own Indexed Job controller. Run it with `make bench-cluster`.

The pods ask for a node that does not exist, so this measures the controllers and the API server, and no kubelet.
"""

import asyncio
import functools
import json
import os
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Awaitable, Callable
from pathlib import Path

from kubernetes.aio import client, config

from benchmarks import harness
from roundel.job.model import API_VERSION, KIND
from roundel.job.spec import Object
from roundel_operator.api import Api

CLUSTER = Path(__file__).parent.parent / "hack" / "cluster"
LIFTED = ["--kube-api-qps=5000", "--kube-api-burst=5000"]
TEMPLATE = {
    "spec": {
        "restartPolicy": "Never",
        "nodeSelector": {"no-such": "node"},
        "containers": [{"name": "trainer", "image": "roundel-runtime:0.1.0", "command": ["true"]}],
    }
}


def distributed_job(namespace: str, name: str, pods: int) -> Object:
    metadata = {"name": name, "namespace": namespace}
    return {
        "apiVersion": API_VERSION,
        "kind": KIND,
        "metadata": metadata,
        "spec": {"workers": pods, "template": TEMPLATE},
    }


def indexed_job(namespace: str, name: str, pods: int, template: Object = TEMPLATE) -> Object:
    spec = {"completionMode": "Indexed", "completions": pods, "parallelism": pods, "template": template}
    return {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": name, "namespace": namespace}, "spec": spec}


def kubectl(*words: str) -> str:
    return subprocess.run(["kubectl", *words], check=True, capture_output=True, text=True).stdout


async def until(condition: Callable[[], Awaitable[bool]], pause: float = 1) -> None:
    async with asyncio.timeout(900):
        while not await condition():
            await asyncio.sleep(pause)


class Bench:
    def __init__(self, connection: client.ApiClient) -> None:
        self.connection, self.api = connection, Api(connection)
        self.namespaces = (f"bench-{time.time_ns() // 10**9}-{number}" for number in range(1000))

    def new_namespace(self) -> str:
        kubectl("create", "namespace", name := next(self.namespaces))
        kubectl("wait", "--for=create", "serviceaccount/default", f"--namespace={name}", "--timeout=120s")
        return name

    async def time_to_pods(self, make: Callable[[str, str, int], Object], pods: int, namespace: str) -> float:
        """From the request that creates the job until a watch has seen its last pod."""
        url = f"{self.connection.configuration.host}/api/v1/namespaces/{namespace}/pods?watch=1&resourceVersion=0"
        accept = {"Accept": "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1"}
        watch = (await self.connection.call_api("GET", url, accept, _request_timeout=900)).response
        start = time.perf_counter()
        await self.api.create(make(namespace, "job", pods))
        while pods:
            if not (event := await watch.content.readline()):
                raise ConnectionError("the watch ended early")
            pods -= event.startswith(b'{"type":"ADDED"')
        seconds = time.perf_counter() - start
        watch.close()
        return seconds

    async def median_time(self, make: Callable[[str, str, int], Object], pods: int, repeats: int) -> float:
        times = []
        for _ in range(repeats):
            namespace = self.new_namespace()
            await self.quiet(1)
            times.append(await self.time_to_pods(make, pods, namespace))
            await self.remove(namespace)
        return statistics.median(times)

    async def roundels_pod(self) -> Object:
        """As a template. It is several times the size of a bare pod, and so costs the API server more."""
        await self.time_to_pods(distributed_job, 1, namespace := self.new_namespace())
        (pod,) = [each async for each in self.api.select("v1", "Pod", namespace)]
        await self.remove(namespace)
        return {"metadata": {"annotations": pod["metadata"]["annotations"]}, "spec": pod["spec"]}

    async def remove(self, namespace: str) -> None:
        async def is_empty() -> bool:
            return not [pod async for pod in self.api.select("v1", "Pod", namespace, metadata_only=True)]

        kubectl("delete", "jobs", "--all", f"--namespace={namespace}")
        kubectl("delete", "--raw", f"/apis/{API_VERSION}/namespaces/{namespace}/distributedjobs")
        kubectl("delete", "--raw", f"/api/v1/namespaces/{namespace}/pods")
        await until(is_empty, pause=0.3)

    async def quiet(self, seconds: float) -> None:
        """Waits until no pod or job has been written for that long."""

        async def is_quiet() -> bool:
            before = writes("pods|jobs|distributedjobs")
            await asyncio.sleep(seconds)
            return writes("pods|jobs|distributedjobs") == before

        await until(is_quiet, pause=0)

    async def leaders_peak_megabytes(self) -> float:
        leader = kubectl("get", "lease", "roundel-operator", "-n", "roundel", "-o=jsonpath={.spec.holderIdentity}")
        status = kubectl("exec", "--namespace=roundel", leader, "--", "cat", "/proc/1/status")
        return int(re.findall(r"VmHWM:\s+(\d+)", status)[0]) * 1024 / 1e6

    async def is_settled(self, namespace: str) -> bool:
        jobs = self.api.select(API_VERSION, KIND, namespace)
        return all(["Unschedulable" in json.dumps(job.get("status")) async for job in jobs])


def writes(resources: str) -> int:
    """As the API server has counted them, from any client."""
    lines = re.findall(r"^apiserver_request_total\{(.*)\} (\S+)", kubectl("get", "--raw", "/metrics"), re.MULTILINE)
    written = re.compile(f'resource="({resources})".*verb="(POST|PUT|PATCH|APPLY|DELETE)"')
    return sum(int(float(count)) for labels, count in lines if written.search(labels))


async def measure(bench: Bench) -> None:
    subprocess.run([CLUSTER, "controllers"], check=True)
    default = await bench.median_time(indexed_job, 256, 1)
    subprocess.run([CLUSTER, "controllers", *LIFTED], check=True)
    lifted, ours = await bench.median_time(indexed_job, 256, 5), await bench.median_time(distributed_job, 256, 5)
    alike = await bench.median_time(functools.partial(indexed_job, template=await bench.roundels_pod()), 256, 5)
    rows: list[list[str | float]] = [
        ["Roundel", ours, ""],
        ["Indexed Job, default limits", default, f"{default / ours:.1f}x"],
        ["Indexed Job, limits lifted", lifted, f"{lifted / ours:.2f}x"],
        ["Indexed Job, limits lifted, making Roundel's pods", alike, f"{alike / ours:.2f}x"],
    ]
    harness.print_table("Apply to 256 pods created, milliseconds", ["Controller", "Time", "Roundel's speed-up"], rows)

    alone = await bench.median_time(distributed_job, 4, 5)
    crowd, start = bench.new_namespace(), time.perf_counter()
    for number in range(1000):
        await bench.api.create(distributed_job(crowd, f"job-{number}", 4))
    await until(lambda: bench.is_settled(crowd), pause=5)
    settled = time.perf_counter() - start
    await bench.quiet(10)
    # Every kind that the operator writes, bar its Lease and events, which follow a write of status.
    kinds = "pods|distributedjobs|services|secrets|networkpolicies"
    before = writes(kinds)
    await asyncio.sleep(70)  # Longer than its resync.
    idle_writes = writes(kinds) - before
    among = await bench.median_time(distributed_job, 4, 5)
    rows = [
        ["1,000 jobs of 4 pods, from the first apply until all say why they wait", f"{settled:.0f} s"],
        ["The operator's peak memory", f"{await bench.leaders_peak_megabytes():.0f} MB"],
        ["API writes in the next 70 s", str(idle_writes)],
        ["A new job's 4 pods: on an empty cluster; among the 1,000", f"{alone * 1000:.0f} ms; {among * 1000:.0f} ms"],
    ]
    harness.print_table("Many jobs", ["What", "Measured"], rows)
    await bench.remove(crowd)

    namespace = bench.new_namespace()
    seconds = await bench.time_to_pods(distributed_job, 2000, namespace)
    await bench.quiet(5)
    size = len(json.dumps(await bench.api.get(API_VERSION, KIND, namespace, "job")))
    rows = [
        ["All pods created", f"{seconds:.1f} s"],
        ["The job's size as JSON (etcd allows 1,536 KiB)", f"{size >> 10} KiB"],
        ["The operator's peak memory so far", f"{await bench.leaders_peak_megabytes():.0f} MB"],
    ]
    harness.print_table("One job of 2,000 workers", ["What", "Measured"], rows)
    await bench.remove(namespace)


async def main() -> None:
    if "ROUNDEL_PROMETHEUS" not in os.environ:
        sys.exit("this loads only the local cluster: run make bench-cluster")
    await config.load_kube_config(os.environ["KUBECONFIG"])
    async with client.ApiClient() as connection:
        try:
            await measure(Bench(connection))
        finally:
            subprocess.run([CLUSTER, "controllers"], check=True)


if __name__ == "__main__":
    asyncio.run(main())
