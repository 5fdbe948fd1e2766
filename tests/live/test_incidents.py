"""What the coordinator made of real stalls and slowdowns as they happened."""

import pytest
from recordings import STORED
from recordings.causes import Transformer

ASKED_FOR = ["stall-stepping", "stall-dead_agent"]
STALLS = sorted({file.name.removesuffix(".tar.xz") for file in STORED.glob("stall-*")} - set(ASKED_FOR))


@pytest.mark.parametrize("name", STALLS)
def test_a_stall_was_an_incident_that_says_what_its_stacks_do(recording, replay, name):
    seen, (_, report) = recording(name).read("status.json"), replay(name)

    incident, is_hang = seen["incident"], bool(report["findings"])
    assert (seen["state"], incident["kind"]) == (("stalled", "hang") if is_hang else ("running", "pause"))
    for finding in report["findings"]:
        assert (incident["ranks"], incident["cause"]) == (finding["ranks"], finding["cause"])


def test_a_slowdown_is_on_record_with_its_capture_and_its_rank(lab):
    job = Transformer(lab, device_ms=200, stall_after="10s", flags=["--slow-steps", 4])
    job.take_steps(25)

    job.plant(fault="compute", fault_rank=1, fault_ms=6 * job.status()["ranks"][0]["step_time_ms"])

    def named(status):
        return [one for one in status["incidents"] if one["kind"] == "slowdown" and one["ranks"]]

    (slowdown,) = named(job.wait_for_status(named, "a slowdown", 120))
    assert slowdown["ranks"] == [1], slowdown
    assert slowdown["hosts"][0] in job.coordinator.show(slowdown["capture_id"])["finding"]
    assert not [rank.stderr for rank in job.ranks if "sliceprof:" in rank.stderr]
