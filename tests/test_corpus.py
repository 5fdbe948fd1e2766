"""Steps and findings on recordings of a real four-process JAX job, against what the job itself measured."""

import json

import pytest
from corpus.score import LOSS_TOLERANCE, Score
from corpus.truth import Truth
from harness.xplane import XSpace, encode


@pytest.fixture
def analyse(replay):
    """Checks what must hold of every report."""

    def run(name):
        truth, report = replay(f"corpus-{name}")
        score = Score(Truth(**truth), report)
        assert "step" not in score.misses, (truth, report["step_time_ms"])
        assert all(0 <= found["share"] <= 1 for found in score.findings)
        assert score.blamed <= set(score.truth.hosts), report["findings"]
        return score

    return run


def answer(score):
    return score.report["verdict"], score.findings[0]["kind"], sorted(score.findings[0]["ranks"])


@pytest.mark.parametrize(("shape", "device_ms"), [("maxtext", 150), ("every_tenth", 60), ("unmarked", 70)])
def test_a_step_is_a_run_on_the_device_and_not_its_dispatch(analyse, shape, device_ms):
    score = analyse(shape)

    assert (score.report["verdict"], score.findings) == ("healthy", [])
    assert len(score.report["compared_steps"]) == pytest.approx(score.truth.steps, abs=2)
    assert [host["compute_ms"] for host in score.report["hosts"]] == pytest.approx([device_ms] * 4, rel=0.05)


@pytest.mark.parametrize(
    "name",
    [
        "every_tenth-slow_device",
        "unmarked-slow_device",
        "evals-slow_device",
        "nested-slow_input",
        "unnumbered-slow_input",
        "run_ahead-slow_input",
    ],
)
def test_the_slow_host_is_named_with_the_time_that_it_costs(analyse, name):
    score = analyse(name)

    assert answer(score) == ("straggler", "slow_host", [2])
    assert abs(score.loss_error) < LOSS_TOLERANCE, (score.truth, score.match)
    assert score.report["straggler"]["slow_steps"] >= 0.8 * len(score.report["compared_steps"])


def test_the_time_before_a_late_profiler_started_is_no_silence_of_the_job(recording, sliceprof):
    session, late_ms = recording("corpus-unmarked").session, 2000
    on_time = sliceprof("report", session, "--json").json
    manifest = json.loads((session / "manifest.json").read_text())
    manifest["window"]["duration_ms"] += late_ms
    for target in manifest["targets"]:
        target["shift_ns"] += late_ms * 10**6
        space = XSpace.FromString((session / target["file"]).read_bytes())
        for line in (line for plane in space.planes for line in plane.lines):
            line.timestamp_ns += late_ms * 10**6
        (session / target["file"]).write_bytes(encode(space))
    (session / "manifest.json").write_text(json.dumps(manifest))

    late = sliceprof("report", session, "--json").json

    assert late["step_periods_ms"] == on_time["step_periods_ms"] != []


def test_the_hosts_that_wait_at_an_unannotated_barrier_are_never_named(analyse):
    score = analyse("barrier-slow_input")

    assert answer(score) == ("straggler", "slow_host", [2])
    assert abs(score.loss_error) < LOSS_TOLERANCE, (score.truth, score.match)


def test_a_job_whose_readers_are_all_slow_is_host_bound(analyse):
    score = analyse("maxtext-slow_readers")

    assert answer(score) == ("bottleneck", "host_bound", [])
    assert score.match["share"] == pytest.approx(score.truth.share, abs=0.1)


@pytest.mark.parametrize(("shape", "pause_ms"), [("blocking", 1000), ("maxtext", 2000)])
def test_one_pause_is_named_with_its_host_step_and_length(analyse, shape, pause_ms):
    score = analyse(f"{shape}-pause")

    steps, periods = score.report["compared_steps"], score.report["step_periods_ms"]
    assert answer(score)[1:] == ("pause", [2])
    assert score.match["lost_ms_per_step"] * len(steps) == pytest.approx(pause_ms, rel=LOSS_TOLERANCE)
    assert f"step {steps[periods.index(max(periods))]}" in score.report["finding"]


def test_pauses_that_go_from_host_to_host_blame_none(analyse):
    score = analyse("blocking-rotating")

    assert answer(score) == ("bottleneck", "rotating_pauses", [])
    assert score.match["share"] == pytest.approx(score.truth.share, abs=0.1)


def test_a_heavy_stage_is_no_slow_host(analyse):
    score = analyse("fill_drain-uneven")

    assert (answer(score), score.report["stragglers"]) == (("bottleneck", "uneven_stages", [2, 3]), [])


def test_a_slow_host_in_the_light_stage_is_found_among_its_peers(analyse):
    score = analyse("fill_drain-slow_device")

    assert answer(score) == ("straggler", "slow_host", [1])
    assert abs(score.loss_error) < LOSS_TOLERANCE, (score.truth, score.match)


def test_a_throttled_host_has_a_slow_link(analyse):
    assert answer(analyse("large_collectives-slow_link")) == ("straggler", "slow_link", [3])


def test_a_hang_that_begins_in_the_window_names_who_stopped_first(analyse):
    assert answer(analyse("maxtext-hang_read")) == ("stalled", "stopped", [2])


def test_steps_that_a_window_of_the_jobs_own_cuts_give_no_figure(replay):
    truth, report = replay("corpus-maxtext-own_window")

    assert [host["compute_ms"] for host in report["hosts"]] == pytest.approx(
        [truth["device_ms"]] * 4, rel=0.05
    )


def test_a_job_that_ends_its_own_trace_after_a_long_checkpoint_does_not_hang(replay):
    _, report = replay("pause_at_the_edge")

    assert "stopped" not in [found["kind"] for found in report["findings"]]
    assert "the job paused or stopped at its edge" in str([report["finding"], report["notes"]])


@pytest.fixture
def compare(recording, sliceprof):
    def run(*names):
        sessions = [recording(f"corpus-{name}").session for name in names]
        return sliceprof("compare", *sessions, "--max-regression", "5%", "--json")

    return run


def test_the_gate_fails_a_slower_device_behind_a_loop_that_runs_ahead(compare):
    compared = compare("every_tenth", "every_tenth-slow_devices")

    first = compared.json["ops"][0]
    assert (compared.status, first["name"].partition(".")[0]) == (4, "ffi_call")
    assert first["new_ms"] - first["base_ms"] == pytest.approx(60, rel=0.05)


def test_the_gate_leads_with_slow_input_and_not_with_the_wait_that_it_shortens(compare):
    compared = compare("maxtext", "maxtext-slow_readers")

    first = compared.json["ops"][0]
    assert (compared.status, first["name"]) == (4, "unannotated host time")
    assert first["new_ms"] - first["base_ms"] == pytest.approx(150, rel=LOSS_TOLERANCE)
