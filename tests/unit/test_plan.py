"""Drives `plan` through a model of the API server, the kubelet and the agents."""

import itertools
import json
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from roundel.agent.protocol import Failure, Ledger, Outcome, Progress, Standing
from roundel_operator.plan import members
from roundel_operator.plan.job import plan
from roundel_operator.plan.observed import Observed
from roundel_operator.plan.pods import Cause, Pod
from tests.unit.jobs import job


class World:
    def __init__(self, **spec):
        self.spec, self.status, self.version = {"workers": 2, **spec}, None, 0
        self.pods, self.uids = {}, itertools.count()
        self.ledger, self.trained_with = Ledger(), None
        self.now, self.writes = datetime(2030, 1, 1, tzinfo=UTC), 0
        self.views = []

    def look(self):
        """What a pass would read now. It may act on that much later."""
        self.now += timedelta(seconds=1)
        seen = Observed(job(self.status, **self.spec), list(self.pods.values()), self.now, self.standing())
        self.views.append((self.version, seen))
        return self.views[-1]

    def standing(self):
        memory = self.status and self.status.memory
        pods = members.current(memory, list(self.pods.values())) if memory else {}
        alive = [pod.uid for pod in pods.values() if pod.started and not (pod.outcome or pod.disruption)]
        if 0 not in pods or pods[0].uid not in alive:
            return None
        running = len(alive) == len(memory.members)
        if running and alive != self.trained_with:
            number = max(self.ledger.generation + 1, memory.roster.next_generation)
            self.ledger, self.trained_with = Ledger(generation=number, workers=len(alive)), alive
        return Standing(self.ledger, running, Progress(step=5))

    def reconcile(self, view=None, dies_after=10**6):
        """The operator dies after that many writes."""
        version, seen = view or self.look()
        decided = plan(seen, agent_image="agent")
        writes = [lambda pod=pod: self.delete(pod.name, pod.uid) for pod in (*decided.delete, *decided.stop)]
        writes += [lambda worker=worker: self.create(decided.status, worker, not view) for worker in decided.create]
        if decided.status != seen.job.status:
            if version != self.version:
                return
            assert not seen.job.status.finished
            writes.insert(0, lambda: self.record(decided.status))
        for write in writes[:dies_after]:
            self.writes += 1
            write()

    def record(self, status):
        self.status, self.version = status, self.version + 1

    def edit(self, **changes):
        self.spec, self.version = self.spec | changes, self.version + 1

    def create(self, status, worker, is_fresh):
        attempt = members.attempt(status.memory, worker)
        if is_fresh:
            assert not [pod for pod in self.pods.values() if pod.worker == worker and pod.node and not pod.outcome]
        name = f"{worker}-{attempt}"
        self.pods.setdefault(name, Pod(name, f"uid-{next(self.uids)}", worker, attempt))

    def delete(self, name, uid):
        if name in self.pods and self.pods[name].uid == uid:
            self.change(name, gone_by=self.now + timedelta(days=1), disruption=Cause("PodDeleted", ""))

    def change(self, name, **changes):
        self.pods[name] = replace(self.pods[name], **changes)

    def kubelet(self, name):
        if self.pods[name].gone_by:
            del self.pods[name]
        elif not self.pods[name].started:
            self.change(name, node="node", started_at=self.now, address="10.0.0.1")

    def die(self, name):
        self.change(name, outcome=Outcome(Failure("OOMKilled", "", self.pods[name].worker, exit_code=137)))

    def churn(self, random):
        """A pass that is cut short, a pass that acts on what it read long ago, or the kubelet's next move."""
        what = random.randrange(3)
        if what == 0 or not self.views:
            self.reconcile(dies_after=random.randrange(4))
        elif what == 1:
            self.reconcile(random.choice(self.views), dies_after=random.randrange(6))
        elif self.pods:
            self.kubelet(random.choice(sorted(self.pods)))

    def settle(self):
        for _ in range(8):
            before = self.writes, dict(self.pods)
            self.reconcile()
            for name in list(self.pods):
                self.kubelet(name)
            if (self.writes, self.pods) == before:
                return self.status
        raise AssertionError("it does not settle")


EVENTS = ["churn"] * 8 + ["evict", "vanish", "die", "scale", "suspend", "resume", "succeed"]


