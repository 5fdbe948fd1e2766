"""PyTorch jobs that nobody edited, under `sliceprof run`."""

import contextlib
import json
import os
import subprocess
import time

import pytest
from harness import ROOT, Coordinator, Lab, Outcome, free_port, wait_for
from harness.own import said, separate_homes, wait_for_line
from harness.run import NO_TRIGGER, run, wait_for_agents_to_end, wait_for_status
from harness.torch_versions import NEWEST, OLDEST, TESTED, Torchrun, line_of, python_with_torch

LOOP, SHAPES = ROOT / "tests/lab/jobs/torch_loop.py", ROOT / "tests/lab/jobs/torch_shapes.py"
CLOCK_ERROR_MS = 3_600_000
STEPS_UNTIL_TOLD = """
import os, sys, time, torch
optimizer, count = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))]), 0
while not os.path.exists(sys.argv[1]):
    optimizer.step()
    count += 1
    time.sleep(0.02)
print(count)
"""
# The agent reads the environment of a process in which it has found a framework.
ENDS_ONCE_EXAMINED = """
import ctypes, os
libc, in_close_nowrite = ctypes.CDLL(None), 0x10
events = libc.inotify_init()
assert libc.inotify_add_watch(events, b"/proc/%d/environ" % os.getpid(), in_close_nowrite) > 0
import torch
os.read(events, 4096)
"""


@pytest.fixture(scope="module", params=TESTED)
def job(request, tmp_path_factory):
    """Two ranks on a host whose clock is an hour ahead."""
    with Lab(tmp_path_factory.mktemp("torchrun")) as lab:
        coordinator = Coordinator(lab, "--stall-after", "3s")
        job = Torchrun(coordinator, request.param, LOOP, env=lab.wrong_clock(CLOCK_ERROR_MS))
        job.wait_for_pace()
        yield job


def test_a_capture_holds_the_same_whole_steps_on_every_rank_on_the_coordinators_clock(job, sliceprof):
    began = time.time()
    with job.fault("slow", 1):
        capture = job.coordinator.capture("--steps", 4, "--request-id", "once")
    ended, steps = time.time(), capture.json["common_steps"]

    assert (capture.outcomes, capture.json["backend"], len(steps)) == (["captured"] * 2, "kineto", 4), capture
    assert job.coordinator.capture("--steps", 4, "--request-id", "once").json["id"] == capture.json["id"]
    for rank, target in enumerate(capture.json["targets"]):
        trace = json.loads((capture.session / target["file"]).read_text())
        spans = [event for event in trace["traceEvents"] if event["ph"] == "X"]
        markers = [span["name"] for span in spans if span["name"].startswith("ProfilerStep")]
        assert (trace["distributedInfo"]["rank"], markers) == (rank, [f"ProfilerStep#{n}" for n in steps])
        assert all(began < trace["baseTimeNanoseconds"] / 1e9 + span["ts"] / 1e6 < ended for span in spans)
    assert f"sliceprof: {line_of(LOOP, 'the slow line')}" in {span["name"] for span in spans}

    fetched = job.coordinator.run("fetch", capture.json["id"], "--logdir", job.folder / "fetched", "--json")
    report = sliceprof("report", fetched.session, "--json").json
    assert [host["rank"] for host in report["hosts"]] == [0, 1]


def test_a_rank_that_hangs_is_named_with_its_line_and_the_collective_that_waits(job):
    with job.fault("hang", 1):
        status = job.wait_for_status(lambda now: now["state"] == "stalled", "the hang")
        stacks = job.coordinator.capture("--backend", "stacks")

    hang = next(incident for incident in status["incidents"] if incident["kind"] == "hang")
    assert hang["ranks"] == [1] and line_of(LOOP, "the line that hangs") in hang["cause"]
    waiter = json.loads((stacks.session / stacks.json["targets"][0]["file"]).read_text())
    assert (waiter["collective"]["name"], waiter["collective"]["has_ended"]) == ("all_reduce", False)
    assert "1 rank is waiting for all_reduce" in stacks.json["finding"]


