"""What the hook gives a real JAX job that nobody edited."""

import contextlib
import ctypes
import os
import shlex
import signal
import socket
import sys

import pytest
from harness import Coordinator, Outcome, StandIn, free_port, wait_for
from harness.injob import PACKAGE, manifests
from harness.jax_versions import NEWEST, TESTED_UNDER_RUN, python_with_jax
from harness.own import without_summary
from harness.run import LOOP, NO_TRIGGER, agent_pids, run, wait_for_agents_to_end, wait_for_status

XPROF_CLIENT = """
import sys
from xprof.convert._pywrap_profiler_plugin import trace
trace(sys.argv[1], sys.argv[2], "", True, 500, 1, {})
"""
SCRIPTED_HOOK = """
import json, os, signal, socket, sys
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
os.chdir(os.environ["SLICEPROF_HOOK_DIR"])
agent, (host, port) = socket.socket(socket.AF_UNIX), sys.argv[1].split(":")
agent.connect("agent.sock")
line = lambda **fields: json.dumps(fields).encode() + b"\\n"
agent.sendall(line(pid=os.getpid(), rank=0, size=1, platform=sys.argv[2], is_helper=False))
asked = next(ask for ask in map(json.loads, agent.makefile()) if ask["ask"] == "serve")
with socket.create_connection((host, port)) as server:
    socket.send_fds(agent, [line(notice="server") + line(notice="reply", id=asked["id"])], [server.fileno()])
signal.sigwait([signal.SIGUSR1])
times = [(100 * step + 200 * max(step - 100, 0)) * 10**6 for step in range(112)]
looks = [dict(at_ns=at, active_ns=at, source=1, step=n, started=(n, at)) for n, at in enumerate(times)]
agent.sendall(line(notice="looks", looks=looks))
signal.pause()
"""
# The profiler moves up one port each time.
WANTS_THE_PORT = """
import socket, subprocess, sys, time, jax
step, port = jax.jit(lambda x: x + 1), int(sys.argv[1])
step(0)
print("ready", flush=True)
while not jax.profiler.TraceAnnotation.is_enabled():
    time.sleep(0.01)
jax.profiler.start_server(port)
reusing = socket.create_server(("", port + 1))
subprocess.run([sys.executable, "-c", f"import socket; socket.socket().bind(('', {port + 2}))"], check=True)
step(0)
print("has all three", flush=True)
while step(0):
    time.sleep(0.01)
"""
# One process is called on the profiler's port and ends. The next binds that port.
ONE_AFTER_THE_OTHER = """
echo 'import jax, time; jax.devices(); time.sleep(600)' >first.py
$0 first.py & first=$!
until [ -e called ]; do sleep 0.05; done
kill $first; wait $first; echo first is gone
until [ -e told ]; do sleep 0.05; done
$0 -c "import socket; socket.socket().bind(('', $1))"
"""
HTTP2_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + bytes([0, 0, 0, 4, 0, 0, 0, 0, 0])
USES_THE_PACKAGE = """
import time, jax, sliceprof
step = jax.jit(lambda x: x + 1)
x, reporter = step(0), sliceprof.StepReporter()
asked = sliceprof.capture(0.5)
profiler = sliceprof.Profiler("xplane", skip_first_steps=110, steps=3)
for number in range(1000, 9000):
    reporter.step(number)
    x = step(x)
    time.sleep(0.01)
    if number == 1100:
        print(asked.wait()["state"], flush=True)
    profiler.step(number)
"""


def printed_step(job):
    return job.stdout.count("step") - 1


def wait_for_steps(job):
    begun = printed_step(job)
    wait_for(lambda: printed_step(job) > begun + 40, "more steps")


def has_pace(now):
    return now["ranks"] and all(rank["step_time_ms"] for rank in now["ranks"])


def assert_follows(coordinator, job, first=0):
    """The job prints a step as it ends it, so the status lies between two readings of its output."""
    before = printed_step(job)
    now = wait_for_status(coordinator, lambda now: (now["ranks"][0]["step"] or 0) >= first + before, "steps")
    assert now["ranks"][0]["step"] <= first + printed_step(job) + 1


def captures(coordinator):
    return coordinator.run("list", "--json").lines


