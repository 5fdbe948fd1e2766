"""What jobs say of their steps. A hook's stream has, for each rank, its looks."""

import contextlib
import itertools
import json
import signal
import statistics
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from harness import ROOT, Coordinator, Lab, Outcome
from harness.run import RunJob
from harness.stalls import STALLING, TRANSFORMER, StallingJob, place, step_on

from recordings.causes import PLACES, Transformer
from recordings.scene import Scene, Stage, keep

DEVICE_MS = 200
EVERY_TENTH = """
import pathlib, time, jax
from corpus import device

chip = device.Device(pathlib.Path("steps.log"))
chip.configure(0, dict(train=30, eval=150))
train, evaluate = (jax.jit(lambda x, t=t: device.call(t, x) @ x) for t in ("train", "eval"))
state = jax.numpy.eye(128)
for step in range(200):
    print(time.monotonic_ns())
    state = train(state)
    if step % 10 == 0:
        state.block_until_ready()
    if step % 40 == 0:
        evaluate(state).block_until_ready()
    if step == 130:
        chip.configure(0, dict(train=120, eval=150))
state.block_until_ready()
"""


def tapped(lab: Lab, script: Path) -> dict[str, Any]:
    env = {"TAP_SCRIPT": str(script), "TAP_FOLDER": str(lab.folder)}
    return {"script": Path(__file__).with_name("tap.py"), "env": env}


@contextlib.contextmanager
def listening(job: RunJob, folder: Path, steps_before: int) -> Iterator[None]:
    """Keeps the stream from so many steps before the block until 12 after it."""
    began = time.time_ns()
    step_on(job, steps_before)
    yield
    step_on(job, 12)
    logs = sorted(job.coordinator.lab.folder.glob("notices-*.jsonl"))
    ranks = [[json.loads(line) for line in log.read_text().split("\n")[:-1]] for log in logs]
    stream = [[look for at, said in rank if at > began for look in said["looks"]] for rank in ranks]
    keep(folder, None, stream=stream)


def steady(job: Transformer, folder: Path) -> str | None:
    first = len(job.steps())
    with listening(job, folder, 15):
        pass
    periods = [1000 * (b["time"] - a["time"]) for a, b in itertools.pairwise(job.steps()[first:])]
    step_ms = statistics.median(periods)
    keep(folder, None, truth={"step_ms": step_ms})
    return f"a step took {max(periods):.0f} ms" if max(periods) > 1.5 * step_ms else None


def checkpoint(job: Transformer, folder: Path) -> str | None:
    with listening(job, folder, 12):
        job.plant(fault="checkpoint", fault_ms=4000, fault_every=len(job.steps()) + 4)
        job.take_steps(6)
        job.plant()
    pause_ms = max(step["pause_ms"] for step in job.steps()[-40:])
    keep(folder, None, truth={"place": PLACES["save_checkpoint"], "pause_ms": pause_ms})
    return None if 4000 <= pause_ms < 4600 else f"the pause took {pause_ms:.0f} ms"


def ordered(order: str, pause_ms: int) -> Scene:
    def play(job: StallingJob, folder: Path) -> None:
        with listening(job, folder, 70):
            job.order(order, 1)
        keep(folder, None, truth={"place": place("nap"), "pause_ms": pause_ms})

    return play


def freeze(job: StallingJob, folder: Path) -> None:
    with listening(job, folder, 70):
        job.ranks[1].signal(signal.SIGSTOP)
        time.sleep(4)
        job.ranks[1].signal(signal.SIGCONT)
    keep(folder, None, truth={"pause_ms": 4000})


def every_tenth(lab: Lab, folder: Path) -> str | None:
    """When each step began, in a loop that waits for every tenth. After step 130 its device is slower."""
    env = {"PYTHONPATH": str(ROOT / "tests/lab")}
    began = Outcome(lab.spawn("job", sys.executable, "-c", EVERY_TENTH, env=env)).lines
    keep(folder, None, stream=began, truth={"last_quick_step": 130, "slow_step_ms": 120})
    cycle_ms = max((began[step + 10] - began[step]) / 1e6 for step in range(11, 121, 10))
    return f"a healthy cycle took {cycle_ms:.0f} ms" if cycle_ms > 550 else None


STAGES = [
    Stage(
        lambda lab: Transformer(lab, DEVICE_MS, **tapped(lab, TRANSFORMER)),
        {"stream-steady": steady, "stream-checkpoint": checkpoint},
    ),
    Stage(
        lambda lab: StallingJob(
            Coordinator(lab, "--stall-after", "0"), "blocking", 2, **tapped(lab, STALLING)
        ),
        {
            "stream-nap": ordered("nap", 800),
            "stream-collect": ordered("collect", 800),
            "stream-freeze": freeze,
            "stream-dawdle": ordered("dawdle", 6000),
        },
    ),
    Stage(lambda lab: lab, {"stream-every_tenth": every_tenth}),
]