def test_a_crash_and_a_timeout_each_end_an_attempt_and_name_the_rank_at_fault(lab):
    coordinator = Coordinator(lab, "--stall-after", "10m")
    job = Torchrun(coordinator, OLDEST, LOOP, restarts=1, env={"TIMEOUT": "15"})
    job.wait_for_pace()
    (job.folder / "crash.0").touch()
    job.wait_for_status(
        lambda now: [it["phase"] for it in now["attempts"]] == ["failed", "training"], "a restart"
    )
    job.wait_for_pace()
    with job.fault("hang", 1):
        status = job.wait_for_status(lambda now: now["phase"] not in ("training", "starting"), "the timeout")

    crashes = sorted((it for it in status["incidents"] if it["kind"] == "crash"), key=lambda it: it["time"])
    assert (status["phase"], [crash["ranks"] for crash in crashes]) == ("failed", [[0], [1]]), status
    assert f"raised KeyError in {line_of(LOOP, 'the line that raises')}" in crashes[0]["cause"]
    assert line_of(LOOP, "the line that hangs") in crashes[1]["cause"]
    assert status["goodput"]["seconds"]["restart"] > 0


@pytest.mark.parametrize("version", TESTED)
def test_two_hosts_under_torchrun_find_each_other_with_no_service(lab, version):
    torchrun = [python_with_torch(version), "-m", "torch.distributed.run", "--nnodes", 2]
    torchrun += ["--master-addr", "127.0.0.1", "--master-port", free_port()]
    flags, env = ["--stall-after", "4s", *NO_TRIGGER], {"GLOO_SOCKET_IFNAME": "lo"}
    with separate_homes(lab, 2) as hosts, contextlib.ExitStack() as stack:
        nodes = [
            run(host, *torchrun, "--node-rank", n, LOOP, flags=flags, env=env) for n, host in enumerate(hosts)
        ]
        for node in nodes:
            # torchrun puts each rank in a session of its own, and so must end it itself.
            stack.callback(node.wait)
            stack.callback(node.child.terminate)

        def has_pace():
            known = Outcome.of(hosts[1], "status", "--json").lines
            return known and sum(bool(rank["step_time_ms"]) for rank in known[0]["ranks"]) == 2

        wait_for(has_pace, "both ranks to step", 300, every=0.5)
        capture = Outcome.of(hosts[1], "capture", "--steps", 3, "--logdir", "logs", "--json")
        assert (capture.outcomes, len(capture.json["common_steps"])) == (["captured"] * 2, 3), capture

        (nodes[1].stem.parent / "hang.1").touch()

        line = wait_for_line(nodes[0], r"job torch_loop hangs.*\(rank 1\)")
        assert line_of(LOOP, "the line that hangs") in line and said(nodes[0])[0] == line


def test_every_shape_of_training_has_one_step_an_update_under_spawn(lab):
    coordinator = Coordinator(lab)
    job = run(lab, python_with_torch(NEWEST), SHAPES, free_port(), coordinator=coordinator)

    assert job.wait(300) == 1 and "the hook" not in job.stderr
    counts = [json.loads(line) for line in job.stdout.splitlines() if line.startswith("{")]
    assert [(len(counted), set(counted.values())) for counted in counts] == [(8, {5})] * 2, counts
    status = wait_for_status(coordinator, lambda now: now["phase"] == "failed", "the crash")
    (crash,) = [incident for incident in status["incidents"] if incident["kind"] == "crash"]
    assert crash["ranks"] == [1] and line_of(SHAPES, "the line that raises") in crash["cause"]


