"""Jobs under `sliceprof run`."""

import contextlib
import os
import signal
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from harness.lab import ROOT, Arg, Lab, Process, free_port, wait_for
from harness.product import Coordinator

LOOP = ROOT / "tests/lab/jobs/plain_loop.py"
# On a busy machine any job may truly slow down, which adds a capture and lines in its log.
NO_TRIGGER = ("--slow-steps", "0")
# An agent stays for a minute after its job if another test has started a daemon meanwhile.
LINGER_SECONDS = 150


def run(
    lab: Lab,
    *command: Arg,
    coordinator: Coordinator | None = None,
    job: str = "train",
    flags: Sequence[Arg] = (),
    env: Mapping[str, str] | None = None,
    stdin: bytes | None = None,
) -> Process:
    """One `sliceprof run`. The process is the command's own."""
    reach = [*coordinator.reach, "--job", job] if coordinator else []
    # A second process takes the next port that is unbound, which must not be one that another test will need.
    port: list[Arg] = [] if "--port" in flags else ["--port", free_port(2)]
    if end_agents not in lab.cleanups:
        lab.cleanups.append(end_agents)
    return lab.start("run", *reach, *port, *flags, "--", *command, env=env, stdin=stdin)


def agent_pids(lab: Lab, command: Process | None = None) -> list[int]:
    """The agents that this lab's `run`s started, or one's. They are orphans that work in its folder."""
    mark = f"SLICEPROF_HOOK_PID={command.child.pid}\0".encode() if command else b""
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if (
                (process / "cmdline").read_bytes().startswith(b"sliceprof-agent\0")
                and (process / "cwd").readlink().is_relative_to(lab.folder)
                and mark in (process / "environ").read_bytes()
            ):
                found.append(int(process.name))
    return found


def run_folders(lab: Lab) -> list[Path]:
    """Those that this lab's `run`s have now, with their state or in `TMPDIR`."""
    parents = [Path(lab.env["XDG_STATE_HOME"], "sliceprof"), lab.folder]
    return [folder for parent in parents for folder in parent.glob("sliceprof-run-*")]


def wait_for_agents_to_end(lab: Lab) -> None:
    wait_for(lambda: not agent_pids(lab), "the agents to end", LINGER_SECONDS)


def wait_for_folders(lab: Lab, *left: Path) -> None:
    """Until the agents have removed all but these."""
    wait_for(lambda: run_folders(lab) == [*left], "the folders to go", LINGER_SECONDS)


def end_agents(lab: Lab) -> None:
    for pid in agent_pids(lab):
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


class RunJob:
    """The ranks of one script, each under a `run` of its own, as on so many hosts.

    The script gets `--rank R --size N --peers HOST:PORT`, and then `args`, which may depend on the rank.
    """

    def __init__(
        self,
        coordinator: Coordinator,
        script: Path,
        size: int,
        args: Sequence[Arg] | Callable[[int], Sequence[Arg]] = (),
        job: str = "train",
        flags: Sequence[Arg] = (),
        env: Mapping[str, str] | None = None,
        python: str = sys.executable,
    ) -> None:
        self.coordinator, self.job, peers = coordinator, job, f"127.0.0.1:{free_port()}"
        self.ranks = [
            run(
                coordinator.lab,
                python,
                script,
                *["--rank", str(rank), "--size", str(size), "--peers", peers],
                *(args(rank) if callable(args) else args),
                coordinator=coordinator,
                job=job,
                flags=flags,
                env=env,
            )
            for rank in range(size)
        ]

    def wait_until_ready(self, text: str = "ready") -> None:
        for rank in self.ranks:
            rank.wait_to_say(text, 300)
        self.coordinator.wait_for_agents(len(self.ranks), self.job)

    def status(self) -> Any:
        return status(self.coordinator, self.job)

    def wait_for_status(self, condition: Callable[[Any], object], what: str, seconds: float = 90) -> Any:
        return wait_for_status(self.coordinator, condition, what, self.job, seconds)

    def kill(self) -> None:
        for rank in self.ranks:
            rank.kill()


def status(coordinator: Coordinator, job: str = "train") -> Any:
    """`None` until the coordinator has heard of the job."""
    outcome = coordinator.run("status", "--job", job, "--json")
    return outcome.json if outcome.stdout else None


def wait_for_status(
    coordinator: Coordinator,
    condition: Callable[[Any], object],
    what: str,
    job: str = "train",
    seconds: float = 90,
) -> Any:
    def met() -> Any:
        now = status(coordinator, job)
        return now if now and condition(now) else None

    try:
        return wait_for(met, what, seconds, every=0.3)
    except TimeoutError as error:
        last = status(coordinator, job) or {}
        raise TimeoutError(f"{error}; the status is {last | {'history': '…'}}") from None
