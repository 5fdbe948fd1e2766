"""`--steps` when its probe for the step time goes wrong."""

from harness import Coordinator, StandIn


def test_another_host_is_probed_when_the_first_fails(lab):
    broken, healthy = StandIn(lab, "--fault", "corrupt"), StandIn(lab)
    coordinator = Coordinator(lab)
    coordinator.agents([broken.address, healthy.address])

    result = coordinator.capture("--steps", 5)

    assert (result.status, result.outcomes) == (3, ["failed", "captured"]), result
    assert "corrupt" in result.json["targets"][0]["message"]
    assert len(result.json["common_steps"]) >= 5


def test_a_hung_job_is_not_blamed_on_its_step_markers(lab):
    profiler, coordinator = StandIn(lab, "--fault", "empty"), Coordinator(lab)
    coordinator.agents([profiler.address])

    result = coordinator.capture("--steps", 5)

    assert (result.status, result.json["reason"]) == (1, "NothingCaptured"), result
    assert "hung" in result.json["message"]
    assert sum(call["duration_ms"] for call in profiler.calls("window")) < 15_000


def test_a_window_that_fell_between_two_bursts_of_steps_is_made_longer_and_then_kept(lab, direct):
    result = direct([StandIn(lab, "--fault", "empty-if-short").address], "--steps", 2)

    assert (result.status, result.outcomes) == (0, ["captured"]), result
    assert len(result.json["common_steps"]) >= 2
