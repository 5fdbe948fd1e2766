"""State is its owner's alone and reaches the disk. A logdir follows the umask."""

import os
import stat

import pytest
from harness import Coordinator, StandIn, wait_for
from harness.services import Gcs


@pytest.fixture
def open_umask():
    before = os.umask(0)
    yield
    os.umask(before)


def open_to_others(*folders):
    paths = [path for folder in folders for path in [folder, *folder.rglob("*")]]
    return [path for path in paths if path.stat().st_mode & 0o077]


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_state_is_private_under_any_umask_and_a_logdir_is_not(lab, open_umask):
    coordinator = Coordinator(lab)
    (agent,) = coordinator.agents([StandIn(lab).address])
    session = coordinator.capture().session
    wait_for(lambda: not list(agent.state_dir.glob("spool/*")), "the spool to be released")
    folders = [coordinator.state_dir, agent.state_dir]

    assert open_to_others(*folders) == []
    assert (mode(session), {mode(file) for file in session.iterdir()}) == (0o777, {0o666})

    for service, folder in zip([coordinator, agent], folders, strict=True):
        service.process.kill()
        for path in [folder, *folder.rglob("*")]:
            path.chmod(0o755 if path.is_dir() else 0o644)
        service.process.start()
    coordinator.wait_for_agents(1)
    assert open_to_others(*folders) == []


def test_a_state_folder_that_also_holds_the_logdir_stays_open_but_its_state_does_not(lab, open_umask):
    (logdir := lab.folder / "shared/logs").mkdir(parents=True)
    flags = ["--listen", "127.0.0.1:0", "--logdir", logdir, "--state-dir", logdir.parent]

    lab.start("coordinator", *flags).wait_to_say("ready")

    assert [mode(path) for path in [logdir.parent, logdir, logdir.parent / "state.redb"]] == [
        0o777,
        0o777,
        0o600,
    ]


def test_the_spool_of_a_direct_capture_is_private(lab, open_umask):
    profiler = StandIn(lab)
    lab.start("capture", "--service_addr", profiler.address, "--duration", "1m", "--logdir", "logs")
    profiler.wait_until_armed()

    (spool,) = lab.folder.glob("sliceprof-direct-spool-*")
    assert open_to_others(spool) == []


def test_a_spooled_trace_is_flushed_during_its_first_upload(lab):
    bucket = Gcs(lab)
    coordinator = Coordinator(lab, logdir=bucket.url, env=bucket.env)
    (agent,) = coordinator.agents([StandIn(lab).address], envs=[bucket.env | lab.preload("flushes")])
    # The upload waits, and does not fail.
    bucket.set_faults(throttle=".xplane.pb", retry_after=60)

    coordinator.start("capture", "--job", "train", "--duration", "500ms")

    (trace,) = wait_for(lambda: agent.spooled, "the trace to be spooled")
    entry = {str(trace), str(trace.with_suffix(".json")), str(trace.parent)}
    wait_for(lambda: entry <= set(agent.process.stdout.splitlines()), "the entry to be flushed", 30)
    assert "trying again" not in agent.process.stderr.partition("attached")[2]
