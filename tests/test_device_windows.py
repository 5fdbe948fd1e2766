"""Device tracers that fail, start late, stop late or drop events, behind real JAX's plugin interface."""

import pytest
from harness.lone_job import LoneJob
from jax.profiler import ProfileData


@pytest.fixture
def with_tracer(lab):
    def start(**faults):
        setup = f"""
            from harness.device_tracer import Tracer, install
            install(Tracer(**{faults}))
            jax.profiler.start_server(port)
            """
        return LoneJob(lab, setup=setup)

    return start


def device_warnings(result, rank=0):
    return [warning for warning in result.json["targets"][rank].get("warnings", []) if "device" in warning]


def test_a_tracer_that_fails_to_start_is_named_and_the_hosts_events_are_kept(with_tracer, direct):
    job = with_tracer(fails=True)

    result = direct([job.address], "--duration", "1s")

    assert (result.status, result.outcomes) == (0, ["captured"]), result
    [warning] = device_warnings(result)
    assert "device tracer would not start" in warning
    job.assert_steps_on()
    assert device_warnings(direct([job.address], "--device-tracer-level", 0)) == []


def test_the_skew_is_that_of_the_device_events(with_tracer, direct):
    result = direct([with_tracer().address, with_tracer(start_secs=1.5).address], "--duration", "1s")

    assert result.outcomes == ["captured"] * 2, result
    assert 1.2e6 < result.json["start_skew_us"] < 2.5e6
    [warning] = device_warnings(result, 1)
    assert "started late" in warning
    # The shift aligns the whole file, and its host events began on time.
    assert result.json["targets"][1]["shift_ns"] < 0.5e9


def test_a_device_that_is_idle_at_first_is_no_skew(with_tracer, direct):
    result = direct([with_tracer(idle_secs=0.8).address], "--duration", "2s")

    assert result.json["targets"][0]["start_delay_us"] < 0.4e6, result


def test_a_tracer_that_stops_late_has_not_filled_its_buffer(with_tracer, direct):
    result = direct([with_tracer(stop_secs=2).address], "--duration", "1s")

    assert result.outcomes == ["captured"], result
    assert not [warning for warning in device_warnings(result) if "buffer" in warning]
    assert result.json["targets"][0]["start_delay_us"] < 0.4e6


def test_dropped_events_show_though_xla_discards_the_plugins_own_warning(with_tracer, direct):
    result = direct([with_tracer(drops=True).address], "--duration", "1s")

    assert [warning for warning in device_warnings(result) if "cover the first" in warning], result


def test_steps_are_those_that_the_device_tracer_saw(with_tracer, direct):
    result = direct([with_tracer(start_secs=0.3).address], "--steps", 5, "--attempts", 8)

    [file] = result.session.glob("*.xplane.pb")
    planes = {plane.name: plane for plane in ProfileData.from_file(str(file)).planes}
    ops = [event for line in planes["/device:TPU:0"].lines for event in line.events]
    markers = [event for line in planes["/host:CPU"].lines for event in line.events if event.name == "train"]
    # The job's program runs as its marker ends.
    seen = {int(dict(marker.stats)["step_num"]) for marker in markers if marker.end_ns > ops[0].start_ns}
    assert len(result.json["common_steps"]) >= 5, result
    assert seen >= set(result.json["common_steps"])
