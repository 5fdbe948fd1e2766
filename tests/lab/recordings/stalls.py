"""The stacks that the coordinator took, unasked, of jobs that hang and of some that only seem to.

`status.json` has the job's state and the incident as they were then.
"""

import os
import signal
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from harness import Coordinator, Lab, wait_for
from harness.jax_versions import NEWEST, python_with_jax
from harness.run import RunJob, agent_pids
from harness.stalls import TRANSFORMER, StallingJob, place, step_on, take_stacks

from recordings.causes import Transformer
from recordings.scene import Scene, Stage, keep

FUNCTIONS = ["sleep", "lock", "pipe", "iterate", "keep_gil", "write_out", "main"]
PLACES = {function: place(function) for function in FUNCTIONS}
PLACES["read_batches"] = place("read_batches", "os.read(os.pipe()[0], 1)", TRANSFORMER)


def start(loop: str, size: int, lab: Lab, version: str | None = None) -> StallingJob:
    options: dict[str, Any] = {}
    if version:
        python, paths = python_with_jax(version)
        options = {"python": python, "env": {"PYTHONPATH": os.pathsep.join(map(str, paths))}}
    return StallingJob(Coordinator(lab, "--stall-after", "2s"), loop, size, **options)


def keep_stall(job: RunJob, folder: Path, action: Callable[[], object]) -> None:
    known = {incident["time"] for incident in step_on(job)["incidents"]}
    action()

    def examined(status: Any) -> list[Any]:
        new = [one for one in status["incidents"] if one["time"] not in known and one["capture_id"]]
        # A loaded machine can stall a job by itself for a moment.
        return [one for one in new if one["cause"] != "the job is stepping"]

    status = job.wait_for_status(examined, "the stall", 150)
    incident = examined(status)[0]
    session = job.coordinator.run("wait", incident["capture_id"], "--json").session
    keep(folder, session, truth={"places": PLACES}, status={"state": status["state"], "incident": incident})


def ordered(order: str, rank: int, held: Sequence[int] | None = None) -> Scene:
    """Afterwards it releases the ranks that are `held`: by default the one that got the order."""

    def play(job: StallingJob, folder: Path) -> None:
        keep_stall(job, folder, lambda: job.order(order, rank))
        job.release([rank] if held is None else held)

    return play


def signalled(number: int) -> Scene:
    def play(job: StallingJob, folder: Path) -> None:
        keep_stall(job, folder, lambda: job.ranks[2].signal(number))
        job.ranks[2].signal(signal.SIGCONT)

    return play


def stepping(job: StallingJob, folder: Path) -> None:
    step_on(job)
    keep(folder, Path(take_stacks(job.coordinator)["session"]), truth={})


def without_an_agent(job: StallingJob, folder: Path) -> None:
    """Rank 1's agent dies, and then rank 2 hangs."""
    step_on(job)
    (agent,) = agent_pids(job.coordinator.lab, job.ranks[1])
    os.kill(agent, signal.SIGKILL)
    job.order("lock", 2)
    report = wait_for(lambda: (now := take_stacks(job.coordinator))["findings"] and now, "the hang")
    keep(folder, Path(report["session"]), truth={"places": PLACES})


def stuck_reader(job: Transformer, folder: Path) -> None:
    keep_stall(job, folder, lambda: job.plant(fault="hang-read"))


def stage(starter: Callable[[Lab], Any], **scenes: Scene) -> Stage:
    return Stage(starter, {f"stall-{name}": play for name, play in scenes.items()})


STAGES = [
    stage(
        partial(start, "blocking", 4),
        stepping=stepping,
        **{order: ordered(order, 2) for order in ["sleep", "lock", "pipe", "iterate", "keep_gil"]},
        compiling=ordered("compile_often", 2),
        device_barrier=ordered("all device_barrier", 0, held=[2]),
        service_barrier=ordered("all service_barrier", 0, held=[2]),
        all_compile=ordered("all trace", 0, held=range(4)),
        all_write=ordered("all write_out", 0, held=range(4)),
        spin=ordered("spin", 2, held=[]),
    ),
    stage(
        partial(start, "async", 4),
        run_ahead=ordered("sleep", 2),
        stopped=signalled(signal.SIGSTOP),
        dead_agent=without_an_agent,
    ),
    stage(partial(start, "blocking", 4), killed=signalled(signal.SIGKILL)),
    stage(partial(start, "numpy", 2), numpy=ordered("sleep", 1)),
    stage(partial(start, "blocking", 2), orderly_end=ordered("all finish", 0)),
    stage(
        partial(start, "async", 2, version="0.4.38"),
        oldest_jax=ordered("lock", 0),
        oldest_jax_raises=ordered("raise", 1, held=[]),
    ),
    stage(
        partial(start, "blocking", 2, version=NEWEST),
        newest_jax=ordered("lock", 0),
        newest_jax_raises=ordered("raise", 1, held=[]),
    ),
    stage(partial(Transformer, device_ms=50, stall_after="2s"), reader=stuck_reader),
]
