"""The manual's commands, manifests, values and queries, as they stand in it."""

import re
import shutil
import subprocess

import pytest
import yaml

from tests.cluster.kube import CLUSTER, ROOT, inside, prometheus

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FOR_MAKE = ("make ", "helm install", "pip install", "hack/cluster")  # Other tests do what these do, without a registry.


def blocks(language, pages=PAGES):
    return [each for page in pages for each in re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S)]


def commands(page):
    return "".join(each for each in blocks("sh", [page]) if not each.startswith(FOR_MAKE))


@pytest.mark.parametrize("page", list(filter(commands, PAGES)), ids=lambda page: page.name)
def test_a_pages_commands_run_in_order(namespace, tmp_path, page):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    config = yaml.safe_load(inside("kubectl", "config", "view", "--raw"))
    config["contexts"][0]["context"]["namespace"] = namespace.name
    (tmp_path / "config").write_text(yaml.dump(config))
    script = f"export KUBECONFIG=$PWD/config\n{commands(page)}"
    done = subprocess.run([CLUSTER, "exec", "bash", "-ec", script], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_the_manifests_values_queries_and_make_targets_are_accepted(namespace):
    for text in blocks("yaml"):
        if "kind: DistributedJob" in text:
            namespace.kubectl("apply", "--dry-run=server", "-f", "-", stdin=text)
        elif "resource.customizations" not in text:
            inside("helm", "template", ROOT / "charts/roundel", "--values=-", stdin=text)
    assert all(isinstance(prometheus(query), list) for query in blocks("promql"))
    for line in re.findall(r"(?m)^make [^#\n]*", "".join(blocks("sh"))):
        subprocess.run([*line.split(), "--dry-run"], cwd=ROOT, check=True, capture_output=True)


def test_make_chart_packages_a_chart_that_names_the_registry(cluster):
    subprocess.run(["make", "chart", "REGISTRY=registry.example.com/team/"], cwd=ROOT, check=True)
    rendered = inside("helm", "install", "other", ROOT / "dist/roundel-0.1.0.tgz", "--dry-run=client")
    assert 'image: "registry.example.com/team/roundel-operator:0.1.0"' in rendered
