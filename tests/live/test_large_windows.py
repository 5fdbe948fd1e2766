"""A real job on another host steps on after a window that would hold far over 2 GiB."""

import sys

from harness import Outcome
from harness.oversized import FLOOD, assert_steps_on
from harness.strangers import TwoHosts


def test_a_direct_capture_from_another_host_is_shortened(lab):
    with TwoHosts(lab) as hosts:
        job = hosts.far.spawn("job", sys.executable, "-c", FLOOD, 2, 9012)
        job.wait_to_say("step")
        flags = ["--service_addr", f"{hosts.far.address}:9012", "--logdir", "logs", "--duration", "60s"]

        result = Outcome.of(hosts.near, "capture", *flags, "--json")

        assert_steps_on(job)
        assert result.outcomes == ["captured"], result
        assert "shortened" in result.json["targets"][0]["warnings"][0]
