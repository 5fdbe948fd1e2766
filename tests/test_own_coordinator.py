"""`sliceprof run` with no coordinator: the job has its own, which answers in the log and needs no address."""

import json
import os
import re
import signal
import sys
from pathlib import Path

import pytest
from harness import Coordinator, Outcome, free_port, need, wait_for
from harness.oncall import SECRET, Webhook, ask
from harness.own import network, said, separate_homes, wait_for_line
from harness.run import LOOP, NO_TRIGGER, agent_pids, run, wait_for_agents_to_end
from harness.stalls import TRANSFORMER

# Neither in plain text nor with TLS may a caller without a key get an answer.
KNOCK = """
import socket, ssl, sys
address, context = (sys.argv[1], int(sys.argv[2])), ssl._create_unverified_context()
for secure in (lambda plain: plain, context.wrap_socket):
    try:
        with secure(socket.create_connection(address)) as caller:
            caller.sendall(b"gPRI * HTTP/2.0\\r\\n\\r\\nSM\\r\\n\\r\\n")
            print("served" if caller.recv(1) == b"g" else "refused")
    except OSError:
        print("refused")
"""
# On a slow machine a job may truly wait at its start, and its log would say so.
NO_STALLS = ("--stall-after", "0", *NO_TRIGGER)
# On a busy host a thread can lose its core between any two lines.
STARVED = """
import runpy, sys, time
def starve(frame, *_):
    if frame.f_code.co_filename.endswith("_sliceprof_hook/startup.py"):
        time.sleep(0.15)
        return starve
sys.settrace(starve)
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""
# The hook's thread loses its core within a look, and the job takes its last steps meanwhile.
STARVED_AT_EXIT = """
import jax, sys, threading, time
step, is_looking = jax.jit(lambda x: x + 1), threading.Event()
jax.devices()
def starve():
    if not is_looking.is_set():
        is_looking.set()
        time.sleep(0.5)
    look()
with jax.profiler.StepTraceAnnotation("train", step_num=0):
    step(0).block_until_ready()
looker = sys.modules["_sliceprof_hook.looks"].looker
look, looker._look = looker._look, starve
is_looking.wait()
with jax.profiler.StepTraceAnnotation("train", step_num=1):
    step(0).block_until_ready()
