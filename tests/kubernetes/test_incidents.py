"""A workload's incidents show where its users look."""

import json
import sys

from harness import Coordinator, wait_for
from harness.oncall import PretendJob, ask
from harness.run import run
from tenant import indexed_job

STALLS = """
import threading, jax

step, x = jax.jit(lambda x: x @ x), jax.numpy.eye(64)
for _ in range(200):
    x = step(x).block_until_ready()
threading.Event().wait()
"""


def test_a_stall_is_an_event_of_its_workload(installed, team, lab):
    team.create("Job", "train", indexed_job(1))
    coordinator = Coordinator(lab, "--kubernetes", "--stall-after", "3s", env=installed.env)
    (script := lab.folder / "train.py").write_text(STALLS)
    job = run(lab, sys.executable, script, coordinator=coordinator, job=f"{team.name}/job/train")

    def hangs():
        return [event for event in team.items("events") if event["reason"] == "Hang"]

    (event,) = wait_for(hangs, "an Event", 120, every=0.5)

    assert (event["type"], event["involvedObject"]["name"]) == ("Warning", "train"), job.stderr
    assert "train.py:7" in event["message"] and "sliceprof show" in event["message"], event


def test_a_hang_is_laid_to_its_pods_node_and_shown_to_its_tenant_alone(installed, team, lab):
    team.create("Job", "train", indexed_job(2))
    tokens = [team.token("default", None, pod) for pod in team.schedule_pods(2)]
    access = ["--access-file", installed.cluster.lab.folder / "nobody.toml", "--kubernetes-pod-tokens"]
    coordinator = Coordinator(lab, "--kubernetes", "--stall-after", "1s", *access, env=installed.env)
    job = PretendJob(coordinator, f"{team.name}/job/train", flags=lambda rank: ["--token-file", tokens[rank]])
    coordinator.reach += ["--token-file", researcher := team.researcher()]
    team.cluster.kubectl("create", "serviceaccount", "outsider", "-n", team.name)

    job.hang()

    def nodes(token):
        _, text = ask(
            coordinator.address, "/ui/nodes", headers={"authorization": f"Bearer {token.read_text()}"}
        )
        return [(node["node"], node["hang"]) for node in json.loads(text)["nodes"]]

    wait_for(lambda: nodes(researcher) == [("node-2", 1)], "the node", every=0.5)
    assert nodes(team.token("outsider", "sliceprof")) == []
    metrics = ask(coordinator.metrics, "/metrics")[1]
    assert 'kind="hang",ranks="1"' in metrics and "read_shard" not in metrics
