"""`sliceprof run` leaves a command as it is, whatever becomes of hook, agent and coordinator."""

import ctypes
import os
import re
import select
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from harness import ROOT, Coordinator, Outcome, free_port, wait_for
from harness.run import (
    LOOP,
    agent_pids,
    end_agents,
    run,
    run_folders,
    wait_for_agents_to_end,
    wait_for_folders,
)

INHERITED = "grep -E '^Sig(Blk|Ign)' /proc/self/status; cat /proc/self/limits; ls /proc/self/fd; umask; pwd"


def ours(process):
    return [line for line in process.stderr.splitlines() if line.startswith("sliceprof")]


def steps_on(job):
    seen = job.stdout.count("step")
    wait_for(lambda: job.stdout.count("step") > seen + 20, "more steps")
    return job.alive


def test_pid_streams_and_exit_status_are_the_commands_own(lab):
    job = run(lab, "sh", "-c", 'echo $$ "$1"; cat; echo said >&2; exit 7', "sh", "--a_b", stdin=b"input")
    assert (job.wait(), job.stdout, job.stderr) == (7, f"{job.child.pid} --a_b\ninput", "said\n")
    wait_for_folders(lab)
    wait_for_agents_to_end(lab)


def test_a_command_that_cannot_be_run_exits_as_in_a_shell(lab):
    (lab.folder / "data").touch()
    missing, plain = Outcome(run(lab, "no-such-command")), Outcome(run(lab, lab.folder / "data"))
    assert (missing.status, plain.status) == (127, 126)
    assert "no-such-command: command not found" in missing.stderr
    assert Outcome(run(lab, "true", flags=["--slow-steps", "0.5"])).status == 2
    wait_for_folders(lab)


@pytest.mark.parametrize("ignored", ["HUP", "CHLD XFSZ"])
def test_the_command_inherits_what_it_would_have(lab, ignored):
    def inherited(*prefix):
        script = (
            f'ulimit -Sn 512 -f 900; trap "" {ignored}; exec 7</dev/null; exec "$@" bash -c "{INHERITED}"'
        )
        return Outcome(lab.spawn("shell", "bash", "-c", script, "bash", *prefix)).stdout

    reach = ["--coordinator", f"127.0.0.1:{free_port()}"]
    assert inherited(lab.binaries / "sliceprof", "run", *reach, "--") == inherited() != ""


def test_the_job_has_no_child_that_it_did_not_start(lab):
    result = Outcome(run(lab, sys.executable, "-c", "import os; os.wait()"))
    assert "ChildProcessError" in result.stderr


def piped(lab, script, **options):
    """`run`, with its output in a pipe."""
    lab.cleanups.append(end_agents)
    command = [lab.binaries / "sliceprof", "run", "--", "bash", "-c", script]
    streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.Popen(command, env=lab.env, cwd=lab.folder, text=True, **streams, **options)


@pytest.mark.parametrize("detach", ["", "setsid", "timeout 100"])
def test_the_agent_stays_for_a_background_process_and_keeps_none_of_the_jobs_pipes_open(lab, detach):
    read_end, write_end = os.pipe()
    with piped(
        lab, f"{detach} sleep 100 >/dev/null 2>&1 {write_end}>&- & echo $!", pass_fds=[write_end]
    ) as job:
        os.close(write_end)
        background = int(job.communicate(timeout=50)[0])
    with open(read_end) as pipe:
        assert pipe.read() == ""
    assert len(agent_pids(lab)) == 1
    os.kill(background, signal.SIGTERM)
    wait_for_agents_to_end(lab)


@pytest.mark.timeout(60)
def test_a_command_that_closes_its_output_closes_the_pipe(lab):
    with piped(lab, "echo ready; exec >&- 2>&-; read line") as job:
        assert job.stdout.read() == "ready\n"
        assert job.poll() is None


def test_empty_variables_are_unset_ones(lab, sliceprof):
    names = set()
    for command in ("run", "capture", "agent", "coordinator", "schedule create"):
        names |= set(re.findall(r"SLICEPROF_\w+", sliceprof(*command.split(), "--help").stdout))
    assert {"SLICEPROF_TOKEN_FILE", "SLICEPROF_JOB", "SLICEPROF_LOG_LEVEL"} <= names
    empty = dict.fromkeys([*names, "SLICEPROF_RUN", "SLICEPROF_AGENT"], "")

    job = Outcome(lab.start("run", "--", "echo", "ran", env=empty))
    assert (job.status, job.stdout, job.stderr) == (0, "ran\n", "")
    wait_for_folders(lab)
    for command in (["jobs"], ["schedule", "list"]):
        assert sliceprof(*command, env=empty).stderr == sliceprof(*command).stderr != ""


@pytest.mark.parametrize("blocks", [0, 4])
def test_a_limit_on_the_size_of_files_does_not_stop_the_job(lab, blocks):
    script = f'ulimit -f {blocks}; exec "$0" run -- sh -c "exit 7"'
    assert lab.spawn("limited", "bash", "-c", script, lab.binaries / "sliceprof").wait() == 7
    assert not run_folders(lab)