@pytest.mark.parametrize("version", TESTED_UNDER_RUN)
def test_every_jax_is_captured_and_followed_and_keeps_its_own_trace(lab, version):
    (python, path), coordinator, own = python_with_jax(version), Coordinator(lab), lab.folder / "own"
    env = {"PYTHONPATH": os.pathsep.join(map(str, path))}
    job = run(lab, python, LOOP, "--trace-on", own, coordinator=coordinator, env=env)
    job.wait_to_say("ready")
    wait_for_status(coordinator, has_pace, "a step time")
    whole = coordinator.capture("--duration", "1s")
    assert whole.outcomes == ["captured"]
    assert "freeze" not in whole.stdout
    assert b"PjitFunction(train_step)" in next(whole.session.glob("*.xplane.pb")).read_bytes()
    assert_follows(coordinator, job)

    long = coordinator.start("capture", "--job", "train", "--duration", "100s")
    long.wait_to_say("recording")
    coordinator.wait_for_window()
    wait_for_steps(job)
    own.mkdir()
    job.wait_to_say("traced")
    assert b"train_step" in next(own.rglob("*.xplane.pb")).read_bytes()
    cut = Outcome(long)
    assert cut.status == 0
    assert "the job began a trace of its own" in cut.stdout + cut.stderr
    assert "sliceprof:" not in job.stderr


@pytest.mark.parametrize("version", ["0.4.38", NEWEST])
def test_a_direct_capture_gives_way_to_the_jobs_own_trace_and_to_its_end(lab, version):
    (python, path), own = python_with_jax(version), lab.folder / "own"
    with socket.create_server(("127.0.0.1", free_port(2))) as taken:
        first, env = taken.getsockname()[1], {"PYTHONPATH": os.pathsep.join(map(str, path))}
        job = run(lab, python, LOOP, "--trace-on", own, flags=["--port", first, *NO_TRIGGER], env=env)
        job.wait_to_say("ready")

    def recording(*flags):
        target = ["--service_addr", f"127.0.0.1:{first + 1}", "--logdir", lab.folder / "logs"]
        capture = lab.start("capture", *target, "--duration", "300s", "--json", *flags)
        capture.wait_to_say("recording")
        wait_for_steps(job)
        return capture

    capture = recording()
    own.mkdir()
    job.wait_to_say("traced")
    assert b"train_step" in next(own.rglob("*.xplane.pb")).read_bytes()
    assert "the job began a trace of its own" in str(Outcome(capture).json["targets"][0]["warnings"])

    with socket.create_connection(("127.0.0.1", first + 1)):
        capture = recording("--python-tracer-level", 1)
        job.signal(signal.SIGINT)
        assert job.wait() == -signal.SIGINT
    assert "the job is exiting" in str(Outcome(capture).json["targets"][0]["warnings"])
    assert "sliceprof:" not in without_summary(job)


def test_xprofs_own_client_still_captures_a_job(lab):
    port, logdir = free_port(), lab.folder / "logs"
    run(lab, sys.executable, LOOP, flags=["--port", port, *NO_TRIGGER]).wait_to_say("ready")

    assert lab.spawn("xprof", sys.executable, "-c", XPROF_CLIENT, f"127.0.0.1:{port}", logdir).wait() == 0

    assert b"train_step" in next(logdir.rglob("*.xplane.pb")).read_bytes()


def test_the_job_gets_the_profilers_port_even_during_a_capture(lab, direct):
    port = free_port(4)
    job = run(lab, sys.executable, "-c", WANTS_THE_PORT, port, flags=["--port", port, *NO_TRIGGER])
    job.wait_to_say("ready")
    flags = ["--service_addr", f"127.0.0.1:{port}", "--logdir", lab.folder / "logs", "--duration", "300s"]
    capture = lab.start("capture", *flags, "--json")

    job.wait_to_say("has all three")

    assert capture.alive
    capture.signal(signal.SIGINT)
    assert Outcome(capture).outcomes == ["captured"]
    assert direct([f"127.0.0.1:{port + 3}"]).outcomes == ["captured"]
    assert "sliceprof:" not in job.stderr


@pytest.mark.parametrize("greeting", [b"", HTTP2_GREETING], ids=["silent", "idle"])
def test_a_caller_of_an_ended_process_does_not_keep_the_next_from_the_port(lab, greeting):
    port = free_port(2)
    job = run(lab, "bash", "-c", ONE_AFTER_THE_OTHER, sys.executable, port, flags=["--port", port])

    def call():
        with contextlib.suppress(ConnectionRefusedError):
            return socket.create_connection(("127.0.0.1", port))

    def nobody_listens():
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return True

    with wait_for(call, "the port to open", 120) as caller:
        caller.sendall(greeting)
        assert caller.recv(1)
        (job.stem.parent / "called").touch()
        job.wait_to_say("first is gone")
        wait_for(nobody_listens, "the port to close")
        (job.stem.parent / "told").touch()

        assert job.wait(120) == 0, job.stderr