"""


def loops(hosts, *args, flags=(), env=None):
    job = [sys.executable, LOOP, "--size", len(hosts), "--peers", f"127.0.0.1:{free_port()}", *args]
    return [run(host, *job, "--rank", rank, flags=flags, env=env) for rank, host in enumerate(hosts)]


def status(host, *flags):
    return Outcome.of(host, "status", "--json", *flags).json


def wait_until_watched(host, size, *flags):
    def is_watched():
        known = Outcome.of(host, "status", "--json", *flags).lines
        return known and sum(bool(rank["step"]) and not rank["gone"] for rank in known[0]["ranks"]) == size

    wait_for(is_watched, "every rank to step", 240, every=0.5)


def test_four_hosts_with_no_service_are_captured_from_any_and_their_log_explains_a_hang(lab):
    control = lab.folder / "control.json"
    job = [sys.executable, TRANSFORMER, "--peers", "host0:8476", "--control", control, "--seconds", 900]
    # The stall's limit is shortened only to save the test half a minute.
    flags = ["--stall-after", "4s", *NO_TRIGGER]
    with network(lab, 4) as hosts:
        ranks = [
            host.run(*job, "--rank", rank, flags=flags, clock_error_ms=error_ms)
            for rank, (host, error_ms) in enumerate(zip(hosts, [0, 4000, -2500, 10000], strict=True))
        ]
        wait_until_watched(hosts[2], 4)
        ranks[2].wait_to_say("ready", 300)

        capture = Outcome.of(hosts[2], "capture", "--steps", 5, "--logdir", "logs", "--json")

        assert capture.outcomes == ["captured"] * 4, capture
        assert sorted(file.name for file in capture.session.glob("*.pb")) == [
            f"host{rank}-rank{rank}.xplane.pb" for rank in range(4)
        ]
        assert capture.session.is_relative_to(hosts[2].folder) and len(capture.json["common_steps"]) >= 5
        for target, error_ms in zip(capture.json["targets"], [0, 4000, -2500, 10000], strict=True):
            assert abs(target["clock_offset_us"] - error_ms * 1000) <= target["clock_uncertainty_us"] + 1

        sockets = Outcome(hosts[0].spawn("ss", need("ss"), "-ltnpH")).stdout
        (port,) = re.findall(r"\s(?:\*|\[::\]|0\.0\.0\.0):(\d+) .*\"sliceprof", sockets)
        stranger = hosts[3].spawn("stranger", sys.executable, "-c", KNOCK, "10.97.0.1", port)
        assert Outcome(stranger).stdout == "refused\nrefused\n"

        control.write_text(json.dumps({"fault": "hang-lock", "fault_rank": 1}))
        line = wait_for_line(ranks[0], r"hangs.*host1-rank1 \(rank 1\)")

        number = int(re.search(r"pause \(transformer\.py:(\d+)\)", line)[1])
        assert TRANSFORMER.read_text().splitlines()[number - 1].strip() == "lock.acquire()"
        wait_for_line(ranks[1], re.escape(line))
        assert line not in said(ranks[2]) + said(ranks[3])
        stacks = re.search(r"`sliceprof show (\w+)`", wait_for_line(ranks[0], "stacks are saved"))[1]
        assert "transformer.py" in Outcome.of(hosts[3], "show", stacks).stdout
        assert status(hosts[3])["state"] == "stalled"


def test_a_healthy_job_says_one_line_and_every_host_answers_after_it_and_a_restart_continues(lab):
    with separate_homes(lab, 2) as hosts:
        ranks = loops(hosts, "--steps", 30)
        assert [rank.wait(240) for rank in ranks] == [0, 0]
        wait_for_agents_to_end(lab)
        (summary,) = said(ranks[0])
        assert re.fullmatch(
            r"job plain_loop ended after 30 steps.* Goodput \d+%; the largest loss was .*", summary
        )
        assert said(ranks[1]) == []
        for host in hosts:
            assert [status(host)[key] for key in ("job", "state", "phase")] == [
                "plain_loop",
                "gone",
                "finished",
            ]
        assert "has ended" in Outcome.of(hosts[1], "capture", "--steps", 5).stderr

        # The other host has rank 0 now, and only a copy of the record.
        ranks = loops(hosts[::-1], flags=NO_TRIGGER)
        wait_until_watched(hosts[0], 2)
        capture = Outcome.of(hosts[0], "capture", "--duration", "2s", "--json")
        assert capture.outcomes == ["captured"] * 2, capture
        ranks[1].signal(signal.SIGKILL)
        for rank in ranks:
            wait_for_line(rank, r"job plain_loop has failed: rank 1 \(.*\) was killed by SIGKILL")
        wait_for_line(ranks[0], "job plain_loop failed after")
        ranks[0].kill()
        wait_for_agents_to_end(lab)

        for host in hosts:
            assert [attempt["phase"] for attempt in status(host)["attempts"]] == ["finished", "failed"]
            assert [one["id"] for one in Outcome.of(host, "list", "--json").lines] == [capture.json["id"]]
        fetched = Outcome.of(hosts[1], "fetch", capture.json["id"], "--logdir", "logs", "--json")
        assert len(list(fetched.session.glob("*.xplane.pb"))) == 2
        state = Path(hosts[1].env["XDG_STATE_HOME"], "sliceprof/jobs")
        assert not [path for path in state.glob("*/*") if path.is_file() and path.stat().st_mode & 0o077]


def test_when_rank_0s_host_dies_the_others_say_what_they_know(lab):
    with separate_homes(lab, 2) as hosts:
        ranks = loops(hosts)
        wait_until_watched(hosts[1], 2)
        copy = Path(hosts[1].env["XDG_STATE_HOME"], "sliceprof/jobs/plain_loop/copy")
        wait_for(lambda: copy.exists() and b" jobs/plain_loop\n" in copy.read_bytes(), "a copy of the record")

        for pid in [*agent_pids(hosts[0]), ranks[0].child.pid]:
            os.kill(pid, signal.SIGKILL)

        assert re.search(r"Rank 1 .*at step \d+", wait_for_line(ranks[1], "has lost rank 0's agent"))
        assert status(hosts[1])["job"] == "plain_loop"


def test_a_rank_that_waits_at_the_rendezvous_says_so_itself(lab, sliceprof):
    job = [sys.executable, LOOP, "--size", 2, "--peers", f"127.0.0.1:{free_port()}"]
    rank = run(lab, *job, flags=["--stall-after", "1s"])

    line = wait_for_line(
        rank, r"rank 0 of 2 has waited .* in jax.distributed.initialize, in main \(plain_loop"
    )

    assert sliceprof("status", "--json").json["phase"] == "starting"
    # The log's line is written once, and the wait grows.
    assert re.search(
        rf"rank 0 of 2 has waited for .+ in {re.escape(line.partition(' in ')[2])}",
        sliceprof("status").stderr,
    )


def test_a_rank_that_is_starved_while_its_hook_starts_is_watched(lab):
    (lab.folder / "starved.py").write_text(STARVED)
    job = [LOOP, "--size", 2, "--peers", f"127.0.0.1:{free_port()}"]
    run(lab, sys.executable, *job, "--rank", 0, flags=NO_STALLS)
    starved = run(lab, sys.executable, lab.folder / "starved.py", *job, "--rank", 1, flags=NO_STALLS)

    starved.wait_to_say("ready", 240)

    assert said(starved) == []
    wait_until_watched(lab, 2)


def test_the_last_step_counts_though_the_hook_is_starved_at_the_exit(lab):
    (lab.folder / "train.py").write_text(STARVED_AT_EXIT)

    job = run(lab, sys.executable, lab.folder / "train.py", flags=NO_STALLS)

    assert job.wait(240) == 0
    wait_for_agents_to_end(lab)
    (summary,) = said(job)
    assert summary.startswith("job train ended after 2 steps")


def test_the_ranks_find_each_other_without_waiting_for_a_disk(lab):
    ranks = loops([lab] * 2, flags=NO_STALLS, env=lab.preload("hang") | {"HUNG_FLUSHES": "1"})

    wait_until_watched(lab, 2)

    assert [said(rank) for rank in ranks] == [[], []]


def test_two_jobs_of_one_script_get_a_name_each_and_a_command_asks_which(lab, sliceprof):
    first = run(lab, sys.executable, LOOP)
    wait_until_watched(lab, 1)
    second = run(lab, lab.binaries / "sliceprof", "run", "--port", free_port(), "--", sys.executable, LOOP)
    wait_until_watched(lab, 1, "--job", "plain_loop-2")

    for command in (["status"], ["list"], ["capture"]):
        refused = sliceprof(*command)
        assert refused.status == 2 and "2 jobs running: plain_loop, plain_loop-2; choose" in refused.stderr
    assert [job["name"] for job in sliceprof("jobs", "--json").lines] == ["plain_loop", "plain_loop-2"]
    first.signal(signal.SIGINT)
    first.wait()
    assert wait_for_line(first, "^job plain_loop was stopped after") == said(first)[-1]
    assert status(lab)["job"] == "plain_loop-2" and second.alive


def test_two_jobs_of_one_script_get_a_name_each_on_a_shared_coordinator(lab):
    coordinator = Coordinator(lab)
    loops([lab, lab], flags=coordinator.reach)
    coordinator.wait_for_agents(2, "plain_loop", 240)

    second = loops([lab, lab], flags=coordinator.reach)

    coordinator.wait_for_agents(2, "plain_loop-2", 240)
    wait_for_line(second[0], "is running already, so this one is plain_loop-2")
    for job in ("plain_loop", "plain_loop-2"):
        wait_until_watched(lab, 2, "--job", job, *coordinator.reach)
        assert len(status(lab, "--job", job, *coordinator.reach)["attempts"]) == 1


def test_a_second_trainer_under_one_run_is_said_to_be_unwatched_until_the_first_has_finished(lab):
    go, stop = lab.folder / "go", lab.folder / "stop"
    wait = f"while not os.path.exists('{stop}'): time.sleep(0.05)"
    prepare = f"import jax, os, time\njax.devices()\nopen('{go}', 'w')\n{wait}"
    (lab.folder / "prep.py").write_text(prepare)
    script = f'"$0" {lab.folder}/prep.py & until [ -e {go} ]; do sleep 0.05; done; "$0" {LOOP}'
    job = run(lab, "sh", "-c", script, sys.executable)

    wait_for_line(job, r"process \d+ takes steps too, and is not watched")
    stop.touch()

    wait_until_watched(lab, 1)


def test_ranks_with_no_rendezvous_watch_themselves_and_say_so(lab):
    # As on a TPU, where JAX gives a process its rank with no call of `jax.distributed.initialize`.
    program = f"""
