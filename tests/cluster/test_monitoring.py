"""Every panel's query and every alert, in the real Prometheus, during a job with a slow rank and a crash."""

import json
import re

import pytest
import yaml

from tests.cluster.kube import ROOT, inside, manifest, prometheus
from tests.launch import wait_until

RULES = ROOT / ".cache/cluster/state/rules/roundel.yaml"
SCRIPT = """
    import os, time, torch, roundel.torch as rd
    rd.init()
    table, weight = rd.ShardedEmbedding([1000], 8, sharding="row"), torch.zeros(25_000, requires_grad=True)
    optimizer = rd.optim.Combined(rd.optim.FusedAdam([weight]), rd.optim.SparseAdagrad(table.parameters()))
    scaler, checkpoints = torch.amp.GradScaler("cpu"), rd.Checkpointer(table=table)
    rd.DistributedOptimizer(optimizer)
    for step in range(checkpoints.restore(), 10**6):
        time.sleep(0.15 if rd.rank() == 1 else 0)
        optimizer.zero_grad()
        scaler.scale(weight[:4].sum() + 0 * table(torch.zeros(1, 1, dtype=int)).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        rd.progress(samples=30, loss=0.25)
        if step == 19:
            checkpoints.save(20)
        if step == 59 and rd.rank() == 1 and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            os.kill(os.getpid(), 9)
        while rd.rank() == 1 and os.path.exists("/checkpoints/hang"):
            time.sleep(0.1)
"""


def render(template, *options):
    text = inside("helm", "template", "roundel", ROOT / "charts/roundel", "--namespace=roundel", *options)
    return [each for each in yaml.safe_load_all(text) if each and each["metadata"]["name"].endswith(template)]


@pytest.fixture
def alerts(cluster):
    def reload():
        inside(
            "python3",
            "-c",
            "import os, urllib.request as r; r.urlopen(os.environ['ROUNDEL_PROMETHEUS'] + '/-/reload', b'')",
        )

    quick = {"for": "2s", "window": "10s", "restarts": 1, "checkpointSeconds": 15}
    (rules,) = render("-alerts", *(f"--set=monitoring.alerts.{name}={value}" for name, value in quick.items()))
    RULES.parent.mkdir(exist_ok=True)
    RULES.write_text(rules["data"]["roundel.yaml"])
    reload()
    yield lambda namespace: {
        each["metric"]["alertname"]: each["metric"]
        for each in prometheus(f'ALERTS{{alertstate="firing", namespace="{namespace}"}}')
    }
    RULES.unlink()
    reload()


def panels(name, namespace):
    """Each panel's values, by the labels that tell its series apart."""
    (dashboards,) = render("-dashboards")
    assert dashboards["metadata"]["labels"] == {"grafana_dashboard": "1"}
    dashboard, values = json.loads(dashboards["data"][f"roundel-{name}.json"]), {}
    for panel in dashboard["panels"]:
        query = panel["targets"][0]["expr"]
        assert len(re.findall(r"roundel_\w+", query)) == query.count('"$namespace"')
        for variable, value in {"$namespace": namespace, "$job": "job", "$__rate_interval": "10s"}.items():
            query = query.replace(variable, value)
        values[panel["title"]] = {
            "/".join(each["metric"].values()): float(each["value"][1]) for each in prometheus(query)
        }
    for variable in dashboard["templating"]["list"][1:]:
        series, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
        assert {namespace, "job"} & {
            each["metric"][label] for each in prometheus(series.replace("$namespace", namespace))
        }
    return values


def about(value, share=0.3):
    return pytest.approx(value, rel=share)


