import json

import pytest

from tests.cluster.kube import ROOT, Refused, inside, manifest, prometheus, puppet
from tests.launch import wait_until

CHART = ROOT / "charts/roundel"
OPERATOR = "system:serviceaccount:roundel:roundel-operator"


def can(user, *request):
    try:
        return inside("kubectl", "auth", "can-i", f"--as={user}", *request).strip() == "yes"
    except Refused:
        return False


def test_the_operator_cannot_read_secrets_and_the_usual_roles_cover_jobs(namespace):
    here = f"--namespace={namespace.name}"
    assert can(OPERATOR, "create", "secrets", here)
    assert not any(can(OPERATOR, verb, "secrets", here) for verb in ("get", "list", "watch", "patch", "update"))
    assert not can(OPERATOR, "create", "pods", "--subresource=exec", here)
    for role in ("view", "edit"):
        namespace.kubectl("create", "rolebinding", role, f"--clusterrole={role}", f"--user={role}")
    rights = {
        role: [can(role, verb, "distributedjobs", here) for verb in ("list", "create")] for role in ("view", "edit")
    }
    assert rights == {"view": [True, False], "edit": [True, True]}
    assert not can("edit", "update", "distributedjobs", "--subresource=status", here)


def test_the_operator_reports_on_itself(namespace):
    namespace.apply(manifest(spec={"suspend": True}))
    for expression in (
        'roundel_operator_jobs{phase="Suspended"} >= 1',
        "sum(roundel_operator_leader) == 1 and count(roundel_operator_leader) == 2",
        "roundel_operator_queue_depth == 0",
        "roundel_operator_reconcile_seconds_count > 0",
        "roundel_operator_reconcile_errors_total",
    ):
        wait_until(lambda expression=expression: prometheus(expression))


def test_the_chart_renders_the_same_each_time_and_refuses_a_mistyped_value(operator):
    assert operator.helm("template", CHART) == operator.helm("template", CHART)
    assert len((ROOT / "crds/distributedjobs.yaml").read_bytes()) < 256 << 10
    with pytest.raises(Refused, match="watchNamespaces"):
        operator.helm("template", CHART, "--set=watchNamespaces=a")


def test_an_upgrade_leaves_a_running_job_alone_and_new_pods_get_the_new_values(namespace, operator):
    namespace.start(puppet())
    before = namespace.uids()
    secret = ["create", "secret", "docker-registry", namespace.name, "--docker-username=a", "--docker-password=b"]
    operator.kubectl(*secret)
    inside("kubectl", "annotate", "crd", "distributedjobs.roundel.dev", "argocd.argoproj.io/sync-options-")
    operator.upgrade(
        {
            "watchNamespace": namespace.name,
            "imagePullSecrets": [{"name": namespace.name}],
            "copyImagePullSecrets": True,
            "jobDefaults": {"env": [{"name": "NCCL_DEBUG", "value": "$(WARN)"}]},
            "egress": {"enabled": True, "rules": [{"ports": [{"port": 443}]}]},
        }
    )
    assert "Delete=false" in inside("kubectl", "get", "crd", "distributedjobs.roundel.dev", "--output=yaml")
    assert not can(OPERATOR, "list", "pods", "--namespace=default")
    namespace.tell("fail-0-0")  # Status can follow only if the new operator has the old one's key.
    namespace.trains(generation=1, size=2)
    assert namespace.uids() == before

    namespace.edit(suspend=True)
    wait_until(lambda: not namespace.pods())
    namespace.edit(suspend=False)
    namespace.trains(generation=2, size=2)
    spec = namespace.pods()[0]["spec"]
    assert {"name": "NCCL_DEBUG", "value": "$(WARN)"} in spec["containers"][0]["env"]
    assert namespace.get("secret", spec["imagePullSecrets"][0]["name"])["type"] == "kubernetes.io/dockerconfigjson"
    assert "443" in json.dumps(namespace.get("networkpolicies")["items"][0]["spec"]["egress"])
    namespace.kubectl("delete", "dj/job")
    wait_until(lambda: not namespace.pods())


def test_uninstalling_keeps_the_jobs_and_the_rendered_chart_takes_them_over(namespace, operator):
    namespace.start(puppet())
    operator.upgrade({})
    values = operator.helm("get", "values", "roundel", "--output=json")
    operator.helm("uninstall", "roundel", "--wait")
    assert namespace.status()["phase"] == "Running"
    rendered = operator.helm("template", "roundel", CHART, "--values=-", stdin=values)
    operator.kubectl("apply", "--server-side", "--force-conflicts", "-f", "-", stdin=rendered)
    namespace.tell("fail-0-0")
    namespace.trains(generation=1, size=2)
