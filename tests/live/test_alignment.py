"""How closely real hosts' windows and their device tracers line up."""

from collections import defaultdict
from statistics import median

import pytest
from harness import Coordinator
from harness.lone_job import LoneJob
from harness.viewer import XProf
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


def test_a_tracer_that_stops_late_is_no_skew(with_tracer, direct):
    result = direct([with_tracer(stop_secs=2).address], "--duration", "1s")

    assert result.outcomes == ["captured"], result
    assert result.json["targets"][0]["start_delay_us"] < 0.4e6


def test_steps_are_those_that_the_device_tracer_saw(with_tracer, direct):
    result = direct([with_tracer(start_secs=0.3).address], "--steps", 5)

    [file] = result.session.glob("*.xplane.pb")
    planes = {plane.name: plane for plane in ProfileData.from_file(str(file)).planes}
    ops = [event for line in planes["/device:TPU:0"].lines for event in line.events]
    markers = [event for line in planes["/host:CPU"].lines for event in line.events if event.name == "train"]
    # The job's program runs as its marker ends.
    seen = {int(dict(marker.stats)["step_num"]) for marker in markers if marker.end_ns > ops[0].start_ns}
    assert len(result.json["common_steps"]) >= 5, result
    assert seen >= set(result.json["common_steps"])


def test_in_xprof_a_collective_ends_together_on_all_hosts_even_when_one_started_late(lab, jax_job):
    coordinator = Coordinator(lab)

    result = jax_job.capture_with_a_late_host(coordinator, 2)

    assert result.json["start_skew_us"] > 200e3
    ends = defaultdict(list)
    for event in XProf(lab, coordinator.logdir).trace_events(result.json["session"]):
        if event.get("name", "").startswith("psum") and event["ph"] == "X":
            ends[event["pid"]].append(event["ts"] + event["dur"])
    fewest, *others = sorted(ends.values(), key=len)
    # The hosts share two cores, so single ends scatter; a wrong alignment would move them all.
    gaps_us = [median(min((end - own for end in other), key=abs) for own in fewest) for other in others]
    uncertainty_us = result.json["start_skew_uncertainty_us"]
    assert len(gaps_us) == 3
    assert max(map(abs, gaps_us)) < 1000 + uncertainty_us
