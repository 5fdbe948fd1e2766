"""What the hook and the agent see of a real job of two ranks, while the test holds one of them at a line."""

import contextlib
import os
import signal

import pytest
from harness import CannotRunHereError, Coordinator, Lab, wait_for
from harness.jax_versions import NEWEST, python_with_jax
from harness.stalls import StallingJob, by_rank, place, step_on, take_stacks

WAITING, OUTSIDE = "waiting_on_jax", "outside_jax"


def start(lab, loop="blocking", **options):
    return StallingJob(Coordinator(lab, "--stall-after", "0"), loop, 2, **options)


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    with Lab(tmp_path_factory.mktemp("held")) as lab:
        yield start(lab)


def stacks_once(job, rank, words):
    """The report on the first stacks that show the rank there, and that find the job no longer stepping."""

    def has_arrived():
        report = take_stacks(job.coordinator)
        if "may not read" in str(report["groups"]):
            raise CannotRunHereError("this machine does not let the agent read another process")
        is_there = words in by_rank(report, "summary")[rank]
        return is_there and "the job is stepping" not in report["finding"] and report

    return wait_for(has_arrived, f"rank {rank} to be held in {words}", 120, every=0.5)


@contextlib.contextmanager
def held(job, order, words, rank=1):
    step_on(job)
    job.order(order, rank)
    try:
        yield stacks_once(job, rank, words)
    finally:
        job.release([rank])


def culprits(report):
    return [(finding["kind"], finding["ranks"]) for finding in report["findings"]]


@pytest.mark.parametrize(
    ("order", "words", "activity"),
    [
        ("lock", place("lock"), OUTSIDE),
        ("pipe", place("pipe"), OUTSIDE),
        ("iterate", place("iterate"), OUTSIDE),
        ("all device_barrier", place("sleep"), OUTSIDE),
        ("all service_barrier", place("sleep"), OUTSIDE),
        ("trace", "in <lambda>", "compiling"),
        ("keep_gil", f"keeping the GIL in {place('keep_gil')}", "silent"),
    ],
    ids=["lock", "pipe", "iterate", "device barrier", "service barrier", "compiling", "GIL"],
)
def test_a_held_rank_is_seen_at_its_line_and_its_peer_waits_on_jax(job, order, words, activity):
    with held(job, order, words) as report:
        assert (by_rank(report, "activity"), culprits(report)) == ([WAITING, activity], [("hang", [1])])


def test_a_rank_that_a_signal_has_stopped_is_seen_to_be(job):
    step_on(job)
    job.ranks[1].signal(signal.SIGSTOP)
    try:
        assert culprits(stacks_once(job, 1, "stopped by a signal")) == [("hang", [1])]
    finally:
        job.ranks[1].signal(signal.SIGCONT)


def test_the_hooks_events_do_not_fill_the_trace_of_a_hung_job_and_its_stacks_give_the_finding(job):
    with held(job, "sleep", place("sleep")):
        results = [job.coordinator.capture("--python_tracer_level", level) for level in (0, 1)]

    for result in results:
        assert result.outcomes == ["empty"] * 2, result
        assert "(rank 1) is in " + place("sleep") in result.json["finding"], result


@pytest.mark.parametrize(("version", "loop"), [("0.4.38", "async"), (NEWEST, "blocking")])
def test_the_oldest_and_the_newest_jax_show_who_waits_and_who_raised(lab, version, loop):
    python, paths = python_with_jax(version)
    job = start(lab, loop, python=python, env={"PYTHONPATH": os.pathsep.join(map(str, paths))})
    # In the asynchronous loop, rank 1 then waits to dispatch.
    with held(job, "lock", place("lock"), rank=0) as report:
        assert (by_rank(report, "activity"), culprits(report)) == ([OUTSIDE, WAITING], [("hang", [0])])

    job.order("raise", 1)

    assert culprits(stacks_once(job, 1, f"raised KeyError in {place('main')}")) == [("hang", [1])]
    assert not [file for file in job.coordinator.logdir.rglob("*.json") if "a secret" in file.read_text()]


def test_an_orderly_end_is_no_hang_however_long_one_rank_takes(lab):
    job = start(lab)
    with held(job, "all finish", place("write_out"), rank=0) as report:
        assert (by_rank(report, "activity"), culprits(report)) == ([OUTSIDE, "exiting"], [])

    assert [rank.wait() for rank in job.ranks] == [0, 0]
    status = job.wait_for_status(lambda now: now["state"] == "gone", "the end")
    assert "hang" not in [incident["kind"] for incident in status["incidents"]]