import runpy
import _sliceprof_hook.rendezvous as rendezvous
rendezvous.offer = lambda *_: None
runpy.run_path("{LOOP}", run_name="__main__")
"""
    (script := lab.folder / "train.py").write_text(program)
    with separate_homes(lab, 2) as hosts:
        job = [sys.executable, script, "--size", 2, "--peers", f"127.0.0.1:{free_port()}"]
        ranks = [run(host, *job, "--rank", rank) for rank, host in enumerate(hosts)]
        wait_for_line(ranks[1], "2 ranks have no rendezvous.* this host watches only its own ranks")
        wait_until_watched(hosts[1], 1)

        stacks = Outcome.of(hosts[1], "capture", "--backend", "stacks", "--json")

        assert (stacks.status, [target["rank"] for target in stacks.json["targets"]]) == (0, [1])
        assert "rank 0" not in stacks.json["finding"].lower()


@pytest.mark.parametrize("trouble", ["no room", "a damaged record"])
def test_trouble_with_the_record_costs_one_line_and_the_job_is_still_watched(lab, trouble):
    jobs = Path(lab.env["XDG_STATE_HOME"], "sliceprof/jobs")
    jobs.mkdir(parents=True)
    if trouble == "no room":
        (jobs / "plain_loop").touch()
    else:
        (jobs / "plain_loop").mkdir()
        (jobs / "plain_loop/record").write_text('{"format": 99}\n')

    job = run(lab, sys.executable, LOOP, "--steps", 10)

    assert job.wait(240) == 0
    wait_for_agents_to_end(lab)
    line, summary = said(job)
    assert summary.startswith("job plain_loop ended after 10 steps")
    if trouble == "no room":
        assert line.startswith("cannot save the job's record")
    else:
        assert "a newer sliceprof wrote it" in line
        assert (jobs / "plain_loop/record.unread").read_text() == '{"format": 99}\n'


def test_a_coordinator_that_was_named_and_is_down_is_not_replaced(lab, sliceprof):
    job = run(lab, sys.executable, LOOP, flags=["--coordinator", f"127.0.0.1:{free_port()}"])
    job.wait_to_say("ready")

    wait_for_line(job, "the agent keeps trying")
    assert "no job of yours has run on this host" in sliceprof("status").stderr


def test_it_pages_and_ends_a_hung_job_and_the_link_opens_after_the_job_has_gone(lab):
    webhook, control = Webhook(lab), lab.folder / "control.json"
    flags = ["--stall-after", "4s", "--abort-after", "5s", *NO_TRIGGER, "--webhook", webhook.url]
    job = [sys.executable, TRANSFORMER, "--size", 2, "--peers", f"127.0.0.1:{free_port()}"]
    ranks = [run(lab, *job, "--control", control, "--rank", rank, flags=flags) for rank in range(2)]
    ranks[0].wait_to_say("ready", 300)
    wait_until_watched(lab, 2)
    assert not [pid for pid in agent_pids(lab) if SECRET in Path(f"/proc/{pid}/cmdline").read_text()]

    control.write_text(json.dumps({"fault": "hang-lock", "fault_rank": 1}))

    began = webhook.wait_for("began")
    assert re.match(
        r"transformer hangs on rank 1 .* Run `sliceprof dashboard --job transformer`", began["text"]
    )
    assert [rank.wait() for rank in ranks] == [-9, -9]
    assert "ended by --abort-after" in webhook.wait_for("ended")["text"]
    wait_for_agents_to_end(lab)
    relay = lab.start("dashboard", "--port", 0)
    address, page = wait_for(lambda: re.fullmatch(r"http://(.*)/(#.*)\n", relay.stdout), "the link").groups()
    (hang,) = [
        it for it in json.loads(ask(address, "/ui/job?name=transformer")[1])["incidents"] if it["aborted"]
    ]
    assert began["url"] == f"http://127.0.0.1:7453/{page}/incidents/{hang['time']}"
    stacks = json.loads(ask(address, f"/ui/capture?id={hang['capture_id']}")[1])["summary"]
    assert stacks["groups"][0]["frames"][0]["name"] == "pause"