def test_the_closing_line_counts_each_step_once(lab):
    job = run(lab, python_with_torch(OLDEST), "-c", STEPS_UNTIL_TOLD, lab.folder / "end", flags=NO_TRIGGER)
    wait_for(
        lambda: any(now["phase"] == "training" for now in Outcome.of(lab, "status", "--json").lines),
        "steps",
        300,
        every=0.3,
    )

    (lab.folder / "end").touch()

    assert job.wait() == 0
    assert f" ended after {int(job.stdout)} steps" in wait_for_line(job, "ended after")


@pytest.mark.parametrize(("flags", "cause"), [([], "no process group"), (["-I"], "-I")])
def test_a_job_that_cannot_be_watched_gets_one_line_that_says_why(lab, flags, cause):
    job = run(lab, python_with_torch(OLDEST), *flags, "-c", ENDS_ONCE_EXAMINED)
    assert job.wait() == 0
    wait_for_agents_to_end(lab)

    (line,) = job.stderr.splitlines()
    assert line.startswith("sliceprof: process") and "runs PyTorch unwatched" in line and cause in line


# The functions in tests/differential/pytorch.py, how each ends, and how its capture does.
PROGRAMS = {
    "computes_the_same_bits": (0, None),
    "compiles_the_same_graphs": (0, None),
    "errors_keep_their_tracebacks": (1, None),
    "its_own_profiler_during_a_capture": (0, "the job began a trace of its own"),
    "its_own_profiler_on_another_thread": (0, "the job began a trace of its own"),
    "a_span_outlasts_a_capture": (0, "the job began a trace of its own"),
    "a_capture_during_its_own_profiler": (0, None),
    "evaluates_for_ever_during_a_capture": (0, None),
    "loads_in_workers_and_exits_during_a_capture": (6, "the job is exiting"),
}


@pytest.fixture(scope="module", params=TESTED)
def both_sides(request, tmp_path_factory):
    command = [python_with_torch(request.param), ROOT / "tests/differential/pytorch.py", *PROGRAMS]
    env = {"PYTHONHASHSEED": "0", "OMP_NUM_THREADS": "1"}
    with Lab(tmp_path_factory.mktemp("alone")) as alone, Lab(tmp_path_factory.mktemp("hooked")) as hooked:
        coordinator = Coordinator(hooked)
        reach = {
            "DIFFERENTIAL_COORDINATOR": coordinator.url,
            "DIFFERENTIAL_BINARY": str(hooked.binaries / "sliceprof"),
        }
        jobs = [
            alone.spawn("alone", *command, env=env),
            run(hooked, *command, coordinator=coordinator, flags=NO_TRIGGER, env=env | reach),
        ]
        assert [job.wait(380) for job in jobs] == [0, 0], jobs[1].stderr
        wait_for(lambda: os.path.getsize(jobs[1].stem.parent / f"{[*PROGRAMS][-1]}.json"), "the last capture")
    return [job.stem.parent for job in jobs]


@pytest.mark.parametrize("program", PROGRAMS)
def test_a_program_cannot_tell_that_it_is_watched(both_sides, program):
    (alone, hooked), (status, cut_by) = [side / program for side in both_sides], PROGRAMS[program]
    # PyTorch's and Kineto's log lines have the time and an id. Only the first profiler logs the last.
    noise = [
        r"^\[\?[IW][0-9]\{3,4\} ",
        r"^\(USDT\|ERROR\):20.*\.cpp:[0-9]*\] ",
        "^ERROR: External init callback",
    ]
    ignored = [f"-I{pattern}" for pattern in noise]
    compared = subprocess.run(["diff", "-ru", *ignored, alone, hooked], capture_output=True, text=True)

    assert int((alone / "status").read_text()) == status, (alone / "stderr").read_text()
    assert compared.returncode == 0, compared.stdout
    if cut_by:
        (target,) = json.loads(hooked.with_suffix(".json").read_text())["targets"]
        assert target["outcome"] == "captured" and cut_by in target["warnings"][0], target
