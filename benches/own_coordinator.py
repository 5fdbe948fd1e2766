"""A job's own coordinator: what it costs one rank, and rank 0's agent in a whole slice of stand-ins.

RANKS in the environment sets another size.
"""

import signal
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from harness import ROOT, Lab, Outcome, StandIn, wait_for
from harness.lab import Arg
from harness.own import wait_for_line
from harness.run import agent_pids, run, run_folders
from measure import Row
from run_overhead import resident_mib, start_up_ms
from stacks import CULPRIT, RANKS, SETTLE_SECONDS, SWARM_SIZE, cores, names_the_culprit


def one_rank(lab: Lab) -> Iterator[Row]:
    ours, usual = start_up_ms(lab)
    yield Row(
        "Start-up", "≤ 100 ms more", f"{ours - usual:.0f} ms more", f"{usual:.0f} ms", ours - usual <= 100
    )

    loop: list[Arg] = [sys.executable, ROOT / "tests/lab/jobs/plain_loop.py"]
    hooked, plain = run(lab, *loop), lab.spawn("plain", *loop)
    for job in (hooked, plain):
        job.wait_to_say("step 200\n")
    added = hooked.memory_mib() - plain.memory_mib() + sum(map(resident_mib, agent_pids(lab, hooked)))
    yield Row("Memory", "≤ 30 MiB more", f"{added:.1f} MiB", f"{plain.memory_mib():.0f} MiB", added <= 30)


def whole_slice(lab: Lab) -> Iterator[Row]:
    """Rank 0's agent is that of a real `run`."""
    first, agents = run(lab, "sleep", "infinity", flags=["--job", "train"]), lab.folder / "agents"
    (folder,) = wait_for(lambda: [one for one in run_folders(lab) if (one / "alive").exists()], "the agent")
    agents.mkdir()
    (agents / "0.sock").symlink_to(folder / "agent.sock")
    addresses = StandIn(lab, "--count", RANKS).address.split(",")
    for rank in range(0, RANKS, SWARM_SIZE):
        part = addresses[rank : rank + SWARM_SIZE]
        place: list[Arg] = ["--addresses", ",".join(part), "--first-rank", rank, "--size", RANKS]
        lab.spawn("swarm", lab.standin, "swarm", "--hooked", "--job", "train", "--state-dir", agents, *place)
        wait_for((agents / f"{rank + len(part) - 1}.sock").exists, "the agents' sockets")
    job: list[Arg] = ["--addresses", ",".join(addresses), "--state-dir", agents]
    hooks = lab.spawn("hooks", lab.standin, "hooks", *job, "--culprit", CULPRIT, "--store")

    def is_whole() -> bool:
        return any(job["connected"] == RANKS for job in Outcome.of(lab, "jobs", "--json").lines)

    wait_for(is_whole, "every rank", 300, every=2)
    time.sleep(SETTLE_SECONDS)
    (leader,) = agent_pids(lab, first)
    used, stepping = cores(leader), resident_mib(leader)
    yield Row(f"Rank 0's agent, with {RANKS:,} ranks", "0.2 of a core", f"{used:.3f}", "", used < 0.2)

    hooks.signal(signal.SIGUSR1)
    line = wait_for_line(first, "hangs|no progress", 300)
    is_named = names_the_culprit(line)
    status = Path(f"/proc/{leader}/status").read_text()
    peak = int(status.partition("VmHWM:")[2].split()[0]) / 1024
    measured = f"{peak:.0f} MiB; the culprit is {'named' if is_named else 'not named: ' + line}"
    yield Row(
        "Its peak, through a hang", "256 MiB", measured, f"{stepping:.0f} MiB before", peak < 256 and is_named
    )
