"""What a release stored opens in every later one. What we cannot read is named and left alone.

`fixtures/format-1.tar.gz` holds real files: a session, a coordinator's state with one capture that ended, one
in flight and a schedule, and the spool that holds the trace of the one in flight. Never regenerate it.
"""

import json
import tarfile
from pathlib import Path

import pytest
from harness import Agent, Coordinator, Outcome

FOREVER = "36500d"


@pytest.fixture
def stored(lab):
    with tarfile.open(Path(__file__).with_name("fixtures") / "format-1.tar.gz") as archive:
        archive.extractall(lab.folder / "stored", filter="data")
    return lab.folder / "stored"


def test_format_1_of_manifest_state_and_spool_opens_whole(lab, stored, sliceprof):
    coordinator = Coordinator(lab, "--state-dir", stored / "coordinator", "--retention", FOREVER)
    Agent(coordinator, "worker-0", "--state-dir", stored / "agent", "--spool-retention", FOREVER)
    (manifest,) = (
        json.loads(file.read_text()) for file in stored.glob("logs/plugins/profile/*/manifest.json")
    )

    in_flight, ended = coordinator.run("list", "--json").lines
    lab.processes[1].wait_to_say("attached")
    recovered = coordinator.run("fetch", in_flight["id"], "--logdir", "recovered", "--json")

    assert {key: ended[key] for key in manifest} == manifest
    assert recovered.outcomes == ["captured"], recovered
    assert coordinator.run("schedule", "list", "--json").json["every_ms"] == 3_600_000
    report = sliceprof("report", stored / "logs", "--json")
    assert (report.status, [host["host"] for host in report.json["hosts"]]) == (0, ["worker-0"]), report
    assert "manifest" not in report.stderr


@pytest.mark.parametrize(
    "damage", [lambda whole: b"not a database" * 999, lambda whole: whole[: len(whole) // 9]]
)
def test_a_damaged_state_file_is_named_and_left_alone(lab, stored, damage):
    file = stored / "coordinator/state.redb"
    file.write_bytes(damaged := damage(file.read_bytes()))

    result = Outcome(Coordinator(lab, "--state-dir", file.parent, wait=False).process)

    assert (result.status, f"{file}: it is damaged" in result.stderr) == (1, True), result
    assert file.read_bytes() == damaged


def test_a_spool_of_a_newer_release_is_named_and_left_alone(lab, stored):
    (stored / "agent/agent.json").write_text('{"format": 2}')
    before = sorted((stored / "agent").rglob("*"))

    result = Outcome(Agent(Coordinator(lab), "worker-0", "--state-dir", stored / "agent").process)

    assert (result.status, "newer sliceprof" in result.stderr) == (1, True), result
    assert sorted((stored / "agent").rglob("*")) == before


def test_a_state_folder_serves_one_process_at_a_time(lab):
    first = Coordinator(lab)
    first.process.wait_to_say("ready")
    Agent(first, "worker-0").process.wait_to_say("attached")

    second = Outcome(Coordinator(lab, "--state-dir", first.state_dir, wait=False).process)

    assert "another coordinator" in second.stderr
    assert "another agent" in Outcome(Agent(first, "worker-0").process).stderr
