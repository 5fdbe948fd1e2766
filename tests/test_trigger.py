"""The slow-step trigger and step schedules, given made-up and recorded steps through the agent's endpoint."""

import contextlib
import itertools
import re

import pytest
from harness import Coordinator, StandIn, free_port, wait_for
from harness.injob import listening_agents, manifests

import sliceprof
from sliceprof import _agent
from sliceprof._lease import Lease

RULE = {"factor": 2, "sustain": 3, "cooldown_ns": 0, "budget": 100, "window_ns": 100_000_000}
# In milliseconds. Each is a lap of its own.
USUAL, SLOW = 500, 1100


class Job:
    """Two ranks, both played by this process."""

    def __init__(self, lab, monkeypatch):
        self.coordinator, self.monkeypatch, self.steps = Coordinator(lab), monkeypatch, itertools.count()
        self.addresses = [StandIn(lab).address for _ in range(2)]
        self.endpoints = [f"127.0.0.1:{free_port()}" for _ in range(2)]
        listening_agents(self.coordinator, self.addresses, self.endpoints)

    def be(self, rank):
        self.monkeypatch.setenv("SLICEPROF_AGENT", self.endpoints[rank])
        self.monkeypatch.setenv("SLICEPROF_PORT", self.addresses[rank].rpartition(":")[2])

    def report(self, count, milliseconds, rank=0, **rule):
        self.be(rank)
        steps = [(next(self.steps), milliseconds * 10**6) for _ in range(count)]
        return _agent.ask("POST", "/v1/steps", {"steps": steps, "slow_steps": RULE | rule})

    def triggers(self, **rule):
        """Whether a fresh slowdown is captured."""
        self.report(11, USUAL, **rule)
        return bool(self.report(3, SLOW, **rule)["notes"])


@pytest.fixture
def job(lab, monkeypatch):
    return Job(lab, monkeypatch)


def test_the_cost_of_a_capture_never_triggers_the_next(job):
    assert job.triggers(window_ns=60 * 10**9)
    (first,) = wait_for(
        lambda: [seen for seen in job.coordinator.run("list", "--json").lines if seen["window"]], "the window"
    )
    assert not job.triggers()

    job.coordinator.run("stop", first["id"])
    wait_for(job.triggers, "a later slowdown to be captured", every=0.2)


def test_the_cost_of_a_trace_that_another_rank_takes_triggers_nothing(job):
    job.report(11, USUAL)
    job.be(1)
    lease = Lease()
    # The agent tells the coordinator of the lease after it has answered, on the link that this takes next.
    job.coordinator.wait_for_agents(2)
    job.report(1, USUAL, rank=1)
    assert not job.triggers()

    lease.release()
    wait_for(job.triggers, "a later slowdown to be captured", every=0.2)


def test_cooldown_and_budget_outlast_a_restart_of_the_coordinator(job):
    assert job.triggers()
    manifests(job.coordinator.logdir)
    job.coordinator.process.kill()
    job.coordinator.process.start()
    job.coordinator.wait_for_agents(2)

    def only_the_lenient_rule_triggers():
        """No rule does until the first capture's aftermath is over."""
        assert not job.triggers(budget=1)
        assert not job.triggers(cooldown_ns=3600 * 10**9)
        return job.triggers(budget=2)

    wait_for(only_the_lenient_rule_triggers, "the rest of the budget to be used", every=0.5)


def test_only_the_lowest_rank_is_heard_until_it_falls_silent(job):
    assert job.report(1, USUAL, rank=1)["pause_ms"] == 0
    assert job.report(1, USUAL, rank=0)["pause_ms"] == 0
    assert job.report(1, USUAL, rank=1)["pause_ms"] > 0
    wait_for(lambda: job.report(1, USUAL, rank=1)["pause_ms"] == 0, "rank 1 to take over", every=0.2)


@pytest.mark.parametrize(("rule", "cause"), [({"factor": 1}, "above 1"), ({"window_ns": 10**15}, "duration")])
def test_a_rule_that_cannot_work_is_refused_before_any_slowdown(job, rule, cause):
    with pytest.raises(_agent.Error, match=cause):
        job.report(1, USUAL, **rule)


def test_a_loop_that_waits_every_tenth_step_is_captured_only_when_its_device_slows(job, recording, caplog):
    recorded = recording("stream-every_tenth")
    job.be(0)

    with contextlib.closing(sliceprof.StepReporter(sliceprof.SlowSteps(duration_secs=0.3))) as reporter:
        reporter._begun.extend(enumerate(recorded.read("stream.json")))
        (manifest,) = manifests(job.coordinator.logdir)
        wait_for(lambda: f"taking capture {manifest['id']}" in caplog.text, "the job to be told")

    said = re.search(r"50 in a row took (\d+) ms each", manifest["trigger"])
    assert said, manifest["trigger"]
    assert int(said[1]) == pytest.approx(recorded.truth["slow_step_ms"], rel=0.05)


def test_one_slowdown_is_one_capture_which_says_why(job):
    assert job.triggers()
    (manifest,) = manifests(job.coordinator.logdir)

    assert job.report(50, SLOW)["notes"] == []
    assert manifest["trigger"].startswith("slow steps: 3 in a row took 1.1 s each, and usually 500 ms")
    assert [seen["id"] for seen in job.coordinator.run("list", "--json").lines] == [manifest["id"]]


def test_a_step_schedule_fires_at_the_right_steps(job):
    create = ["schedule", "create", "--job", "train", "--every-steps", 20, "--count", 2, "--min-gap", "0s"]
    create += ["--duration", "300ms", "--json"]
    refused = job.coordinator.run(*create)
    assert (refused.status, "reports no steps" in refused.stderr) == (2, True), refused
    job.report(1, USUAL)
    schedule = job.coordinator.run(*create).json

    for count in (1, 2):
        job.report(19, USUAL)
        job.report(1, USUAL)
        last = manifests(job.coordinator.logdir, count)[-1]
        assert job.coordinator.run("wait", last["id"]).status == 0
        assert last["trigger"] == f"schedule {schedule['id']} at step {20 * count}"