def test_a_script_with_two_ranks_loaders_helpers_and_servers_of_its_own(lab, direct):
    coordinator, peers = Coordinator(lab), f"127.0.0.1:{free_port()}"
    port = free_port(6)
    rank = f"{shlex.join([sys.executable, str(LOOP)])} --size 2 --peers {peers}"
    # Rank 1 wants --port for a server of its own. Whichever profiler has it must move.
    script = f"""
        {sys.executable} -c 'import jax; print(jax.device_count())'
        {rank} --rank 0 --loader spawn --server {port + 1} --markers-from 5000 &
        {rank} --rank 1 --loader fork --server {port} --ahead-of-time > /dev/null &
        wait"""
    job = run(lab, "bash", "-c", script, coordinator=coordinator, flags=["--port", port, *NO_TRIGGER])
    job.wait_to_say("ready")
    now = wait_for_status(coordinator, lambda now: len(now["ranks"]) == 2 and has_pace(now), "both ranks")
    assert now["ranks"][1]["step"] < 5000 <= now["ranks"][0]["step"]
    assert_follows(coordinator, job, first=5000)
    assert [(known["expected"], known["connected"]) for known in coordinator.run("jobs", "--json").lines] == [
        (2, 2)
    ]

    result = coordinator.capture("--duration", "1s")
    assert result.outcomes == ["captured"] * 2
    traces = [file.read_bytes() for file in sorted(result.session.glob("*-rank?.xplane.pb"))]
    assert [b"step_num" in trace for trace in traces] == [True, False]
    assert (
        direct([f"127.0.0.1:{port}", f"127.0.0.1:{port + 1}"], "--duration", "2s").outcomes
        == ["captured"] * 2
    )
    assert "sliceprof:" not in job.stderr


def test_a_step_schedule_needs_no_code(lab):
    coordinator = Coordinator(lab)
    run(lab, sys.executable, LOOP, coordinator=coordinator, flags=NO_TRIGGER).wait_to_say("ready")
    wait_for_status(coordinator, has_pace, "its steps to be heard")

    every = ["--every-steps", 10, "--count", 1, "--duration", "300ms"]
    schedule = coordinator.run("schedule", "create", "--job", "train", *every, "--json").json["id"]

    (scheduled,) = wait_for(lambda: captures(coordinator), "the schedule", every=0.3)
    assert schedule in scheduled["trigger"]


@pytest.mark.parametrize(
    ("platform", "device_level", "limits"), [("tpu", 1, 2), ("gpu", 0, 0)], ids=["tpu", "gpu"]
)
def test_a_slowdown_is_captured_for_five_steps_with_the_tracers_that_its_devices_bear(
    lab, platform, device_level, limits
):
    """The hook is scripted, so its steps take exactly as long as it says."""
    coordinator, profiler = Coordinator(lab), StandIn(lab, "--shares-disk")
    hook = [sys.executable, "-c", SCRIPTED_HOOK, profiler.address, platform]
    job = run(lab, *hook, coordinator=coordinator)
    coordinator.wait_for_agents(1)
    job.signal(signal.SIGUSR1)

    profiler.wait_until_armed()

    (slow,) = captures(coordinator)
    (window,) = profiler.calls("window")
    assert (slow["window"]["duration_ms"], "slow steps" in slow["trigger"]) == (1500, True)
    assert (window["levels"][1], len(window["advanced"])) == (device_level, limits)


def test_a_capture_does_not_hold_up_the_jobs_end_and_keeps_its_trace(lab):
    coordinator = Coordinator(lab)
    job = run(lab, sys.executable, LOOP, coordinator=coordinator)
    job.wait_to_say("ready")
    coordinator.wait_for_agents(1)
    capture = coordinator.start("capture", "--job", "train", "--duration", "200s")
    capture.wait_to_say("recording")
    coordinator.wait_for_window()
    wait_for_steps(job)
    job.signal(signal.SIGINT)
    assert job.wait(100) == -signal.SIGINT
    assert capture.wait() == 0
    assert "the job is exiting" in capture.stdout + capture.stderr


@pytest.mark.parametrize("cause", ["its own trace", "its end"])
def test_a_window_that_the_job_ends_early_is_no_hang(lab, cause):
    coordinator, own = Coordinator(lab), lab.folder / "own"
    loop = [sys.executable, LOOP, "--markers-from", 0, "--trace-on", own]
    job = run(lab, *loop, coordinator=coordinator, flags=NO_TRIGGER)
    job.wait_to_say("ready")
    coordinator.wait_for_agents(1)
    capture = coordinator.start("capture", "--job", "train", "--duration", "100s")
    capture.wait_to_say("recording")
    coordinator.wait_for_window()
    wait_for_steps(job)
    if cause == "its own trace":
        own.mkdir()
    else:
        job.signal(signal.SIGINT)
    assert capture.wait() == 0

    (session,) = manifests(coordinator.logdir)
    report = Outcome(lab.start("report", session["path"], "--json")).json
    assert "hangs" not in session["finding"]
    assert report["finding"] == session["finding"]


