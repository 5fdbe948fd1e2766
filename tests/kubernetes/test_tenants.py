"""One namespace's load, and a slow API server, cost the others nothing."""

import os
import signal

import pytest
from harness import Coordinator, Lab, StandIn, wait_for
from harness.kubernetes import Installation, Kubernetes
from tenant import Tenant, condition


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    with Lab(tmp_path_factory.mktemp("tenants")) as lab, Kubernetes(lab) as cluster:
        installed = Installation(cluster, "--max-in-flight", 1)
        installed.agent("node-1", installed.node_token("node-1")).process.wait_to_say("attached")
        yield installed


def test_at_its_namespaces_limit_a_profile_capture_waits_and_other_namespaces_do_not(installed, team, lab):
    other = Tenant(installed, lab)
    profiler = team.pod("train")
    team.pod("eval", labels={"app": "eval"})
    other.pod("train")
    running = team.submit(duration="5m")
    profiler.wait_until_armed()

    waiting = team.submit({"selector": {"matchLabels": {"app": "eval"}}})
    status = team.status_when(waiting, phase="Pending", reason="Waiting")

    assert "--max-in-flight" in status["message"], status
    assert condition(other.capture())[0] == "Complete"
    team.patch("profilecaptures", running, spec={"stop": True})
    assert condition(team.status_when(waiting))[0] == "Complete"


def test_a_pod_list_that_hangs_holds_up_no_other_schedule(installed, team, lab):
    team.pod("train")
    coordinator = Coordinator(lab, "--kubernetes", env=installed.env)
    coordinator.agents([StandIn(lab).address])
    every = ["schedule", "create", "--every", "1s", "--min-gap", "0s", "--duration", "50ms", "--json"]
    jobs = [f"{team.name}/selector/app=train", "train"]
    _, plain = (coordinator.run(*every, "--job", job).json["id"] for job in jobs)
    api_server = int((installed.cluster.pki / "apiserver.pid").read_text().split()[0])

    def turns(schedule):
        shown = coordinator.run("schedule", "show", schedule, "--json").json
        return shown["started"] + shown["skipped"]

    os.kill(api_server, signal.SIGSTOP)
    try:
        # The other schedule's run is due at once, and its list takes 20 s to time out.
        before = turns(plain)
        wait_for(lambda: turns(plain) >= before + 4, "more runs", 18, every=0.5)
    finally:
        os.kill(api_server, signal.SIGCONT)