def test_the_dashboards_and_alerts_tell_of_a_slow_rank_a_crash_a_stall_and_a_lost_operator(namespace, operator, alerts):
    other = type(namespace)("default")
    other.apply(manifest(spec={"suspend": True}))  # It has the same name.
    namespace.claim()
    variables = [{"name": "ROUNDEL_STALL_SECONDS", "value": "4"}]
    namespace.apply(manifest(SCRIPT, checkpoint={"subPath": "run"}, env=variables))
    status = namespace.wait(lambda status: status.get("restarts") and status.get("step", 0) > 130)
    expected = {"RoundelStraggler", "RoundelRestartLoop", "RoundelCheckpointOld"}
    wait_until(lambda: alerts(namespace.name).keys() == expected)
    assert alerts(namespace.name)["RoundelStraggler"]["rank"] == "1" and not alerts("default") and not alerts("roundel")

    job, fleet, status = panels("job", namespace.name), panels("fleet", namespace.name), namespace.status()
    other.kubectl("delete", "dj/job")
    rate, step, goodput = status["stepsPerSecond"], job["Step"][""], job["Goodput"][""]
    assert 3 < rate < 1 / 0.15 and 0.2 < goodput < step / (step + 40)
    waits, age = job.pop("Waiting in collectives"), job.pop("Checkpoint age")[""]
    assert waits["0"] > 0.7 and waits["1"] < 0.3 and 15 < age < 200
    assert 0 < job.pop("Checkpoint write")[""] <= job.pop("Checkpoint pause")[""] < 5
    assert 0.1 < job.pop("Step time, median")[""] < 0.25 and 0.2 < job.pop("Step time, 99th percentile")[""] < 2.5
    assert job == {
        "Step": {"": about(status["step"], 0.5)},
        "Samples in all": {"": about(60 * (step + 40), 0.05)},
        "Goodput": {"": about(status["goodput"])},
        "Slowest rank": {"1": pytest.approx(0, abs=0.3)},
        "Running ranks": {"": 2},
        "Samples per second": {"": about(60 * rate)},
        "Samples per second, by rank": dict.fromkeys("01", about(30 * rate)),
        "Steps per second, by rank": dict.fromkeys("01", about(rate)),
        "Loss": dict.fromkeys("01", 0.25),
        "Bytes given to collectives": dict.fromkeys("01", about(100_000 * rate)),
        "Restarts": {"Killed": 1},
        "Embedding rows": dict.fromkeys("01", 500),
        "Embedding memory": dict.fromkeys("01", 500 * 8 * 4 * 2),
        "Gradient norm": {"": 2},
        "Loss scale": {"": 65536},
        "Skipped steps": {"": 0},
    }
    name = f"job/{namespace.name}"
    assert fleet == {
        "Running jobs": {"": 1},
        "Waiting jobs": {"": 0},
        "Stalled jobs": {"": 0},
        "Running ranks": {"": 2},
        "Samples per second": {name: about(60 * rate)},
        "Steps per second": {name: about(rate)},
        "Goodput": {name: about(goodput)},
        "Waiting in collectives": {name: about(sum(waits.values()) / 2)},
        "Restarts": {name: 1},
        "Checkpoint age": {name: pytest.approx(age, abs=20)},
    }
    assert not prometheus(f'resets(roundel_steps_total{{namespace="{namespace.name}"}}[1h]) > 0')

    (namespace.folder() / "run/hang").touch()
    wait_until(lambda: "RoundelJobStalled" in alerts(namespace.name))
    operator.stop()
    wait_until(lambda: "RoundelOperatorDown" in alerts("roundel"))


def test_a_short_job_leaves_its_last_values(namespace):
    script = "import time, roundel.telemetry as t; time.sleep({}); [t.progress(3, 0.5) for _ in range(7)]"
    for name, seconds in [("instant", 0), ("scraped", 12)]:
        namespace.apply(manifest(script.format(seconds), name=name))
    for name in ("instant", "scraped"):
        namespace.reach("Succeeded", name)
    namespace.kubectl("delete", "dj/instant")
    here = f'namespace="{namespace.name}"'
    wait_until(lambda: len(prometheus(f"roundel_job_samples_total{{{here}}} == 42 and roundel_job_loss == 0.5")) == 2)
    assert len(prometheus(f'max_over_time(roundel_samples_total{{{here}, distributedjob="scraped"}}[1h]) == 21')) == 2


def test_the_pod_monitors_select_the_real_pods_and_take_the_labels_given(namespace):
    namespace.apply(manifest("import time; time.sleep(600)"))
    wait_until(lambda: len(namespace.pods()) == 2)
    options = "--api-versions=monitoring.coreos.com/v1", "--set=monitoring.labels.release=stack"
    objects = {each["metadata"]["name"]: each for each in render("", *options) if "coreos" in each["apiVersion"]}
    assert [each["metadata"]["labels"] for each in objects.values()] == [{"release": "stack"}] * 3
    jobs, operators = objects["roundel-jobs"]["spec"], objects["roundel-operator"]["spec"]
    assert (
        jobs["namespaceSelector"] == {"any": True} and len(objects["roundel-alerts"]["spec"]["groups"][0]["rules"]) == 5
    )
    selectors = {
        namespace.name: jobs["selector"]["matchExpressions"][0]["key"],
        "roundel": ",".join(map("=".join, operators["selector"]["matchLabels"].items())),
    }
    for (where, selector), monitor in zip(selectors.items(), (jobs, operators), strict=True):
        pods = type(namespace)(where).get("pods", f"--selector={selector}")["items"]
        assert [pod["spec"]["containers"][0]["ports"][0]["name"] for pod in pods] == [
            monitor["podMetricsEndpoints"][0]["port"]
        ] * 2
