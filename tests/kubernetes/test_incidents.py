"""A workload's incidents show where its users look."""

import sys

from harness import Coordinator, wait_for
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

    def pauses():
        """With no rank waiting for another, it is a hang only after ten minutes."""
        return [event for event in team.items("events") if event["reason"] == "Pause"]

    (event,) = wait_for(pauses, "an Event", 120, every=0.5)

    assert (event["type"], event["involvedObject"]["name"]) == ("Normal", "train"), job.stderr
    assert "train.py:7" in event["message"] and "sliceprof show" in event["message"], event
