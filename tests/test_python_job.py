"""The Python package in a real job of three JAX processes, with a coordinator and an agent for each."""

import hashlib
import signal
from pathlib import Path

import pytest
from harness import Coordinator, Lab, Outcome, wait_for
from harness.injob import ClientJob, RaisedInJobError, listening_agents, manifests
from harness.viewer import XProf

WORKERS = ["worker-0", "worker-1", "worker-2"]
REPORT_STEPS = "reporter = sliceprof.StepReporter({}); each_step.append(reporter.step)"


@pytest.fixture(scope="module")
def running_job(tmp_path_factory):
    with Lab(tmp_path_factory.mktemp("client-job")) as lab:
        yield ClientJob(lab, 3)


@pytest.fixture
def coordinator(lab, running_job):
    coordinator = Coordinator(lab)
    coordinator.workers = listening_agents(coordinator, running_job.addresses, running_job.endpoints)
    return coordinator


@pytest.fixture
def job(running_job, coordinator):
    yield running_job
    print(*map(running_job.log, range(3)), sep="\n---\n")
    running_job.reset()


def captures(coordinator):
    return coordinator.run("list", "--json").lines[::-1]


def wait_until_recording(job, coordinator):
    """A host that has not stepped in the window may have an empty trace."""
    capture = coordinator.wait_for_window()
    job.take_steps(3)
    return capture


def test_one_process_captures_the_whole_job(job, coordinator):
    job.on_first("asked = sliceprof.capture(0.5, tracer=sliceprof.Tracer(hlo_protos=False))")
    manifests(coordinator.logdir)
    manifest = job.on_first("result = asked.wait()")

    assert (manifest["state"], manifest["requested_by"]) == ("succeeded", "job:train")
    assert sorted(file.name for file in Path(manifest["path"]).glob("*.pb")) == [
        f"{w}.xplane.pb" for w in WORKERS
    ]


def test_a_trace_holds_every_step_between_its_start_and_its_stop(job, coordinator):
    first = job.on_first("block = sliceprof.trace(); started = block.__enter__(); result = step")
    with pytest.raises(RaisedInJobError, match="already started"):
        job.on_first("sliceprof.start_trace()")
    assert job.run("result = [sliceprof.start_trace(), sliceprof.stop_trace()]", [1]) == [[None, None]]
    assert "already started and open-ended" in job.log(1)
    end = job.on_first("block.__exit__(None, None, None); result = step", at=first + 8)
    manifest = job.on_first("result = started.wait()")

    assert manifest["state"] == "succeeded"
    # The other ranks may have begun the first step while rank 0 waited for the window.
    assert set(range(first + 1, end)) <= set(manifest["common_steps"])
    with pytest.raises(RaisedInJobError, match="no trace is started"):
        job.on_first("sliceprof.stop_trace()")


def test_the_profiler_brings_the_same_steps_of_every_process_into_one_session(job, coordinator, lab):
    first = job.run_together(
        """
        profiler = sliceprof.Profiler(
            all_processes=True, subfolder="a/b", skip_first_steps=2, steps=4, period=30
        )
        each_step.append(lambda step, end=step + 60: step < end and profiler.step(step))
        """
    )
    logdir = coordinator.logdir / "a/b"
    sessions = manifests(logdir, 2)

    assert [session["common_steps"] for session in sessions] == [
        list(range(start, start + 4)) for start in (first + 2, first + 32)
    ]
    for session in sessions:
        assert session["state"] == "succeeded"
        assert min(target["shift_ns"] for target in session["targets"]) < 1e6
        for target in session["targets"]:
            assert (
                hashlib.sha256((session["path"] / target["file"]).read_bytes()).hexdigest()
                == target["sha256"]
            )
    assert XProf(lab, logdir).hosts(sessions[0]["session"]) == WORKERS
    wait_for(lambda: not list(lab.folder.glob("agent-*/spool/*")), "the spools to be released")


def test_by_default_only_the_first_process_traces(job, coordinator):
    job.run("profiler = sliceprof.Profiler(); profiler.activate()")
    job.take_steps(3)
    job.run("profiler.deactivate()")

    (session,) = manifests(coordinator.logdir)
    assert (session["state"], [target["name"] for target in session["targets"]]) == (
        "succeeded",
        ["worker-0"],
    )


