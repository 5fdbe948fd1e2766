"""A whole slice under `sliceprof run`: the real coordinator and agents, with stand-in hooks.

RANKS in the environment sets another size.
"""

import os
import signal
import time
from collections.abc import Iterator

from harness import Coordinator, Lab, Process, StandIn
from harness.lab import Arg
from measure import Row, cpu_seconds
from scale import SLICE

RANKS = int(os.environ.get("RANKS", SLICE))
CULPRIT = RANKS // 3
SETTLE_SECONDS, WATCH_SECONDS = 10, 20


def swarm(coordinator: Coordinator, *flags: Arg) -> Process:
    lab, addresses = coordinator.lab, StandIn(coordinator.lab, "--count", RANKS).address
    job: list[Arg] = ["--job", "train", "--addresses", addresses, "--state-dir", lab.folder / "agents"]
    process = lab.spawn("swarm", lab.standin, "swarm", *coordinator.reach, *job, *flags)
    coordinator.wait_for_agents(RANKS)
    time.sleep(SETTLE_SECONDS)
    return process


def cores(process: Process) -> float:
    before = cpu_seconds(process)
    time.sleep(WATCH_SECONDS)
    return (cpu_seconds(process) - before) / WATCH_SECONDS


def hooked_slice(parent: Lab) -> Iterator[Row]:
    with Lab(parent.folder / "idle", parent.binaries) as lab:
        coordinator = Coordinator(lab)
        swarm(coordinator)
        idle = cores(coordinator.process)

    # The stall is left to the request, whose time is what is measured.
    coordinator = Coordinator(parent, "--stall-after", "1h")
    ranks = swarm(coordinator, "--hooked", CULPRIT)
    stepping = cores(coordinator.process)
    status = coordinator.run("status", "--job", "train", "--json").json
    heard = sum(bool(rank["step"]) for rank in status["ranks"])
    yield Row(
        f"The coordinator's CPU for the step reports of {RANKS:,} ranks",
        "under 0.1 of a core",
        f"{stepping:.3f} of a core; {heard:,} ranks have a step",
        f"the same agents idle: {idle:.3f}",
        stepping < 0.1 and heard == RANKS,
    )

    ranks.signal(signal.SIGUSR1)
    time.sleep(SETTLE_SECONDS)
    began = time.monotonic()
    capture = coordinator.run("capture", "--job", "train", "--backend", "stacks", "--json")
    seconds, read = time.monotonic() - began, capture.outcomes.count("captured")
    is_named = f"rank{CULPRIT} " in capture.json["finding"] and "read_shard" in capture.json["finding"]
    yield Row(
        f"Stacks of {RANKS:,} hung ranks, from the request to the finding",
        "5 s",
        f"{seconds:.1f} s; {read:,} read; the culprit is {'named' if is_named else 'not named'}",
        "",
        seconds <= 5 and read == RANKS and is_named,
    )
