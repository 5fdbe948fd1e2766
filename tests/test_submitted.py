"""Traces that a job records itself go through the same engine as any capture."""

from pathlib import Path

import pytest
from harness import Coordinator, Lab, wait_for
from harness.injob import ClientJob, listening_agents, manifests
from harness.network import Proxy

TRACE = """
    profiler = sliceprof.Profiler(all_processes=True, logdir={logdir!r}, steps=12)
    each_step.append(profiler.step)
    """


@pytest.fixture(scope="module")
def running_job(tmp_path_factory):
    with Lab(tmp_path_factory.mktemp("submitting-job")) as lab:
        yield ClientJob(lab, 3)


@pytest.fixture
def job(running_job):
    yield running_job
    print(*map(running_job.log, range(3)), sep="\n---\n")
    running_job.reset()


def trace(job, logdir=None):
    job.run_together(TRACE.format(logdir=logdir))


def the_only_capture(coordinator):
    """Checks that the logdir, `list` and `report` all tell of one session, and the same of it."""
    (session,) = manifests(coordinator.logdir)
    (listed,) = coordinator.run("list", "--json").lines
    waited = coordinator.run("wait", listed["id"], "--json")
    assert (waited.status, waited.outcomes) == (0, ["captured"] * 3), waited
    assert [path for path in session["path"].parent.iterdir() if path.is_dir()] == [session["path"]]
    assert (session["id"], session["finding"]) == (listed["id"], waited.json["finding"])
    assert session["finding"]
    return session


def test_a_profilers_session_is_listed_has_a_finding_and_can_be_fetched(job, lab, sliceprof):
    coordinator = Coordinator(lab)
    agents = listening_agents(coordinator, job.addresses, job.endpoints)
    trace(job)

    session = the_only_capture(coordinator)
    assert sliceprof("report", session["path"], "--json").json["finding"] == session["finding"]
    assert [target["artifacts"] for target in session["targets"]] == [
        [{"format": "xspace", **{key: target[key] for key in ("file", "bytes", "sha256")}}]
        for target in session["targets"]
    ]
    fetched = coordinator.run("fetch", session["id"], "--logdir", lab.folder / "copy", "--json")
    assert len(list(Path(fetched.json["path"]).glob("*.xplane.pb"))) == 3
    wait_for(lambda: not any(agent.spooled for agent in agents), "the spools to be released")


def test_a_job_that_ends_its_own_trace_after_a_long_checkpoint_does_not_hang(job, lab, sliceprof):
    coordinator = Coordinator(lab)
    listening_agents(coordinator, job.addresses, job.endpoints)
    # The Profiler skips one step and traces twelve, so it stops right after this.
    checkpoint = (
        "    import time; each_step.append(lambda now, last=step + 13: now == last and time.sleep(3))"
    )
    job.run_together(checkpoint + TRACE.format(logdir=None))

    (session,) = manifests(coordinator.logdir)
    assert "hangs" not in session["finding"]
    report = sliceprof("report", session["path"], "--json").json
    assert report["finding"] == session["finding"]


@pytest.mark.parametrize("killed", ["coordinator", "agent"])
def test_it_is_one_session_though_a_service_is_killed_during_the_upload(job, lab, killed):
    coordinator = Coordinator(lab)
    proxy, direct = Proxy([int(coordinator.address.rpartition(":")[2])]), coordinator.reach
    coordinator.reach = ["--coordinator", f"http://{proxy.address}"]
    agents = listening_agents(coordinator, job.addresses, job.endpoints)
    coordinator.reach, proxy.bytes_per_second = direct, 5_000
    # Given a folder, a process whose agent is gone for some seconds writes there itself.
    trace(job, str(coordinator.logdir) if killed == "coordinator" else None)
    wait_for(lambda: all(agent.spooled for agent in agents), "the traces to be spooled")

    victim = coordinator.process if killed == "coordinator" else agents[1].process
    victim.kill()
    assert not list(coordinator.logdir.glob("plugins/profile/*/worker-1.xplane.pb"))
    proxy.bytes_per_second = float("inf")
    victim.start()

    the_only_capture(coordinator)


def test_it_counts_against_the_limits(job, lab):
    coordinator = Coordinator(lab, "--max-targets", 2)
    listening_agents(coordinator, job.addresses, job.endpoints)
    job.on_first("profiler = sliceprof.Profiler(all_processes=True); profiler.activate()")
    job.take_steps(2)
    job.on_first("profiler.deactivate()")

    job.wait_to_log("raise --max-targets")
    assert "it is kept as" in job.log()
