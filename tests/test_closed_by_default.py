"""Nothing of a job under `run` is open to another host or another local user, unless its owner says so."""

import socket
import sys
from pathlib import Path

import pytest
from harness import Coordinator, Outcome, StandIn, free_port, need
from harness.injob import listening_agents
from harness.run import LOOP, NO_TRIGGER, run
from harness.strangers import TwoHosts, python_as_another_user, sliceprof_as_another_user

TAKE_THE_LEASE = """
agent = http.client.HTTPConnection(sys.argv[1])
agent.request("POST", "/v1/lease", headers={"Sliceprof-Ports": sys.argv[2], "Sliceprof-Pid": sys.argv[3]})
print(agent.getresponse().status)
"""
EVICT = """
holder = socket.socket(socket.AF_UNIX)
holder.connect("\\0sliceprof-port-" + sys.argv[1])
try:
    holder.send(b"hang up"), holder.recv(1)
except OSError:
    pass
"""


@pytest.fixture
def hosts(lab):
    with TwoHosts(lab) as hosts:
        yield hosts


def capture(lab, address):
    flags = ["--service_addr", address, "--logdir", lab.folder / "logs", "--duration", "500ms", "--json"]
    return Outcome.of(lab, "capture", *flags)


def test_another_host_finds_no_port_and_is_told_which_flag_opens_one(hosts):
    job = run(hosts.far, sys.executable, LOOP, flags=["--port", 9012, *NO_TRIGGER])
    job.wait_to_say("ready")

    listening = Outcome(hosts.far.spawn("ss", need("ss"), "--listening", "--tcp", "--numeric", "--no-header"))
    refused = capture(hosts.near, f"{hosts.far.address}:9012")

    # The profiler's port, and the one for the Python package.
    assert [line.split()[3].partition(":")[0] for line in listening.stdout.splitlines()] == ["127.0.0.1"] * 2
    assert refused.outcomes == ["unreachable"]
    assert "--expose-profiler" in refused.json["targets"][0]["message"]
    assert capture(hosts.far, "127.0.0.1:9012").outcomes == ["captured"]


def test_an_exposed_profiler_serves_another_host(hosts):
    run(hosts.far, sys.executable, LOOP, flags=["--port", 9012, "--expose-profiler"]).wait_to_say("ready")

    assert capture(hosts.near, f"{hosts.far.address}:9012").outcomes == ["captured"]


def test_another_user_has_no_rights_to_the_profiler_the_agent_or_the_coordinator(lab):
    coordinator, port = Coordinator(lab), free_port()
    job = run(lab, sys.executable, LOOP, coordinator=coordinator, flags=["--port", port, *NO_TRIGGER])
    job.wait_to_say("ready")
    coordinator.wait_for_agents(1)
    environment = Path(f"/proc/{job.child.pid}/environ").read_text().split("\0")
    (agent,) = (entry.partition("=")[2] for entry in environment if entry.startswith("SLICEPROF_AGENT="))

    profiler = Outcome(
        sliceprof_as_another_user(lab, "doctor", "--service_addr", f"127.0.0.1:{port}", "--json")
    )
    lease = Outcome(python_as_another_user(lab, TAKE_THE_LEASE, agent, port, job.child.pid))
    evicted = Outcome(python_as_another_user(lab, EVICT, port))
    status = Outcome(sliceprof_as_another_user(lab, "status", "--job", "train", *coordinator.reach))

    assert profiler.outcomes == ["unreachable"], profiler
    assert "only its job's user" in profiler.json["targets"][0]["message"]
    assert (lease.stdout, evicted.status) == ("403\n", 0), (lease, evicted)
    assert (status.stdout, "not user 65534" in status.stderr) == ("", True), status
    assert capture(lab, f"127.0.0.1:{port}").outcomes == ["captured"]
    assert "sliceprof:" not in job.stderr


def test_another_user_cannot_speak_for_a_declared_target(lab):
    profiler, endpoint = StandIn(lab), f"127.0.0.1:{free_port()}"
    listening_agents(Coordinator(lab), [profiler.address], [endpoint])

    lease = Outcome(python_as_another_user(lab, TAKE_THE_LEASE, endpoint, profiler.address.split(":")[1], 1))

    assert lease.stdout == "403\n", lease


def test_an_insecure_coordinator_serves_every_local_user(lab):
    coordinator = Coordinator(lab, "--insecure")

    assert Outcome(sliceprof_as_another_user(lab, "list", *coordinator.reach)).status == 0


def test_idle_connections_take_none_of_the_jobs_files(lab):
    port = free_port()
    limited = ["sh", "-c", 'ulimit -n 256 && exec "$@"', "sh", sys.executable, LOOP]
    job = run(lab, *limited, flags=["--port", port, *NO_TRIGGER])
    job.wait_to_say("ready")

    idle = [socket.create_connection(("127.0.0.1", port)) for _ in range(200)]
    result = capture(lab, f"127.0.0.1:{port}")

    assert result.outcomes == ["captured"], result
    assert len(list(Path(f"/proc/{job.child.pid}/fd").iterdir())) < len(idle) / 4
