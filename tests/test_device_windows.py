"""Device tracers that fail, start late, stop late or drop events, behind real JAX's plugin interface."""

import json

import pytest
from harness import Lab
from harness.device_tracer import FOLLOW_FAULTS, INSTALL
from harness.lone_job import LoneJob


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    with Lab(tmp_path_factory.mktemp("tracer")) as lab:
        yield LoneJob(lab, setup=INSTALL, each_step=FOLLOW_FAULTS)


@pytest.fixture
def capture(job, direct):
    """The manifest's word on the job's trace, and its warnings about devices."""

    def run(*flags, **faults):
        (job.folder / "faults.new").write_text(json.dumps(faults))
        (job.folder / "faults.new").rename(job.folder / "faults")
        job.assert_steps_on()
        result = direct([job.address], "--duration", "1s", *flags)
        assert (result.status, result.outcomes) == (0, ["captured"]), result
        (target,) = result.json["targets"]
        return target, [warning for warning in target.get("warnings", []) if "device" in warning]

    return run


def test_a_tracer_that_fails_to_start_is_named_and_the_hosts_events_are_kept(capture):
    _, [warning] = capture(fails=True)

    assert "device tracer would not start" in warning
    assert capture("--device-tracer-level", 0, fails=True)[1] == []


def test_a_late_tracer_counts_towards_the_skew_but_does_not_shift_the_file(capture):
    target, [warning] = capture(start_secs=1.5)

    assert "started late" in warning
    # The shift aligns the whole file, whose host events began that much earlier.
    assert target["start_delay_us"] - target["shift_ns"] / 1000 > 1.4e6


def test_a_tracer_that_stops_late_has_not_filled_its_buffer(capture):
    assert not [warning for warning in capture(stop_secs=2)[1] if "buffer" in warning]


def test_dropped_events_show_though_xla_discards_the_plugins_own_warning(capture):
    assert [warning for warning in capture(drops=True)[1] if "cover the first" in warning]
