"""`--steps` on real jobs, whose pace may change between the probe and the window."""

import sys
import time

import pytest
from corpus.job import CorpusJob
from corpus.link import own_network
from corpus.scenarios import healthy, planted
from harness import ROOT, Coordinator, JaxJob, Lab, Outcome, StandIn, free_port
from harness.exports import events


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    with own_network(Lab(tmp_path_factory.mktemp("corpus")), "corpus") as lab:
        yield CorpusJob(lab)


@pytest.mark.parametrize("scenario", [healthy("maxtext", 600), healthy("every_tenth"), healthy("unmarked")])
def test_steps_records_five_whole_steps_of_the_device(job, tmp_path, scenario):
    capture, truth = job.record(scenario, tmp_path, "--steps", 5)

    assert 5 <= len(capture.json["common_steps"]) <= 8
    assert 5 <= truth.steps <= 10


def test_steps_probes_another_host_when_the_first_fails(job, tmp_path):
    job.switch(healthy("maxtext").plan)
    addresses = ",".join([StandIn(job.lab, "--fault", "corrupt").address, *job.addresses])

    capture = Outcome.of(
        job.lab, "capture", "--service_addr", addresses, "--logdir", tmp_path, "--steps", 5, "--json"
    )

    assert capture.outcomes == ["failed", *["captured"] * 4], capture
    assert len(job.periods_ms(capture.session)) >= 5


def test_steps_does_not_blame_the_markers_for_a_job_that_hangs(job, tmp_path):
    with job.running(planted(healthy("maxtext").plan, "hang-lock", "hang", 2, every=10)):
        job.wait_until_stalled()
        capture = job.capture(tmp_path, "--steps", 5, "--max-step-time", "500ms")

    assert capture.status == 1
    assert capture.json["reason"] != "NoStepMarkers"
    assert "StepTraceAnnotation" not in capture.json["message"]


def test_the_job_does_not_take_throttled_steps_for_its_healthy_pace(job):
    scenario = job.scenario("large_collectives", "slow_link", share=0.5)
    with job.running(scenario):
        last_throttled = time.time()

    job.switch(scenario.mended)

    assert 0 < sum(job.periods_ms()) / 1000 < time.time() - last_throttled


def test_steps_gives_the_same_whole_steps_on_every_host_of_an_unchanged_job(lab):
    job = JaxJob(lab, 3, "--input-ms", 80)
    coordinator = Coordinator(lab)
    coordinator.agents(job.addresses)

    result = coordinator.capture("--steps", 5)

    common = result.json["common_steps"]
    assert (result.status, common) == (0, list(range(common[0], common[-1] + 1))), result
    assert 5 <= len(common) <= 8
    reduced = []
    for file in result.session.glob("*.xplane.pb"):
        found = [(event.name, dict(event.stats)) for event in events(file)]
        reduced.append({stats["run_id"] for name, stats in found if name.startswith("psum")})
        # A step is a run on the devices. The loop is asynchronous, so an edge can cut a whole step's marker.
        assert {int(stats["step_num"]) for name, stats in found if name == "train"} >= set(common[1:-1])
    assert len(set.intersection(*reduced)) >= len(common)
    assert list(result.session.parent.iterdir()) == [result.session]


def test_steps_needs_no_markers(lab, direct):
    job = JaxJob(lab, 1, "--no-step-markers", "--input-ms", 80)

    result = direct(job.addresses, "--steps", 5)

    assert result.status == 0, result
    [file] = result.session.glob("*.xplane.pb")
    runs = {stats["run_id"] for event in events(file) if "hlo_module" in (stats := dict(event.stats))}
    assert 5 <= len(result.json["common_steps"]) <= len(runs) <= 11


def test_a_probe_with_one_whole_step_does_not_take_its_small_programs_for_another_loop(lab, direct):
    port = free_port()
    loop = [sys.executable, ROOT / "tests/lab/jobs/plain_loop.py", "--server", port, "--step-secs", 1]
    lab.spawn("job", *loop).wait_to_say("ready", 120)

    result = direct([f"127.0.0.1:{port}"], "--steps", 2)

    assert result.status == 0 and result.json["window"]["duration_ms"] > 2000, result