def test_the_python_package_needs_no_set_up(lab):
    coordinator, script = Coordinator(lab), lab.folder / "train.py"
    script.write_text(USES_THE_PACKAGE)
    job = run(lab, sys.executable, script, coordinator=coordinator, flags=NO_TRIGGER, env=PACKAGE)
    job.wait_to_say("succeeded")
    wait_for(lambda: [c["state"] for c in captures(coordinator)] == ["succeeded"] * 2, "its trace", every=0.3)

    # The hook counts from 0 and the job from 1000. Both at once would look like thousands of steps.
    every = ["--every-steps", 50, "--count", 1, "--duration", "300ms"]
    coordinator.run("schedule", "create", "--job", "train", *every)
    (scheduled,) = wait_for(lambda: captures(coordinator)[:-2], "the schedule", every=0.3)
    assert int(scheduled["trigger"].split("step ")[1].split()[0]) > 1100


# Each with its exit status, and what the crash says.
ENDINGS = {
    "pass": (0, None),
    "sys.exit(0)": (0, None),
    "os._exit(0)": (0, None),
    "try: sys.exit(2)\nexcept SystemExit: pass": (0, None),
    "sys.exit(3)": (3, "exited with status 3"),
    "raise SystemExit(1)": (1, "exited with status 1"),
    "1 / 0": (1, "raised ZeroDivisionError in <module> (<string>:3)"),
    "os.kill(os.getpid(), 9)": (-9, "was killed by SIGKILL"),
    "os.kill(os.getpid(), 11)": (-11, "was killed by SIGSEGV"),
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_only_after_an_abrupt_end_does_the_agent_stay_for_the_other_ranks(lab, ending):
    coordinator, go = Coordinator(lab), lab.folder / "go"
    # A backend with no JAX behind it, so that each way to end costs no start of a two-process job.
    (lab.folder / "jax/_src").mkdir(parents=True)
    (lab.folder / "jax/version.py").write_text("__version__ = '0.10.2'")
    (lab.folder / "jax/__init__.py").write_text("from . import version\nconfig = None")
    (lab.folder / "jax/_src/lib.py").write_text("class _profiler: start_server = int")
    (lab.folder / "jax/_src/xla_bridge.py").write_text(
        "class Device: process_index = 1\n"
        "class _default_backend: platform = 'cpu'; process_index = int; "
        "devices = local_devices = lambda: [Device]\n"
        "def backends(): pass"
    )
    program = (
        "import os, sys, time; from jax._src import xla_bridge; xla_bridge.backends()\n"
        f"while not os.path.exists('{go}'): time.sleep(0.01)\n{ending}"
    )
    job = run(
        lab, sys.executable, "-c", program, coordinator=coordinator, env={"PYTHONPATH": str(lab.folder)}
    )
    coordinator.wait_for_agents(1)
    go.touch()
    exit_status, cause = ENDINGS[ending]
    wait_for_status(coordinator, lambda now: now["state"] == "gone", "the end")
    if cause:
        # Before Linux 6.15 the agent can read a status only until the parent has.
        now = wait_for_status(coordinator, lambda now: now["phase"] == "failed", "the crash")
        assert [(it["kind"], it["ranks"], it["cause"]) for it in now["incidents"]] == [("crash", [0], cause)]
    assert job.wait() == exit_status
    if cause:
        assert "has ended" in coordinator.capture().stdout
        assert agent_pids(lab)
    else:
        wait_for_agents_to_end(lab)


def test_the_python_package_works_with_the_jobs_own_coordinator(lab, sliceprof):
    script = lab.folder / "train.py"
    script.write_text(USES_THE_PACKAGE)

    run(lab, sys.executable, script, flags=NO_TRIGGER, env=PACKAGE).wait_to_say("succeeded")

    def states():
        return [capture["state"] for capture in sliceprof("list", "--json").lines]

    wait_for(lambda: states() == ["succeeded"] * 2, "its trace", every=0.3)


def test_a_rank_that_is_slow_to_die_is_a_crash_all_the_same(lab):
    coordinator, ptrace_seize, any_thread = Coordinator(lab), 0x4206, 0x40000000
    job = run(lab, sys.executable, LOOP, coordinator=coordinator, flags=NO_TRIGGER)
    wait_for_status(coordinator, has_pace, "its steps")
    # A traced thread stays until its tracer waits for it, as one does while a driver frees its device.
    thread = next(int(id) for id in os.listdir(f"/proc/{job.child.pid}/task") if int(id) != job.child.pid)
    assert ctypes.CDLL(None).ptrace(ptrace_seize, thread, None, None) == 0

    job.signal(signal.SIGKILL)
    try:
        status = wait_for_status(coordinator, lambda now: now["phase"] == "failed", "its end")
    finally:
        os.waitpid(thread, any_thread)

    assert [it["cause"] for it in status["incidents"] if it["kind"] == "crash"] == ["was killed by SIGKILL"]
