"""A whole slice under `sliceprof run`: the real coordinator and agents, with stand-in hooks.

RANKS in the environment sets another size.
"""

import os
import signal
import time
from collections.abc import Iterator

from harness import Coordinator, Lab, Process, StandIn, wait_for
from harness.lab import Arg
from measure import Row, cpu_seconds
from scale import POD

RANKS = int(os.environ.get("RANKS", POD))
CULPRIT = RANKS // 3
SETTLE_SECONDS, WATCH_SECONDS = 8, 15


def swarm(coordinator: Coordinator, is_hooked: bool) -> Process:
    """Gives the hooks' process, or else the agents'."""
    lab, folder = coordinator.lab, coordinator.lab.folder / "agents"
    job: list[Arg] = ["--addresses", StandIn(lab, "--count", RANKS).address, "--state-dir", folder]
    flags: list[Arg] = [*coordinator.reach, "--job", "train", *(["--hooked"] if is_hooked else [])]
    process = lab.spawn("swarm", lab.standin, "swarm", *job, *flags)
    if is_hooked:
        wait_for((folder / f"{RANKS - 1}.sock").exists, "the agents' sockets")
        process = lab.spawn("hooks", lab.standin, "hooks", *job, "--culprit", CULPRIT)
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
        swarm(coordinator, is_hooked=False)
        idle = cores(coordinator.process)

    # The stall is left to the request, whose time is what is measured.
    coordinator = Coordinator(parent, "--stall-after", "1h")
    ranks = swarm(coordinator, is_hooked=True)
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