@settings(max_examples=200)
@given(st.lists(st.sampled_from(EVENTS), min_size=20, max_size=80), st.randoms(use_true_random=True))
def test_any_history_settles_on_one_live_pod_for_each_worker_and_a_finished_job_stays_so(events, random):
    world, finished = World(), None
    world.settle()
    for event in events:
        name = random.choice(sorted(world.pods)) if world.pods else None
        if event == "scale":
            world.edit(workers=random.randint(1, 4))
        elif event in ("suspend", "resume"):
            world.edit(suspend=event == "suspend")
        elif event == "churn" or name is None:
            world.churn(random)
        elif event == "evict":
            world.delete(name, world.pods[name].uid)
        elif event == "vanish":
            del world.pods[name]
        elif event == "die" and world.pods[name].started:
            world.die(name)
        elif world.pods[name].started and random.random() < 0.2:
            world.change(name, outcome=Outcome(None, final=True))
        finished = finished or (world.status if world.status.finished else None)
    world.now += timedelta(seconds=20)
    status = world.settle()
    assert finished in (None, status) and status.charged_restarts <= 3
    live = sorted(pod.worker for pod in world.pods.values() if not pod.outcome)
    if not status.finished:
        expected = ("Suspended", []) if world.spec.get("suspend") else ("Running", list(range(world.spec["workers"])))
        assert (status.phase, live) == expected


@settings(max_examples=200)
@given(st.integers(0, 3), st.lists(st.booleans(), min_size=1, max_size=8), st.randoms(use_true_random=True))
def test_the_budget_is_exact_however_many_pods_and_passes_an_incident_takes(budget, incidents, random):
    world, charged = World(workers=3, maxRestarts=budget), 0
    world.settle()
    for number, own_fault in enumerate(incidents, start=1):
        for name in random.sample(sorted(world.pods), random.randint(1, 3)):
            if name in world.pods:
                world.die(name) if own_fault else world.delete(name, world.pods[name].uid)
            world.reconcile(dies_after=random.randrange(4))
        for _ in range(random.randrange(10)):
            world.churn(random)
        status = world.settle()
        if own_fault and charged == budget:
            assert (status.phase, status.restarts, status.last_failure.reason) == ("Failed", number - 1, "OOMKilled")
            return
        charged += own_fault
        assert (status.phase, status.charged_restarts) == ("Running", charged)
        assert status.restarts >= number


def test_the_survivors_keep_their_pods_and_a_lost_nodes_pod_is_not_waited_for():
    world = World(workers=3)
    world.settle()
    before, lost = dict(world.pods), next(name for name, pod in world.pods.items() if pod.worker == 0)
    world.change(lost, gone_by=world.now + timedelta(hours=1), disruption=Cause("DeletionByTaintManager", ""))
    decided = plan(world.look()[1], agent_image="agent")
    assert (decided.status.phase, decided.create, decided.delete) == ("Restarting", [0], [])
    assert members.current(decided.status.memory, list(before.values())).keys() == {1, 2}


def test_a_job_whose_agents_the_operator_cannot_reach_is_not_given_up_as_stuck():
    world = World(startupDeadlineSeconds=5)
    world.settle()
    seen = replace(world.look()[1], standing=None, now=world.now + timedelta(hours=1))
    decided = plan(seen, agent_image="agent")
    condition = decided.status.condition("Running")
    assert (decided.status.phase, condition.reason, decided.delete) == ("Running", "AgentUnreachable", [])
    assert "10.0.0.1:29400" in condition.message and decided.status.step == 5


def test_a_stopped_pod_is_not_charged_before_the_kubelet_can_say_that_it_evicted_it():
    world = World(maxRestarts=0)
    world.settle()
    name = next(iter(world.pods))
    world.change(name, outcome=Outcome(Failure("Stopped", "", 0, exit_code=143)), ended_at=world.now)
    world.reconcile()
    world.change(name, terminal=True, disruption=Cause("TerminationByKubelet", ""))
    assert (world.settle().phase, world.status.charged_restarts) == ("Running", 0)


@pytest.mark.parametrize(
    ("changes", "phase"),
    [
        ({"disruption": Cause("DeletionByTaintManager", "")}, "Pending"),
        ({"disruption": Cause("WorkloadEvictedDueToDeactivated", ""), "preempted_by_kueue": True}, "Failed"),
    ],
)
def test_under_kueue_a_lost_node_queues_a_new_group_and_deactivation_ends_the_job(changes, phase):
    world = World(labels={"kueue.x-k8s.io/queue-name": "team"})
    world.settle()
    world.change(next(iter(world.pods)), kueue_group="group", gone_by=world.now + timedelta(seconds=30), **changes)
    decided = plan(world.look()[1], agent_image="agent")
    assert (decided.status.phase, decided.drop_workloads) == (phase, ["group"])


def test_a_job_that_shrinks_while_its_agents_cannot_be_told_starts_afresh():
    world = World(workers=3)
    world.settle()
    world.edit(workers=2)
    decided = plan(replace(world.look()[1], standing=None, now=world.now + timedelta(hours=1)), agent_image="agent")
    assert (len(decided.delete), decided.status.workers) == (3, 2)


def test_the_status_of_the_largest_job_is_far_below_etcds_limit():
    world = World(workers=4096)
    world.uids = (f"{number:032}" for number in itertools.count())
    assert len(json.dumps(world.settle().dump())) < 200_000
