"""What `sliceprof run` keeps on its host: where, for whom and for how long, and when it has no room."""

import hashlib
import os
import re
import shutil
import signal
import stat
import sys
import time
from pathlib import Path

import pytest
from harness import Coordinator, Outcome, free_port, wait_for
from harness.exports import events
from harness.run import (
    LOOP,
    agent_pids,
    end_agents,
    run,
    run_folders,
    wait_for_agents_to_end,
    wait_for_folders,
)
from harness.tools import need_root


def age(folder, hours):
    then = time.time() - hours * 3600
    for path in [folder, *folder.rglob("*")]:
        os.utime(path, (then, then))


def test_traces_that_outlive_job_and_coordinator_are_announced_fetched_and_expired(lab, sliceprof):
    coordinator = Coordinator(lab, "--agent-grace", "1s")
    peers, logs = f"127.0.0.1:{free_port()}", lab.folder / "fetched"
    # Neither host sees the other's state. The second has no home to write in.
    (lab.folder / "first").mkdir()
    hosts = [{"TMPDIR": str(lab.folder / "first")}, {"XDG_STATE_HOME": "/dev/null"}]
    loop = [sys.executable, LOOP, "--size", 2, "--peers", peers, "--rank"]
    ranks = [run(lab, *loop, rank, coordinator=coordinator, env=env) for rank, env in enumerate(hosts)]
    coordinator.wait_for_agents(2)
    coordinator.start("capture", "--job", "train", "--duration", "200s").wait_to_say("recording")
    capture = coordinator.wait_for_window()
    for rank in ranks:
        rank.wait_to_say(f"step {rank.stdout.count('step') + 40}\n")
    coordinator.process.kill()
    for rank in ranks:
        rank.signal(signal.SIGINT)

    for rank in ranks:
        assert rank.wait() == -signal.SIGINT
        wait_for(lambda: f"`sliceprof fetch {capture} --logdir DIR`" in rank.stderr, "the line")  # noqa: B023
        assert list(Path(re.search(r"is in (\S+),", rank.stderr)[1]).glob(f"{capture}.*.trace"))
    for folder in run_folders(lab):
        assert not [path for path in [folder, *folder.rglob("*")] if path.lstat().st_mode & stat.S_IRWXO]

    fetch = ["fetch", capture, "--json", "--logdir"]
    first = sliceprof(*fetch, logs, env=hosts[0])
    assert (first.status, first.outcomes) == (3, ["captured", "lost"])
    for _ in range(2):
        both = sliceprof(*fetch, logs, env=hosts[1])
        assert (both.status, both.outcomes, both.session) == (0, ["captured"] * 2, first.session)
    for target in both.json["targets"]:
        assert hashlib.sha256((both.session / target["file"]).read_bytes()).hexdigest() == target["sha256"]
        assert "PjitFunction(train_step)" in {event.name for event in events(both.session / target["file"])}

    wait_for_agents_to_end(lab)
    coordinator.process.start()
    coordinator.process.wait_to_say("listening")
    coordinator.run("stop", capture)
    with_coordinator = coordinator.run(*fetch, lab.folder / "again")
    assert (with_coordinator.status, with_coordinator.outcomes) == (0, ["captured"] * 2)

    old, young = run_folders(lab)
    age(old, 25)
    age(young, 23)
    run(lab, "true").wait()
    wait_for_folders(lab, young)
    age(young, 25)
    late = sliceprof(*fetch, logs)
    assert (late.status, run_folders(lab)) == (2, [])
    assert f"this host has no trace of capture {capture}" in late.stderr


def test_the_shortest_job_expires_old_folders_and_leaves_none(lab):
    for _ in range(20):
        (old := Path(lab.env["TMPDIR"]) / "sliceprof-run-old").mkdir()
        age(old, 25)
        run(lab, "true").wait()
        wait_for_folders(lab)


def test_the_folder_of_a_running_job_never_expires_and_that_of_a_killed_agent_does(lab, sliceprof):
    job = run(lab, "sleep", "100")
    (folder,) = wait_for(lambda: [one for one in run_folders(lab) if (one / "alive").exists()], "its agent")
    fetch = ["fetch", "some-capture", "--logdir", lab.folder / "logs"]
    age(folder, 25)
    sliceprof(*fetch)
    assert run_folders(lab) == [folder]

    end_agents(lab)
    wait_for(lambda: not agent_pids(lab, job), "the agent to end")
    sliceprof(*fetch)
    assert not run_folders(lab)


@pytest.mark.parametrize("trouble", ["a small disk", "a cleaner"])
def test_stacks_need_no_disk(lab, trouble):
    coordinator, disk = Coordinator(lab), lab.folder / "disk"
    disk.mkdir()
    prefix = []
    if trouble == "a small disk":
        need_root("mounts")
        prefix = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs -o size=8m small "$0" && exec "$@"', disk]
    lab.cleanups.append(end_agents)
    command = [lab.binaries / "sliceprof", "run", *coordinator.reach, "--job", "train", "--port", free_port()]
    env = dict.fromkeys(["TMPDIR", "XDG_STATE_HOME"], str(disk))
    job = lab.spawn("run", *prefix, *command, "--", sys.executable, LOOP, env=env)
    job.wait_to_say("ready")
    coordinator.wait_for_agents(1)
    if trouble == "a cleaner":
        shutil.rmtree(disk)

    stacks = coordinator.capture("--backend", "stacks")

    assert stacks.outcomes == ["captured"]
    assert "plain_loop.py" in Outcome(lab.start("report", stacks.session)).stdout
    assert job.alive and job.stderr == ""
