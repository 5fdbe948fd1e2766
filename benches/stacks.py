"""A whole slice under `sliceprof run`: the real coordinator and agents, with stand-in hooks.

RANKS in the environment sets another size.
"""

import os
import signal
import statistics
import time
from collections.abc import Iterator

from harness import Coordinator, Lab, Outcome, Process, StandIn, wait_for
from harness.lab import Arg
from measure import Row, busy_disk, cpu_seconds, timed
from scale import POD

RANKS = int(os.environ.get("RANKS", POD))
CULPRIT = RANKS // 3
SETTLE_SECONDS, WATCH_SECONDS, STALL_SECONDS = 8, 15, 10
RUNS = 10
# Each agent has several sockets, and a process only so many.
SWARM_SIZE = 1200


def hooked_swarm(coordinator: Coordinator, ranks: int = RANKS) -> list[Process]:
    """Gives the processes of the hooks, which hang the job at SIGUSR1."""
    lab, folder, hooks = coordinator.lab, coordinator.lab.folder / "agents", []
    # These come first, since the agents' connections may take every port that is left.
    counts = {first: min(SWARM_SIZE, ranks - first) for first in range(0, ranks, SWARM_SIZE)}
    profilers = {first: StandIn(lab, "--count", count) for first, count in counts.items()}
    for first, count in counts.items():
        job: list[Arg] = ["--addresses", profilers[first].address, "--state-dir", folder]
        job += ["--first-rank", first, "--size", ranks]
        lab.spawn("swarm", lab.standin, "swarm", *job, *coordinator.reach, "--job", "train", "--hooked")
        wait_for((folder / f"{first + count - 1}.sock").exists, "the agents' sockets")
        hooks.append(lab.spawn("hooks", lab.standin, "hooks", *job, "--culprit", ranks // 3))
    coordinator.wait_for_agents(ranks, seconds=120)
    time.sleep(SETTLE_SECONDS)
    return hooks


def cores(pid: int) -> float:
    before = cpu_seconds(pid)
    time.sleep(WATCH_SECONDS)
    return (cpu_seconds(pid) - before) / WATCH_SECONDS


def names_the_culprit(text: str) -> bool:
    return f"rank{CULPRIT}" in text and "read_shard" in text


def stepping_and_hanging(lab: Lab) -> Iterator[Row]:
    coordinator = Coordinator(lab, "--stall-after", f"{STALL_SECONDS}s")
    hooks = hooked_swarm(coordinator)
    used = cores(coordinator.process.child.pid)
    yield Row(f"The coordinator's CPU for {RANKS:,} ranks", "0.5 of a core", f"{used:.2f}", "", used < 0.5)

    answers = [timed(coordinator.start("status", "--job", "train", "--json")) for _ in range(5)]
    heard = sum(bool(rank["step"]) for rank in answers[-1].outcome.json["ranks"])
    ms = statistics.median(answer.seconds for answer in answers) * 1000
    yield Row("`status` on them", "200 ms", f"{ms:.0f} ms; {heard:,} step", "", ms <= 200 and heard == RANKS)

    for process in hooks:
        process.signal(signal.SIGUSR1)
    stalled = time.monotonic() + STALL_SECONDS
    wait_for(lambda: "kind=hang" in coordinator.process.stderr, "the hang", 120)
    late, (hang,) = (
        time.monotonic() - stalled,
        coordinator.run("status", "--job", "train", "--json").json["incidents"],
    )
    is_right = hang["ranks"] == [CULPRIT] and "read_shard" in hang["cause"]
    measured = f"{late:.1f} s; the culprit is {'named' if is_right else 'not named'}"
    yield Row("Their hang, from `--stall-after` to the incident", "5 s", measured, "", late <= 5 and is_right)


def again_and_again(lab: Lab) -> Iterator[Row]:
    # The stall is left to the request, whose time is what is measured.
    coordinator = Coordinator(lab, "--stall-after", "1h")
    for process in hooked_swarm(coordinator):
        process.signal(signal.SIGUSR1)
    time.sleep(SETTLE_SECONDS)

    def take() -> tuple[float, float, bool]:
        """The seconds to the finding and to the last file, and whether all went right."""
        began = time.monotonic()
        id = coordinator.run("capture", "--job", "train", "--backend", "stacks", "--json", "--detach").json[
            "id"
        ]

        def finding() -> str | None:
            latest = coordinator.run("list", "--limit", 1, "--json").lines
            return next((one.get("finding") for one in latest if one["id"] == id), None)

        is_named = names_the_culprit(wait_for(finding, "the finding", 300, every=0.1))
        found, stored = (
            time.monotonic() - began,
            Outcome(coordinator.start("wait", id, "--json"), 600).outcomes.count("captured"),
        )
        return found, time.monotonic() - began, is_named and stored == RANKS

    def row(what: str, runs: list[tuple[float, float, bool]]) -> Row:
        found, stored, are_right = zip(*runs, strict=True)
        return Row(
            f"Stacks of {RANKS:,} hung ranks{what}, to the finding: median; worst",
            "5 s",
            f"{statistics.median(found):.1f}; {max(found):.1f} s; "
            f"right and whole in {sum(are_right)} of {len(runs)}",
            f"to the last file: {statistics.median(stored):.1f}; {max(stored):.1f} s",
            max(found) <= 5 and all(are_right),
        )

    yield row("", [take() for _ in range(RUNS - 3)])
    with busy_disk(lab):
        yield row(" beside a busy disk", [take() for _ in range(3)])
