"""XLA aborts a job whose reply passes 2 GiB. No route of a capture lets it come to that."""

import sys

import pytest
from harness import Coordinator, Outcome, StandIn, free_port
from harness.oversized import FLOOD, assert_steps_on
from harness.run import run
from harness.strangers import TwoHosts


@pytest.mark.parametrize("is_under_run", [True, False], ids=["under run", "through an agent"])
def test_a_real_job_steps_on_after_a_window_of_over_2_gib(lab, is_under_run):
    coordinator, port = Coordinator(lab), free_port()
    if is_under_run:
        job = run(lab, sys.executable, "-c", FLOOD, 15, coordinator=coordinator)
        coordinator.wait_for_agents(1)
    else:
        job = lab.spawn("job", sys.executable, "-c", FLOOD, 15, port)
        coordinator.agents([f"127.0.0.1:{port}"])
    job.wait_to_say("step")
    capture = coordinator.start("capture", "--job", "train", "--open-ended", "--json")
    job.wait_to_say("full")

    coordinator.run("stop", coordinator.run("list", "--json").json["id"])

    result = Outcome(capture)
    assert_steps_on(job)
    assert result.outcomes == ["failed"], result
    assert "2 GiB" in result.json["targets"][0]["message"]


def test_from_another_host_a_window_that_would_abort_the_job_is_shortened(lab):
    with TwoHosts(lab) as hosts:
        profiler = StandIn(hosts.far, "--host", hosts.far.address, "--mib-per-second", 2000)
        flags = ["--service_addr", profiler.address, "--logdir", "logs", "--duration", "60s", "--json"]

        result = Outcome.of(hosts.near, "capture", *flags)

        assert (result.outcomes, profiler.process.alive) == (["captured"], True), result
        assert "shortened to 51" in result.json["targets"][0]["warnings"][0]
        assert [call["duration_ms"] // 10 for call in profiler.calls("window")] == [51]


def test_a_quiet_job_keeps_its_whole_window(lab, direct):
    profiler = StandIn(lab, "--mib-per-second", 10)

    result = direct([profiler.address], "--duration", "1100ms")

    assert (result.outcomes, len(profiler.calls("sample"))) == (["captured"], 1), result
    assert "shortened" not in result.stdout


def test_on_the_jobs_own_disk_no_sample_is_needed(lab, direct):
    profiler = StandIn(lab, "--shares-disk", "--fault", "oversize")

    result = direct([profiler.address], "--duration", "1100ms")

    assert (result.outcomes, profiler.calls("sample"), profiler.process.alive) == (["failed"], [], True)
    assert "2 GiB" in result.json["targets"][0]["message"]


def test_the_stand_in_dies_as_the_real_server_does(lab, direct):
    profiler = StandIn(lab, "--fault", "oversize")

    assert (direct([profiler.address]).outcomes, profiler.process.wait()) == (["lost"], -6)
