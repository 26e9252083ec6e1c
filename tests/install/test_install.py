"""Roundel as users install it: in an environment of its own, away from the checkout."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
WHEEL = max(ROOT.glob("dist/*.whl"), key=os.path.getmtime)  # `make test-install` has just built it.


def run(*command, **options):
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options)
    assert done.returncode == 0, done.stdout[-5000:]
    return done.stdout


def install(folder, *requirements):
    """Of an earlier installation there, only what Roundel depends on stays."""
    run(sys.executable, "-m", "venv", "--without-pip", folder / "venv")
    pip = sys.executable, "-m", "pip", "--python", folder / "venv/bin/python"
    run(*pip, "uninstall", "--yes", "roundel")
    run(*pip, "install", "--no-compile", *requirements)
    return folder / "venv/bin"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """torch and its CUDA libraries are 5 GB, so they are linked in where they can be. pip fetches all else."""
    path, own = tmp_path_factory.mktemp("install"), Path(sysconfig.get_path("purelib"))
    if own.stat().st_dev == path.stat().st_dev:
        (site := path / "venv" / own.relative_to(sys.prefix)).mkdir(parents=True)
        heavy = [
            each for each in own.iterdir() if re.match(r"nvidia|(torch|torchgen|functorch|triton)(-|$)", each.name)
        ]
        run("cp", "--archive", "--link", *heavy, site)
    yield path
    shutil.rmtree(path)  # It holds a whole torch.


@pytest.mark.parametrize(
    "source", [f"{WHEEL}[torch,examples]", f"roundel[torch,examples] @ git+{ROOT.as_uri()}"], ids=["wheel", "git"]
)
def test_it_trains_the_dlrm_example(folder, tmp_path, source):
    programs = install(folder, "--constraint", ROOT / "constraints.txt", source)
    shutil.copytree(ROOT / "examples/dlrm", tmp_path / "examples/dlrm")
    assert "is valid" in run(programs / "kubectl-roundel", "validate", "examples/dlrm/job.yaml", cwd=tmp_path)
    output = run(programs / "roundel", "run", "examples/dlrm/job.yaml", cwd=tmp_path)
    assert float(re.search(r"AUC (\S+)", output)[1]) > 0.78


@pytest.mark.skipif(
    "OTHER_TORCH" not in os.environ, reason="a second torch is several GB: set OTHER_TORCH to its version"
)
def test_the_same_wheel_passes_the_rank_tests_under_another_torch(folder):
    version = os.environ["OTHER_TORCH"]
    programs = install(folder, f"{WHEEL}[torch,examples]", f"torch=={version}", "pytest", "pytest-xdist", "hypothesis")
    where = run(programs / "python", "-c", "import roundel, torch; print(torch.__version__, roundel.__file__)")
    assert where.startswith(version) and str(folder) in where
    print(run(programs / "pytest", "tests/ranks", "--numprocesses=2", "--dist=loadfile", "-q", cwd=ROOT)[-300:])