def test_a_capture_leaves_a_process_that_traces_itself_alone_and_says_so(job, coordinator):
    job.on_first("profiler = sliceprof.Profiler(); profiler.activate()")
    remote = coordinator.capture()
    job.on_first("profiler.close()")

    assert remote.outcomes == ["busy", "captured", "captured"]
    assert "the job's own Profiler" in remote.json["targets"][0]["message"]
    assert [session["state"] for session in manifests(coordinator.logdir, 2)] == ["partial", "succeeded"]
    assert coordinator.capture().status == 0


@pytest.mark.parametrize("through", ["agents", "the profiler server"])
def test_profiling_steps_inside_a_remote_window_never_raise_and_the_next_trace_works(
    job, coordinator, lab, through
):
    flags = ["capture", "--duration", "2m", "--json"]
    if through == "agents":
        remote = coordinator.start(*flags, "--job", "train", "--logdir", lab.folder / "remote")
        wait_until_recording(job, coordinator)
        assert job.on_first("result = [sliceprof.start_trace(), sliceprof.stop_trace()]") == [None, None]
    else:
        remote = lab.start(*flags, "--service_addr", job.addresses[0], "--logdir", lab.folder / "remote")
        remote.wait_to_say("recording")
    job.take_steps(20)
    job.on_first("profiler = sliceprof.Profiler(); profiler.activate()")
    job.take_steps(2)
    job.on_first("profiler.deactivate()")
    remote.signal(signal.SIGINT)

    assert set(Outcome(remote).outcomes) == {"captured"}
    assert ("not tracing trace1: capture" if through == "agents" else "trace1 is lost") in job.log()
    job.on_first("profiler.activate()")
    job.take_steps(2)
    job.on_first("profiler.close()")
    job.wait_to_log("the trace of trace2 is in")


def test_the_hook_captures_once_for_all_ranks_and_never_stacks_captures(job, coordinator):
    first = job.run_together(
        """
        hook = sliceprof.PeriodicHook(save_steps=5, duration_secs=60, min_gap_secs=0)
        each_step.append(hook.step)
        """
    )
    running = wait_until_recording(job, coordinator)
    job.wait_to_log(f"skipped the capture at step {first + 15}: the one before is still going")
    job.run("each_step.clear()")
    coordinator.run("stop", running)

    assert [seen["trigger"] for seen in captures(coordinator)] == [
        f"the job's periodic hook at step {first + 5}"
    ]
    job.wait_to_log(f"the capture at step {first + 5} is in")


def test_the_job_runs_on_while_agents_and_coordinator_are_killed_and_reports_again_after(job, coordinator):
    job.run(REPORT_STEPS.format("sliceprof.SlowSteps()"))
    job.run(
        f"""
        hook = sliceprof.PeriodicHook(save_steps=10, duration_secs=0.2, min_gap_secs=0)
        profiler = sliceprof.Profiler(logdir={str(coordinator.lab.folder / "own")!r}, steps=2, period=20)
        each_step += [hook.step, profiler.step]
        """
    )
    coordinator.process.signal(signal.SIGSTOP)
    job.take_steps(30)
    services = [coordinator.process, *(agent.process for agent in coordinator.workers)]
    for service in services:
        service.kill()
    job.take_steps(30)
    job.run("del each_step[1:]")
    wait_for(
        lambda: list(coordinator.lab.folder.glob("own/plugins/profile/*/*.xplane.pb")), "the job's own trace"
    )

    for service in services:
        service.start()
    create = ["schedule", "create", "--job", "train", "--every-steps", 1000]
    wait_for(lambda: coordinator.run(*create).status == 0, "steps to be reported again", every=0.3)
    assert job.log().count("steps are not reported") == 1


def test_with_no_agent_all_processes_meet_in_a_shared_folder_and_no_session_is_reused(job, lab, sliceprof):
    logdir = lab.folder / "shared"
    job.run("import os; endpoint = os.environ.pop('SLICEPROF_AGENT')")
    try:
        for _ in range(2):
            job.run(f"profiler = sliceprof.Profiler('xplane', {str(logdir)!r}, all_processes=True)")
            job.run("profiler.activate()")
            job.take_steps(4)
            job.run("profiler.close()")
    finally:
        job.run("os.environ['SLICEPROF_AGENT'] = endpoint")

    sessions = [folder for folder in logdir.glob("plugins/profile/*") if folder.is_dir()]
    assert [len(list(session.iterdir())) for session in sessions] == [3, 3]
    report = sliceprof("report", logdir, "--json").json
    assert [host["steps"] >= 3 for host in report["hosts"]] == [True] * 3
