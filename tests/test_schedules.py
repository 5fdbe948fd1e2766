"""Schedules by time. Those by steps need a job that reports them, and are tested with the Python package."""

import pytest
from harness import Coordinator, StandIn, wait_for

CREATE = ["schedule", "create", "--job", "train", "--duration", "200ms", "--json"]


def served(lab, *standin):
    profiler, coordinator = StandIn(lab, *standin), Coordinator(lab)
    coordinator.agents([profiler.address])
    return profiler, coordinator


def once(coordinator, schedule, condition):
    def shown():
        return condition(found := coordinator.run("schedule", "show", schedule, "--json").json) and found

    return wait_for(shown, "the schedule", every=0.2)


def test_a_schedule_survives_a_restart_and_ends_at_its_count(lab):
    profiler, coordinator = served(lab)
    made = coordinator.run(
        *CREATE, "--every", "2s", "--min-gap", "1s", "--count", 3, "--history-limit", 2
    ).json
    assert (made["started"], made["state"]) == (0, "active")

    first = once(coordinator, made["id"], lambda found: found["started"])["runs"][0]
    coordinator.process.kill()
    coordinator.process.start()
    ended = once(coordinator, made["id"], lambda found: found["state"] == "finished")

    captures = [run["capture"] for run in ended["runs"] if run["capture"]]
    assert (first["time"], ended["started"], len(captures)) == (made["next_time"], 3, 2)
    assert coordinator.run("wait", captures[-1], "--json").json["trigger"] == f"schedule {made['id']}"
    assert len(coordinator.run("list", "--json").lines) == 3 >= len(profiler.calls("window"))


def test_when_exports_are_slow_runs_are_skipped_and_recorded_never_stacked(lab):
    profiler, coordinator = served(lab, "--export-ms", 60_000)
    schedule = coordinator.run(*CREATE, "--every", "1s", "--min-gap", "0s").json["id"]

    started, skipped, *_ = once(coordinator, schedule, lambda found: found["skipped"] >= 2)["runs"]

    assert skipped["skipped"] == f"capture {started['capture']} was still going"
    assert (len(coordinator.run("list", "--json").lines), len(profiler.calls("window"))) == (1, 1)


def test_a_suspended_schedule_waits_and_a_deleted_one_is_gone(lab):
    _, coordinator = served(lab)
    line = [*CREATE, "--every", "1h", "--suspended", "--request-id", "nightly"]
    made = coordinator.run(*line).json

    assert (made["state"], made["next_time"], coordinator.run(*line).json["id"]) == (
        "suspended",
        None,
        made["id"],
    )
    assert coordinator.run("schedule", "resume", made["id"], "--json").json["next_time"]
    assert coordinator.run("schedule", "suspend", made["id"], "--json").json["next_time"] is None
    assert made["id"] in coordinator.run("schedule", "list").stdout
    assert coordinator.run("schedule", "delete", made["id"]).status == 0
    assert coordinator.run("schedule", "list", "--json").lines == []


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ([], "neither"),
        (["--every", "1m", "--every-steps", 5], "both"),
        (["--every", "2s"], "least gap of 10 s"),
        (["--every-steps", 5], "reports no steps"),
        (["--every", "1m", "--open-ended"], "open-ended"),
    ],
)
def test_a_schedule_that_cannot_work_is_refused_with_its_cause(lab, flags, cause):
    result = served(lab)[1].run(*CREATE, *flags)

    assert (result.status, cause in result.stderr) == (2, True), result


def test_the_list_says_that_the_last_run_failed_and_why(lab):
    _, coordinator = served(lab, "--fault", "empty")
    schedule = coordinator.run(*CREATE, "--every", "1s", "--min-gap", "0s", "--count", 1).json["id"]

    ended = once(
        coordinator, schedule, lambda found: [run for run in found["runs"] if run["state"] == "failed"]
    )

    assert ended["last_run"] == ended["runs"][0]
    for command in (["list"], ["show", schedule]):
        assert "failed: 0 of 1 targets captured" in coordinator.run("schedule", *command).stdout
