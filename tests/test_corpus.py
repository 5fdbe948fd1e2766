"""Steps and findings on a real four-process JAX job, against what the job itself measured.

The tolerances are wide enough for a loaded machine. The accuracy benchmarks hold the narrow ones.
"""

import json
import time

import pytest
from corpus import scenarios
from corpus.job import CorpusJob
from corpus.link import own_network
from corpus.plan import Plan
from corpus.scenarios import Scenario, healthy, planted
from corpus.score import Score
from harness import Lab, Outcome, StandIn, wait_for


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    with own_network(Lab(tmp_path_factory.mktemp("corpus")), "corpus") as lab:
        yield CorpusJob(lab)


@pytest.fixture
def analyse(job, sliceprof, tmp_path):
    """Captures a scenario, and checks what must hold of every report."""

    def run(scenario):
        capture, truth = job.record(scenario, tmp_path / "logs")
        report = sliceprof("report", capture.session, "--json").json
        score = Score(truth, report)
        assert report["finding"] == capture.json["finding"]
        assert report["step_time_ms"] == pytest.approx(truth.step_ms, rel=0.15)
        assert all(0 <= found["share"] <= 1 for found in score.findings)
        assert score.is_right if truth.kind else not score.blamed, (truth, report["findings"])
        assert score.match is None or sorted(score.match["ranks"]) == truth.ranks
        return score

    return run


def test_a_step_is_not_its_dispatch(analyse):
    score = analyse(healthy("maxtext", 150))

    assert len(score.report["compared_steps"]) == pytest.approx(score.truth.steps, abs=2)
    assert [host["compute_ms"] for host in score.report["hosts"]] == pytest.approx([150] * 4, rel=0.15)


@pytest.mark.parametrize(
    ("shape", "fault"),
    [
        ("every_tenth", "slow_device"),
        ("unmarked", "slow_device"),
        ("evals", "slow_device"),
        ("nested", "slow_input"),
        ("unnumbered", "slow_input"),
        ("run_ahead", "slow_input"),
    ],
)
def test_the_slow_host_is_named_with_the_time_that_it_costs(job, analyse, shape, fault):
    score = analyse(job.scenario(shape, fault, share=0.45))

    assert abs(score.loss_error) < 0.4, (score.truth, score.match)
    assert score.report["verdict"] == "straggler"
    assert score.report["straggler"]["slow_steps"] >= 0.8 * len(score.report["compared_steps"])


def test_the_hosts_that_wait_at_an_unannotated_barrier_are_never_named(job, sliceprof, tmp_path):
    capture, truth = job.record(job.scenario("barrier", "slow_input", share=0.45), tmp_path / "logs")
    first = sliceprof("report", capture.session, "--json").json["findings"][0]

    # Hosts that the slow reader paces can look just as if their own readers did.
    assert (first["kind"], first["ranks"]) in [("slow_host", truth.ranks), ("host_bound", [])]
    assert first["share"] == pytest.approx(truth.share, abs=0.2)


def test_a_job_whose_readers_are_all_slow_is_host_bound(job, analyse):
    score = analyse(job.scenario("maxtext", "starved", share=0.5))

    assert score.report["verdict"] == "bottleneck"
    assert score.match["share"] == pytest.approx(score.truth.share, abs=0.2)


@pytest.mark.parametrize(("shape", "pause_ms"), [("blocking", 1000), ("maxtext", 2000)])
def test_one_pause_is_named_with_its_host_step_and_length(analyse, shape, pause_ms):
    score = analyse(planted(healthy(shape).plan, "checkpoint", "pause", 2, pause_ms))

    steps, periods = score.report["compared_steps"], score.report["step_periods_ms"]
    assert score.match["lost_ms_per_step"] * len(steps) == pytest.approx(pause_ms, rel=0.25)
    assert f"step {steps[periods.index(max(periods))]}" in score.report["finding"]


def test_pauses_that_go_from_host_to_host_blame_none(job, analyse):
    score = analyse(job.scenario("blocking", "rotating", share=0.45))

    assert score.match["share"] == pytest.approx(score.truth.share, abs=0.15)


def test_a_heavy_stage_is_no_slow_host(analyse):
    uneven = Plan("fill_drain", 85, imbalance_ms=25)

    score = analyse(Scenario(uneven, uneven, "uneven_stages", scenarios.HEAVY_STAGE))

    assert (score.report["verdict"], score.report["stragglers"]) == ("bottleneck", [])


def test_a_slow_host_in_the_light_stage_is_found_among_its_peers(analyse):
    score = analyse(planted(Plan("fill_drain", 85, imbalance_ms=25), "device", "slow_host", 1, 45))

    assert abs(score.loss_error) < 0.4


def test_a_throttled_host_has_a_slow_link(job, analyse):
    score = analyse(job.scenario("large_collectives", "slow_link", share=0.5, rank=3))

    assert score.report["verdict"] == "straggler"


def test_the_job_does_not_take_throttled_steps_for_its_healthy_pace(job):
    scenario = job.scenario("large_collectives", "slow_link", share=0.5)
    with job.running(scenario):
        last_throttled = time.time()

    job.switch(scenario.mended)

    assert 0 < sum(job.periods_ms()) / 1000 < time.time() - last_throttled


def test_a_hang_that_begins_in_the_window_names_who_stopped_first(job, analyse):
    score = analyse(job.scenario("maxtext", "hang_read"))

    assert (score.report["verdict"], score.answer) == ("stalled", "hang")


@pytest.mark.parametrize("scenario", [healthy("maxtext", 600), healthy("every_tenth"), healthy("unmarked")])
def test_steps_records_five_whole_steps_of_the_device(job, tmp_path, scenario):
    capture, truth = job.record(scenario, tmp_path, "--steps", 5, "--attempts", 6)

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


def test_steps_that_a_window_of_the_jobs_own_cuts_give_no_figure(job, sliceprof, tmp_path):
    options = {"steps": 5, "skip_first_steps": 6, "all_processes": True, "logdir": str(tmp_path)}
    job.switch(Plan("maxtext", 250, profiler=json.dumps(options)))
    wait_for(lambda: len(list(tmp_path.rglob("*.xplane.pb"))) == 4, "the job's four traces")

    report = sliceprof("report", tmp_path, "--json").json

    assert [host["compute_ms"] for host in report["hosts"]] == pytest.approx([250] * 4, rel=0.1)


def test_the_gate_fails_a_slower_device_behind_a_loop_that_runs_ahead(job, sliceprof, tmp_path):
    base = healthy("every_tenth")
    job.record(base, tmp_path / "base")
    job.record(planted(base.plan, "device", None, None, base.plan.device_ms), tmp_path / "new")

    compared = sliceprof("compare", tmp_path / "base", tmp_path / "new", "--max-regression", "5%", "--json")

    first = compared.json["ops"][0]
    assert (compared.status, first["name"].partition(".")[0]) == (4, "ffi_call")
    assert first["new_ms"] - first["base_ms"] == pytest.approx(base.plan.device_ms, rel=0.2)


def test_the_gate_leads_with_slow_input_and_not_with_the_wait_that_it_shortens(job, sliceprof, tmp_path):
    base = healthy("maxtext")
    job.record(base, tmp_path / "base")
    job.record(planted(base.plan, "input", "host_bound", None, 160), tmp_path / "new")

    compared = sliceprof("compare", tmp_path / "base", tmp_path / "new", "--max-regression", "5%", "--json")

    first = compared.json["ops"][0]
    assert (compared.status, first["name"]) == (4, "unannotated host time")
    assert first["new_ms"] > first["base_ms"] + 30
