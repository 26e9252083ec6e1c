import functools
import re
import sys
import tempfile
from pathlib import Path

import pytest

from tests.ranks import test_run

ROOT = Path(__file__).parents[2]


def run(*arguments):
    done = test_run.run(*arguments, cwd=ROOT)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_digits_classifier_learns():
    accuracies = re.findall(r"accuracy (\S+) on 359 ", run("examples/digits/job.yaml"))
    assert len(accuracies) == 10 and float(accuracies[-1]) > 0.97


def test_the_synthetic_benchmark_prints_each_ranks_rate_and_the_total():
    script = [
        "examples/synthetic/benchmark.py",
        "--model=resnet14",
        "--image-size=33",
        "--rounds=2",
        "--fp16-allreduce",
    ]
    *ranks, total = map(
        float, re.findall(r": (\S+) \+- \S+ img/sec", run("--processes=2", "--", sys.executable, *script))
    )
    assert len(ranks) == 2 and min(ranks) > 0 and total == pytest.approx(sum(ranks), abs=0.2)


@functools.cache
def transformer_loss(compression):
    script = ["examples/transformer/train.py", "--steps=100", "--batch-size=8", f"--compression={compression}"]
    with tempfile.TemporaryDirectory() as folder:
        output = run("--workers=2", f"--checkpoint-dir={folder}", "--", sys.executable, *script)
    return float(re.search(r"loss (\S+) nats", output)[1])


def test_the_transformer_learns():
    assert transformer_loss("none") < 2.4  # The bytes' frequencies alone give 3.26.


@pytest.mark.parametrize("compression", ["bf16", "topk", "randomk", "onebit"])
def test_the_transformer_learns_about_as_well_with_every_compressor(compression):
    assert transformer_loss(compression) < 1.08 * transformer_loss("none")
