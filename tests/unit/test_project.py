"""What stands in more than one file agrees."""

import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import yaml

import roundel
from roundel.agent import metrics
from roundel.cli import validate
from roundel.job import crd, manifest, pod_fields, reference
from roundel.telemetry import block
from roundel_operator import job_metrics

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("folder", ["crds", "charts/roundel/files"])
def test_the_crd_is_what_the_job_model_generates(folder):
    assert (ROOT / folder / "distributedjobs.yaml").read_text() == crd.render(), "run `make crd`"


def test_the_job_reference_and_the_pods_fields_are_what_is_generated():
    assert (ROOT / "docs/reference.md").read_text() == reference.render(), "run `make crd`"
    assert (ROOT / "runtime/roundel/job/pod_fields.json").read_text() == pod_fields.render(), "run `make crd`"


def test_the_readmes_manifest_is_valid():
    text = re.search(r"```yaml\n(.*?)```", (ROOT / "README.md").read_text(), re.S)[1]
    assert manifest.parse(text.encode()).spec.processes == 2


def test_every_link_in_the_docs_leads_to_a_file_and_a_heading():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
            text = (page.parent / target if target else page).read_text()
            headings = [
                re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in re.findall("(?m)^#+ (.*)", text)
            ]
            assert not anchor or anchor in headings, f"{page.name}: {target}#{anchor}"


def test_there_is_one_version():
    chart = yaml.safe_load((ROOT / "charts/roundel/Chart.yaml").read_text())
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert {chart["version"], chart["appVersion"], project["version"]} == {roundel.__version__}
    assert f"roundel-runtime:{roundel.__version__}" in (ROOT / "examples/dlrm/job.yaml").read_text()


def test_importing_roundel_or_asking_for_help_imports_nothing_heavy():
    check = "import sys, roundel.cli.main; print(*{'torch', 'tensorflow', 'pydantic', 'kopf'} & sys.modules.keys())"
    assert subprocess.run([sys.executable, "-c", check], capture_output=True, text=True, check=True).stdout == "\n"


def test_the_manual_names_every_metric():
    text = (ROOT / "docs/metrics.md").read_text()
    for source in (metrics, job_metrics):
        for name in [*source.GAUGES, *(f"{each}_total" for each in source.COUNTERS)]:
            assert f"`{name}`" in text
    assert set(block.FIGURES) <= {*metrics.GAUGES, *metrics.COUNTERS}


def test_every_example_manifest_is_valid():
    assert validate.run([str(each) for each in ROOT.glob("examples/*/job*.yaml")]) == 0


def test_the_agent_loads_on_a_python_without_ctypes():
    subprocess.run(
        [sys.executable, "-c", "import sys; sys.modules['ctypes'] = None; import roundel.agent.pod"], check=True
    )
