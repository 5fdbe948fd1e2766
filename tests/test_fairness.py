"""No caller, and no stranger, keeps another from its captures."""

import contextlib
import resource
import signal
import socket

import pytest
from harness import Agent, Coordinator, StandIn, free_port, wait_for
from harness.injob import listening_agents, script
from harness.oncall import ask
from harness.product import target

RULES = """
[[caller]]
name = "red"
token_file = "red.token"
jobs = ["*"]

[[caller]]
name = "blue"
token_file = "blue.token"
jobs = ["*"]

[[agent]]
name = "*"
token_file = "agent.token"
jobs = ["*"]
"""


def serve(coordinator, job, *flags):
    address = StandIn(coordinator.lab).address
    Agent(coordinator, job, "--target", target(0, 1, address, job), *flags).process.wait_to_say("attached")


def window_start(coordinator, capture):
    ended = coordinator.run("wait", capture, "--json")
    assert ended.status == 0, ended
    return ended.json["window"]["start"]


def test_captures_that_wait_for_absent_jobs_hold_no_slot(lab):
    coordinator = Coordinator(lab, "--max-in-flight", 4)
    serve(coordinator, "train")
    wait_for(lambda: coordinator.capture(job="typo").status == 2, "the coordinator to know its jobs")
    for number in range(6):
        assert coordinator.capture("--wait-for-job", "1h", "--detach", job=f"absent-{number}").status == 0

    assert coordinator.capture().outcomes == ["captured"]


def test_each_caller_has_a_limit_of_its_own(lab):
    token = {name: ["--token-file", lab.folder / f"{name}.token"] for name in ("red", "blue", "agent")}
    for name, (_, file) in token.items():
        file.write_text(f"{name}-0123456789abcdef")
    (lab.folder / "access.toml").write_text(RULES)
    coordinator = Coordinator(lab, "--max-in-flight", 1, "--access-file", lab.folder / "access.toml")
    for job in ("train", "eval"):
        serve(coordinator, job, *token["agent"])
    assert coordinator.capture("--duration", "5m", "--detach", *token["red"]).status == 0

    refused, other = (coordinator.capture(*token[name], job="eval") for name in ("red", "blue"))

    assert (refused.status, "caller red has 1 captures running" in refused.stderr) == (2, True), refused
    assert other.outcomes == ["captured"], other


@pytest.mark.parametrize("waiting_for", ["profilers", "job"])
def test_waiting_captures_run_in_the_order_of_their_requests(lab, waiting_for):
    coordinator = Coordinator(lab)
    if waiting_for == "profilers":
        serve(coordinator, "train")
        first = coordinator.capture("--duration", "5m", "--detach").json["id"]
    flags = ["--duration", "500ms", "--wait-for-job", "5m", "--detach"]
    captures = [coordinator.capture(*flags).json["id"] for _ in range(6)]

    if waiting_for == "profilers":
        coordinator.run("cancel", first)
    else:
        serve(coordinator, "train")

    starts = [window_start(coordinator, capture) for capture in captures]
    assert starts == sorted(starts)


def test_a_doctor_that_waits_for_a_slow_host_keeps_no_capture_from_the_others(lab):
    coordinator, healthy = Coordinator(lab), StandIn(lab)
    _, slow = coordinator.agents([healthy.address, StandIn(lab).address])
    slow.process.signal(signal.SIGSTOP)
    doctor = coordinator.start("doctor", "--job", "train")
    wait_for(lambda: healthy.calls("probe"), "the check of the healthy host")

    result = coordinator.capture("--hosts", "first")

    assert (result.outcomes, doctor.alive) == (["captured"], True), result


@contextlib.contextmanager
def silent_connections(address, count):
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    host, port = address.split(":")
    with contextlib.ExitStack() as connections:
        for _ in range(count):
            connections.enter_context(socket.create_connection((host, int(port)), timeout=30))
        yield


@pytest.fixture
def few_files(lab):
    """Gives sliceprof's processes a hard limit of 1,024 open files."""
    wrapper = lab.folder / "limited/sliceprof"
    wrapper.parent.mkdir()
    wrapper.write_text(f'#!/bin/sh\nulimit -n 1024\nexec "{lab.binaries}/sliceprof" "$@"\n')
    wrapper.chmod(0o755)
    lab.binaries = wrapper.parent


@pytest.mark.parametrize("port", ["api", "metrics", "agent"])
def test_silent_connections_lock_nobody_out(lab, few_files, port):
    coordinator, profiler, endpoint = Coordinator(lab), StandIn(lab), f"127.0.0.1:{free_port()}"
    [agent] = listening_agents(coordinator, [profiler.address], [endpoint])
    env = {"SLICEPROF_AGENT": endpoint, "SLICEPROF_PORT": profiler.address.split(":")[1]}

    with silent_connections(
        {"api": coordinator.address, "metrics": coordinator.metrics, "agent": endpoint}[port], 1100
    ):
        assert coordinator.capture().outcomes == ["captured"]
        job = script(lab, "print(sliceprof.capture(0.1).wait()['state'])", env)
        assert (job.wait(), job.stdout) == (0, "succeeded\n"), job.stderr
        assert ask(coordinator.metrics, "/healthz")[0] == 200

    assert agent.process.stderr.count("attached") == 1
