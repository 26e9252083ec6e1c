import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from roundel.agent import bundle, environment, protocol
from roundel.agent.coordinator import Coordinator
from roundel.agent.protocol import Config, Failure, Member, Outcome, Progress, Report
from roundel.agent.server import reserve_port
from roundel.agent.throughput import Meter
from roundel.telemetry.block import Block

CONFIG = Config("job", "run", gang=0, worker=0, workers=1, processes=1, coordinator="127.0.0.1", outcome_path="")


def report(worker, state="waiting", **more):
    return Report(
        **{"gang": 0, "worker": worker, "incarnation": "a", "member": Member(f"ip{worker}", []), "state": state, **more}
    )


def started(workers=3):
    coordinator = Coordinator(workers=workers, gang=0)
    assert [coordinator.hear(report(worker), 0).action for worker in range(workers)] == ["wait"] * (workers - 1) + [
        "run"
    ]
    return coordinator


@given(st.lists(st.none() | st.integers(0, 40), min_size=1, max_size=5), st.randoms())
def test_the_outcome_waits_for_every_worker_and_names_the_earliest_failure(failed_at, random):
    coordinator, workers = started(len(failed_at)), range(len(failed_at))
    for turn, worker in enumerate(random.sample(workers, len(workers))):
        failure = None if failed_at[worker] is None else Failure("Error", "", worker)
        ended = report(worker, "ended", failure=failure, failure_age=50 + turn - (failed_at[worker] or 0))
        assert coordinator.hear(ended, 50 + turn).outcome is None or turn == len(workers) - 1
    outcomes = {coordinator.hear(report(worker, "ended"), 55).outcome for worker in reversed(workers)}
    (outcome,) = outcomes
    earliest = min((moment for moment in failed_at if moment is not None), default=None)
    assert (outcome.failure and failed_at[outcome.failure.worker]) == earliest


def test_a_silent_worker_is_the_cause_of_the_errors_that_came_before_it_was_missed():
    coordinator = started(2)
    failed = report(0, "ended", failure=Failure("Error", "connection reset", 0))
    assert coordinator.hear(failed, 5).action == "stop"
    assert coordinator.hear(failed, 61).outcome.failure == Failure(
        "WorkerLost", "worker 1 at ip1 has not answered for 60 s", 1
    )


def test_a_pod_may_be_replaced_before_the_start_but_not_after():
    coordinator = Coordinator(workers=2, gang=0)
    coordinator.hear(report(1), 0)
    assert coordinator.hear(report(0), 100).action == "wait"
    successor = report(1, incarnation="b", member=Member("new", []))
    assert [member.address for member in coordinator.hear(successor, 101).members] == ["ip0", "new"]
    assert coordinator.hear(report(1, incarnation="c"), 102).action == "stop"
    with pytest.raises(ValueError, match="does not belong"):
        coordinator.hear(report(1, gang=7), 103)


@given(st.text(), st.integers(0, 3000))
def test_a_failure_survives_the_kubelets_limit_whatever_the_script_printed(text, repeats):
    output = f'{text * repeats}\nroundel-outcome: {{"failure": null}}\n\x1b[31mlast line'
    written = protocol.write_outcome(Outcome(Failure("Error", output, 1, rank=3, exit_code=2), Progress(step=7)))
    assert len(written.encode()) <= 4096 and "\x1b" not in written
    outcome = protocol.read_outcome(written[-1000:])
    assert (outcome.failure.rank, outcome.exit_code, outcome.progress.step) == (3, 2, 7)
    assert outcome.failure.headline == "rank 3 failed first, with exit code 2: last line"


json_values = st.recursive(st.none() | st.booleans() | st.floats() | st.text(max_size=3), st.lists)


@given(st.sampled_from(["gang", "member", "state", "progress", "failure_age"]), json_values)
def test_a_malformed_message_is_a_value_error(field, value):
    message = json.loads(protocol.encode(report(0))) | {"added later": 1}
    assert protocol.decode(Report, json.dumps(message)) == report(0)
    if not (field == "failure_age" and type(value) is float and abs(value) < 1e300):
        with pytest.raises(ValueError, match="not a Report"):
            protocol.decode(Report, json.dumps(message | {field: value}))


def test_rates_are_recent_while_running_fall_in_a_stall_and_are_the_mean_at_the_end(tmp_path):
    agent, meter = Block.create(tmp_path / "block"), Meter(1)
    rank = Block.attach(str(tmp_path / "block"))
    assert meter.measure([agent.read()], 0) == Progress()
    rank.set_resumed_step(1000)
    for now in [*range(21), *(20 + half / 2 for half in range(1, 41))]:  # One step a second, and then two.
        rank.count_step(8, now)
        recent = meter.measure([agent.read()], now + 0.1)
    assert recent == Progress(step=1061, steps_per_second=2, samples_per_second=16, resumed_step=1000)
    assert meter.measure([agent.read()], 70.5).steps_per_second == 0.5
    assert meter.measure([agent.read()], None).samples_per_second == 12


def test_the_user_may_set_thread_counts_but_not_ranks():
    config, members = replace(CONFIG, processes=4), [Member("fd00::1", [1, 2, 3, 4, 5, 6])]
    assert environment.for_rank(config, members, 1, cpus=10.5, inherited={})["OMP_NUM_THREADS"] == "2"
    variables = environment.for_rank(config, members, 1, cpus=1, inherited={"OMP_NUM_THREADS": "7", "RANK": "9"})
    assert (variables["OMP_NUM_THREADS"], variables["RANK"]) == ("7", "1")
    assert "[fd00::1]:2" in variables["TF_CONFIG"]


def test_the_bundled_agent_needs_nothing_installed_and_keeps_out_of_the_scripts_way(tmp_path):
    bundle.bundle(tmp_path / "agent", Path("/bin/sh"))
    (tmp_path / "json.py").write_text("print('the script may shadow what the agent needs')")
    with reserve_port("127.0.0.1") as control, reserve_port("127.0.0.1") as metrics:
        ports = {"control_port": control.getsockname()[1], "metrics_port": metrics.getsockname()[1]}
        variables = {
            protocol.CONFIG_VARIABLE: protocol.encode(replace(CONFIG, outcome_path=str(tmp_path / "outcome"), **ports)),
            protocol.TOKEN_VARIABLE: "token",
            protocol.ADDRESS_VARIABLE: "127.0.0.1",
            protocol.CPUS_VARIABLE: "1000",
            "PYTHONPATH": str(tmp_path),
            "PATH": os.defpath,
        }
        command = [tmp_path / "agent/sh", tmp_path / "agent/start.sh", sys.executable, "-S", "-c", "import json"]
        done = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert done.stdout == "[rank 0] the script may shadow what the agent needs\n", done.stderr
    assert protocol.read_outcome((tmp_path / "outcome").read_text()) == Outcome(None)
