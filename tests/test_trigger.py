"""The slow-step trigger, given made-up step times through the agent's endpoint, and on a real job."""

import contextlib
import itertools
import re

import pytest
from harness import ROOT, Coordinator, StandIn, free_port, wait_for
from harness.injob import listening_agents, manifests, script

from sliceprof import _agent
from sliceprof._lease import Lease

RULE = {"factor": 2, "sustain": 3, "cooldown_ns": 0, "budget": 100, "window_ns": 100_000_000}
USUAL, SLOW = 1, 10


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
        self.report(30, USUAL, **rule)
        return bool(self.report(3, SLOW, **rule)["notes"])

    def keeps_quiet(self, **rule):
        """For longer than the aftermath of a capture."""
        with contextlib.suppress(TimeoutError):
            return not wait_for(lambda: self.triggers(**rule), "a capture", seconds=2, every=0.2)
        return True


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
    job.report(30, USUAL)
    job.be(1)
    lease = Lease()
    # The agent tells the coordinator of the lease after it has answered, and this takes longer.
    job.coordinator.wait_for_agents(2)
    assert job.keeps_quiet()

    lease.release()
    wait_for(job.triggers, "a later slowdown to be captured", every=0.2)


def test_cooldown_and_budget_outlast_a_restart_of_the_coordinator(job):
    assert job.triggers()
    manifests(job.coordinator.logdir)
    job.coordinator.process.kill()
    job.coordinator.process.start()
    job.coordinator.wait_for_agents(2)

    assert job.keeps_quiet(budget=1)
    assert not job.triggers(cooldown_ns=3600 * 10**9)
    wait_for(lambda: job.triggers(budget=2), "the rest of the budget to be used", every=0.2)


def test_only_the_lowest_rank_is_heard_until_it_falls_silent(job):
    assert job.report(1, USUAL, rank=1)["pause_ms"] == 0
    assert job.report(1, USUAL, rank=0)["pause_ms"] == 0
    assert job.report(1, USUAL, rank=1)["pause_ms"] > 0
    wait_for(lambda: job.report(1, USUAL, rank=1)["pause_ms"] == 0, "rank 1 to take over", every=0.2)


@pytest.mark.parametrize(("rule", "cause"), [({"factor": 1}, "above 1"), ({"window_ns": 10**15}, "duration")])
def test_a_rule_that_cannot_work_is_refused_before_any_slowdown(job, rule, cause):
    with pytest.raises(_agent.Error, match=cause):
        job.report(1, USUAL, **rule)


def test_a_real_job_that_waits_every_tenth_step_is_captured_only_when_its_device_slows(lab, tmp_path):
    coordinator, port, endpoint = Coordinator(lab), free_port(), f"127.0.0.1:{free_port()}"
    listening_agents(coordinator, [f"127.0.0.1:{port}"], [endpoint])
    code = f"""
        import itertools, pathlib, jax
        from corpus import device

        jax.profiler.start_server({port})
        chip = device.Device(pathlib.Path("{tmp_path}/steps.log"))
        chip.configure(0, dict(train=30, eval=150))
        train, evaluate = (jax.jit(lambda x, t=t: device.call(t, x) @ x) for t in ("train", "eval"))
        state = jax.numpy.eye(128)
        reporter = sliceprof.StepReporter(sliceprof.SlowSteps())
        for step in itertools.count():
            reporter.step(step)
            state = train(state)
            if step % 10 == 0:
                state.block_until_ready()
            if step % 40 == 0:
                evaluate(state).block_until_ready()
            if step == 130:
                chip.configure(0, dict(train=120, eval=150))
    """
    path = f"{ROOT / 'python'}:{ROOT / 'tests/lab'}"
    script(lab, code, {"SLICEPROF_AGENT": endpoint, "SLICEPROF_PORT": str(port), "PYTHONPATH": path})
    (manifest,) = manifests(coordinator.logdir)

    said = re.search(r"3 cycles of 10 steps .* up to step (\d+) they took (\d+) ms", manifest["trigger"])
    assert said, manifest["trigger"]
    assert 150 < int(said[1]) <= 170
    assert int(said[2]) >= 120
