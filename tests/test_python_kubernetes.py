"""The Python package in pods, against a real API server."""

import pytest
from harness import StandIn, free_port, wait_for
from harness.injob import manifests
from harness.kubernetes import POD_SPEC, Installation, Kubernetes, Namespace

import sliceprof as client
from sliceprof import _agent, _delivery
from sliceprof._lease import Lease


def test_a_pod_speaks_for_its_own_workload_and_only_from_its_profilers_port(lab, direct, monkeypatch):
    profiler, endpoint = StandIn(lab), f"127.0.0.1:{free_port()}"
    port = profiler.address.rpartition(":")[2]
    (trace,) = direct([profiler.address]).session.glob("*.xplane.pb")
    with Kubernetes(lab) as cluster:
        installed, team = Installation(cluster), Namespace(cluster, "team")
        installed.agent("node-1", installed.node_token("node-1"), "--listen", endpoint).process.wait_to_say(
            "attached"
        )
        template = {
            "metadata": {"annotations": {"sliceprof.dev/ports": port}},
            "spec": POD_SPEC | {"restartPolicy": "Never", "nodeName": "node-1"},
        }
        team.create("Job", "train", {"template": template})
        (pod,) = wait_for(lambda: team.items("pods"), "the Job's pod")
        ready = [{"type": "Ready", "status": "True"}]
        team.set_pod_status(pod["metadata"]["name"], phase="Running", podIP="127.0.0.1", conditions=ready)

        monkeypatch.setenv("SLICEPROF_AGENT", endpoint)
        with pytest.raises(client.Error, match="none of the profiler ports of its pod"):
            client.capture(0.1)
        monkeypatch.setenv("SLICEPROF_PORT", port)
        assert _agent.ask("POST", "/v1/steps", {"steps": [(1, None)]})["pause_ms"] == 0
        lease = Lease()
        assert [target["outcome"] for target in client.capture(0.1).wait()["targets"]] == ["busy"]
        lease.release()
        captured = client.capture(0.1).wait()
        assert (captured["job"], captured["state"]) == ("team/job/train", "succeeded")

        _delivery._deliver(
            _delivery.Recording(lambda: trace, "xla", "step1", 0, True, None, "own", 0, 1, False)
        )
        (session,) = manifests(lab.folder / "logs/team/own")
        assert [target["file"] for target in session["targets"]] == [captured["targets"][0]["file"]]
