"""What a release stored opens in every later one. What we cannot read is named and left alone.

Each archive in `fixtures` holds real files of one release: sessions, a coordinator's state with captures that
ended, one in flight and a schedule, and the spool with the trace of the one in flight. That of 58a1f21 adds
stacks, a job's history and a saved report. Never regenerate one.
"""

import json
import shutil
import tarfile
from pathlib import Path

import pytest
from harness import ROOT, Agent, Coordinator, Lab, Outcome, need

FOREVER = "36500d"
# The state names a logdir in /tmp/fixture. This gives a process its own /tmp, with that folder and the lab.
IN_PRIVATE_TMP = """
    exec 3<"$2" 4<"$1" && mount -t tmpfs tmpfs /tmp && mkdir -p "$1" /tmp/fixture &&
    mount --no-canonicalize --bind /proc/self/fd/4 "$1" && mount --bind "$1/stored" /tmp/fixture &&
    shift 2 && exec /proc/self/fd/3 "$@"
"""


class RestoredLab(Lab):
    def start(self, *args, **options):
        private = [need("unshare"), "--map-root-user", "--mount", "sh", "-c", IN_PRIVATE_TMP, "sh"]
        return self.spawn(args[0], *private, self.folder, self.binaries / "sliceprof", *args, **options)


def unpack(lab, name):
    with tarfile.open(Path(__file__).with_name("fixtures") / f"{name}.tar.gz") as archive:
        archive.extractall(lab.folder / "stored", filter="data")
    return lab.folder / "stored"


@pytest.fixture
def stored(lab):
    return unpack(lab, "release-d9c2680")


@pytest.fixture
def restore(lab):
    """Starts a coordinator on a release's state."""
    with RestoredLab(lab.folder) as restored:
        yield lambda stored: Coordinator(
            restored, "--state-dir", stored / "coordinator", "--retention", FOREVER
        )


@pytest.mark.parametrize(
    ("release", "agent", "schedule"),
    [("d9c2680", "worker-0", {"every_ms": 3_600_000}), ("58a1f21", "worker-9", {"every_steps": 100_000})],
)
def test_manifests_state_and_spool_open_whole(lab, restore, sliceprof, release, agent, schedule):
    stored = unpack(lab, f"release-{release}")
    manifests = {file.parent: json.loads(file.read_text()) for file in stored.rglob("manifest.json")}
    coordinator = restore(stored)
    spool = Agent(coordinator, agent, "--state-dir", stored / "agent", "--spool-retention", FOREVER)

    in_flight, *ended = coordinator.run("list", "--json").lines
    spool.process.wait_to_say("attached")
    recovered = coordinator.run("fetch", in_flight["id"], "--logdir", "recovered", "--json")

    assert recovered.outcomes == ["captured"], recovered
    assert schedule.items() <= coordinator.run("schedule", "list", "--json").json.items()
    assert len(ended) == len(manifests)
    for session, manifest in manifests.items():
        (listed,) = (capture for capture in ended if capture["id"] == manifest["id"])
        assert {key: listed[key] for key in manifest} == manifest
        report = sliceprof("report", session, "--json")
        assert (report.status, "manifest" in report.stderr) == (0, False), report
        assert all(target["name"] in report.stdout for target in manifest["targets"])


def test_a_jobs_history_and_stacks_open_whole(lab, restore, sliceprof):
    stored = unpack(lab, "release-58a1f21")
    # What the release's own `status` said, just before its coordinator was killed.
    then = json.loads((stored / "status.json").read_text())

    now = restore(stored).run("status", "--job", "watched", "--since", FOREVER, "--json").json
    stacks = sliceprof("report", next(stored.rglob("0_stacks_*")), "--json").json

    assert now["history"] == then["history"]
    lasting = ["time", "kind", "ranks", "hosts", "cause", "capture_id"]
    assert [[incident[key] for key in lasting] for incident in now["incidents"]] == [
        [incident[key] for key in lasting] for incident in then["incidents"]
    ]
    assert "worker-1-rank1 (rank 1) is in read_shard (input.py:41)" in stacks["finding"]


def test_a_saved_report_is_still_a_baseline(lab, sliceprof):
    stored = unpack(lab, "release-58a1f21")
    (session,) = stored.glob("logs/plugins/profile/2*")

    result = sliceprof("compare", stored / "report.json", session, "--strict=false")

    assert result.status == 0, result
    assert "20" in result.stdout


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


def test_the_record_of_a_jobs_own_coordinator_opens_whole(lab):
    """It holds state of format 2, from a job that was slow, hung, crashed and was restarted."""
    (folder := lab.folder / "state-home/sliceprof/jobs/train").mkdir(parents=True, mode=0o700)
    shutil.copy(ROOT / "crates/embedded/fixtures/record-1", folder / "record")

    status = Outcome.of(lab, "status", "--since", FOREVER, "--json").json

    assert [(it["phase"], it["last_step"]) for it in status["attempts"]] == [
        ("failed", 1000),
        ("finished", 1499),
    ]
    assert [it["kind"] for it in status["incidents"]] == ["slowdown", "hang", "crash"]
    assert round(status["goodput"]["share"], 2) == 0.39