def test_only_the_environments_of_the_jobs_processes_are_read(lab):
    def watch(process):
        libc, in_open = ctypes.CDLL(None), 0x20
        events = open(libc.inotify_init1(os.O_CLOEXEC))  # noqa: SIM115
        assert libc.inotify_add_watch(events.fileno(), b"/proc/%d/environ" % process.child.pid, in_open) > 0
        return events

    with watch(lab.spawn("stranger", "sleep", "100")) as strangers:
        job = run(lab, sys.executable, "-c", "import jaxlib.utils, time; time.sleep(100)")
        with watch(job) as own:
            assert select.select([own], [], [], 60)[0]
        job.kill()
        wait_for_folders(lab)
        assert not select.select([strangers], [], [], 0)[0]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_to_the_group_ends_the_command_and_the_agent_tidies_up(lab, number):
    job = run(lab, "sh", "-c", "echo ready; exec sleep 100")
    job.wait_to_say("ready")
    (agent,) = wait_for(lambda: agent_pids(lab), "the agent to start")
    assert os.getsid(agent) != os.getsid(job.child.pid)
    os.killpg(job.child.pid, number)
    assert job.wait() == -number
    wait_for_folders(lab)


def test_bad_surroundings_cost_one_line(lab):
    reach = ["--coordinator", f"127.0.0.1:{free_port()}"]
    for cause, options in {
        "TMPDIR": {"env": {"XDG_STATE_HOME": "/dev/null", "TMPDIR": "/no/such/folder"}},
        "/no/token": {"flags": [*reach, "--token-file", "/no/token"]},
    }.items():
        job = run(lab, "echo", "ran", **options)
        assert (job.wait(), job.stdout) == (0, "ran\n")
        (line,) = job.stderr.splitlines()
        assert cause in line


def test_another_sitecustomize_still_runs_and_the_path_is_the_jobs_own(lab):
    (lab.folder / "sitecustomize.py").write_text("THEIRS = True")
    program = [sys.executable, "-c", "import sitecustomize, sys; print(sitecustomize.THEIRS, sys.path)"]
    env = {"PYTHONPATH": str(lab.folder)}
    hooked, plain = Outcome(run(lab, *program, env=env)), Outcome(lab.spawn("plain", *program, env=env))
    assert (hooked.stdout, hooked.stderr) == (plain.stdout, "")
    assert hooked.stdout.startswith("True")


def test_a_job_that_removes_the_hook_runs_on(lab):
    program = (
        "import os, shutil, jax; shutil.rmtree(os.environ['SLICEPROF_HOOK_DIR']); print(jax.numpy.ones(2))"
    )
    job = run(lab, "sh", "-c", '"$0" -c "$1" && "$0" -c "print(1)"', sys.executable, program)
    assert (job.wait(), job.stdout, len(job.stderr.splitlines())) == (0, "[1. 1.]\n1\n", 1)


@pytest.mark.parametrize("bridge", ["", "def backends(): return {}"])
def test_an_unknown_jax_costs_one_line(lab, bridge):
    (lab.folder / "jax/_src").mkdir(parents=True)
    (lab.folder / "jax/__init__.py").touch()
    (lab.folder / "jax/_src/xla_bridge.py").write_text(bridge)
    program = "from jax._src import xla_bridge as b; print([getattr(b, 'backends', dict)() for _ in 'ab'])"
    job = run(lab, sys.executable, "-c", program, env={"PYTHONPATH": str(lab.folder)})
    assert (job.wait(), job.stdout, len(job.stderr.splitlines())) == (0, "[{}, {}]\n", 1)


def test_the_job_outlives_its_coordinator_and_its_agent(lab):
    coordinator = Coordinator(lab)
    long_folder = lab.folder / ("long" * 30)
    long_folder.mkdir()
    job = run(lab, sys.executable, LOOP, coordinator=coordinator, env={"XDG_STATE_HOME": str(long_folder)})
    coordinator.wait_for_agents(1)
    coordinator.process.kill()
    job.wait_to_say("the agent keeps trying")
    assert steps_on(job)
    coordinator.process.start()
    coordinator.process.wait_to_say("listening")
    coordinator.wait_for_agents(1)

    (agent,) = agent_pids(lab)
    os.kill(agent, signal.SIGSTOP)
    assert steps_on(job)
    os.kill(agent, signal.SIGKILL)
    job.wait_to_say("the agent has gone")
    assert steps_on(job)
    assert len(ours(job)) == 2


@pytest.mark.parametrize(("how", "cause"), [("PYTHONPATH=/opt $0", "overwritten"), ("$0 -I", "-I")])
def test_a_python_that_the_hook_cannot_reach_is_named(lab, how, cause):
    job = run(lab, "sh", "-c", f"{how} -c 'import jaxlib.utils, time; time.sleep(100)'; :", sys.executable)
    job.wait_to_say("unwatched")
    assert cause in job.stderr


def test_the_wheels_variable_does_what_run_does(lab):
    coordinator, venv = Coordinator(lab), lab.folder / "venv"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    (packages,) = venv.glob("lib/*/site-packages")
    for file in (ROOT / "python/wheel-data/purelib").glob("*.p*"):
        (packages / file.name).symlink_to(file)
    (packages / "jax.pth").write_text(next(path for path in sys.path if Path(path, "jax").is_dir()))
    (venv / "bin/sliceprof").symlink_to(lab.binaries / "sliceprof")
    python = venv / "bin/python"
    loaded = [python, "-c", "import sys; print(sorted(name for name in sys.modules if 'sliceprof' in name))"]
    assert Outcome(lab.spawn("unset", *loaded)).stdout == "[]\n"
    assert "_sliceprof_hook" in Outcome(run(lab, python, "-I", *loaded[1:])).stdout

    env = {
        "SLICEPROF_RUN": "1",
        "SLICEPROF_COORDINATOR": coordinator.url,
        "SLICEPROF_RUN_PORT": str(free_port()),
    }
    job = lab.spawn("wheel", python, LOOP, env=env)
    job.wait_to_say("ready")
    coordinator.wait_for_agents(1, "plain_loop")
    assert coordinator.capture(job="plain_loop").outcomes == ["captured"]
    assert not ours(job)
