"""Schedules and the slow-step trigger, on the steps of a real job that uses the Python package."""

import pytest
from harness import Coordinator
from harness.injob import ClientJob, listening_agents, manifests

REPORT_STEPS = "reporter = sliceprof.StepReporter({}); each_step.append(reporter.step)"


@pytest.fixture
def coordinator(lab):
    return Coordinator(lab)


@pytest.fixture
def job(lab, coordinator):
    job = ClientJob(lab, 3)
    listening_agents(coordinator, job.addresses, job.endpoints)
    return job


def test_a_step_schedule_fires_at_the_right_steps(job, coordinator):
    create = ["schedule", "create", "--job", "train", "--every-steps", 20, "--count", 2, "--min-gap", "1ms"]
    create += ["--duration", "500ms", "--json"]

    job.run("input_secs = 0.1;" + REPORT_STEPS.format(""))
    job.take_steps(5)
    schedule = coordinator.run(*create).json
    sessions = manifests(coordinator.logdir, 2)

    for session in sessions:
        fired = int(session["trigger"].removeprefix(f"schedule {schedule['id']} at step "))
        # A loaded machine may be late with a report, or skip a turn, but it stays on the beat.
        assert fired >= schedule["next_step"] and (fired - schedule["next_step"]) % 20 <= 5
        assert session["state"] == "succeeded"
        assert fired <= session["common_steps"][0] <= fired + 20


def test_a_slowdown_triggers_exactly_one_capture_which_says_why(job, coordinator):
    rule = "sliceprof.SlowSteps(factor=4, sustain=4, cooldown_secs=0, budget=10, duration_secs=1.5)"
    job.run(REPORT_STEPS.format(rule))
    job.take_steps(50)
    slow_from = job.run("input_secs = 0.5; result = step", [2])[0]
    (session,) = manifests(coordinator.logdir)
    job.take_steps(7)

    assert [seen["id"] for seen in coordinator.run("list", "--json").lines] == [session["id"]]
    assert session["trigger"].startswith("slow steps: 4 in a row took")
    assert session["state"] == "succeeded" and session["common_steps"][0] > slow_from
    assert f"taking capture {session['id']}" in job.log()


def test_a_trace_that_the_job_takes_itself_names_its_slow_rank(job, coordinator):
    job.run("input_secs = 0.15", [2])
    job.run(
        f"""
        profiler = sliceprof.Profiler(all_processes=True, steps=12)
        each_step.append(lambda step: step >= {job.step + 10} and profiler.step(step))
        """
    )

    assert "worker-2" in manifests(coordinator.logdir)[0]["finding"]
