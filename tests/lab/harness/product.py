"""sliceprof's own processes, driven as a user would drive them."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from harness.lab import Arg, Lab, Process, free_port, wait_for, wait_for_window


class Outcome:
    """A command that has ended."""

    def __init__(self, process: Process, seconds: float = 180) -> None:
        self.status = process.wait(seconds)
        self.stdout, self.stderr = process.stdout, process.stderr

    @classmethod
    def of(
        cls, lab: Lab, *args: Arg, env: Mapping[str, str] | None = None, stdin: bytes | None = None
    ) -> Self:
        return cls(lab.start(*args, env=env, stdin=stdin))

    def __repr__(self) -> str:
        return f"exit {self.status}\n{self.stdout[-3000:]}\n{self.stderr[-3000:]}"

    @property
    def lines(self) -> list[Any]:
        return [json.loads(line) for line in self.stdout.splitlines()]

    @property
    def json(self) -> Any:
        if len(self.lines) != 1:
            raise ValueError(f"not one line of JSON: {self!r}")
        return self.lines[0]

    @property
    def outcomes(self) -> list[str]:
        return [target["outcome"] for target in self.json["targets"]]

    @property
    def session(self) -> Path:
        return Path(self.json["path"])


class Coordinator:
    def __init__(
        self,
        lab: Lab,
        *flags: Arg,
        logdir: Arg | None = None,
        env: Mapping[str, str] | None = None,
        host: str = "127.0.0.1",
        wait: bool = True,
    ) -> None:
        self.lab, self.address, self.metrics = lab, f"{host}:{free_port()}", f"127.0.0.1:{free_port()}"
        self.url = f"{'https' if '--tls-cert' in flags else 'http'}://{self.address}"
        self.logdir = logdir or lab.folder / "coordinator-logs"
        self.state_dir = lab.folder / f"coordinator-{self.address.split(':')[1]}"
        # How `run` and agents reach it. A test may add credentials, or other replicas.
        self.reach: list[Arg] = ["--coordinator", self.url]
        state: list[Arg] = [] if "--etcd" in flags else ["--state-dir", self.state_dir]
        listen = ["--listen", self.address, "--metrics-listen", self.metrics]
        self.process = lab.start("coordinator", *listen, "--logdir", self.logdir, *state, *flags, env=env)
        if wait:
            self.process.wait_to_say("listening")

    def start(self, *args: Arg) -> Process:
        return self.lab.start(*args, *self.reach)

    def run(self, *args: Arg) -> Outcome:
        return Outcome(self.start(*args))

    def capture(self, *flags: Arg, job: str = "train") -> Outcome:
        """Captures 300 ms unless the flags give a length."""
        has_length = {"--duration", "--duration_ms", "--steps", "--open-ended"} & set(flags)
        return self.run(
            "capture", "--job", job, "--json", *([] if has_length else ["--duration", "300ms"]), *flags
        )

    def show(self, capture: str) -> Any:
        return self.run("show", capture, "--json").json

    def wait_for_window(self) -> str:
        """Gives the id of the latest capture that has a window, once that has opened."""
        latest, *_ = wait_for(
            lambda: [it for it in self.run("list", "--json").lines if it["window"]], "a window"
        )
        wait_for_window(latest["window"]["start"])
        return str(latest["id"])

    def agents(
        self, addresses: Sequence[str], *flags: Arg, envs: Sequence[Mapping[str, str]] = ()
    ) -> list["Agent"]:
        """One agent for each address, as the job `train`; returns once all are connected."""
        size = len(addresses)
        agents = [
            Agent(
                self,
                f"worker-{rank}",
                "--target",
                target(rank, size, address),
                *flags,
                env=envs[rank] if envs else None,
            )
            for rank, address in enumerate(addresses)
        ]
        self.wait_for_agents(size)
        return agents

    def wait_for_agents(self, count: int, job: str = "train", seconds: float = 60) -> None:
        def connected() -> bool:
            return any(
                known["name"] == job and known["connected"] == count
                for known in self.run("jobs", "--json").lines
            )

        wait_for(connected, f"{count} agents of {job}", seconds, every=0.05)


class Agent:
    def __init__(
        self,
        coordinator: Coordinator,
        name: str,
        *flags: Arg,
        env: Mapping[str, str] | None = None,
        lab: Lab | None = None,
    ) -> None:
        self.name, self.state_dir = name, coordinator.lab.folder / f"agent-{name}"
        identity: list[Arg] = ["--name", name, "--state-dir", self.state_dir]
        self.process = (lab or coordinator.lab).start("agent", *coordinator.reach, *identity, *flags, env=env)

    @property
    def spooled(self) -> list[Path]:
        return sorted(note.with_suffix(".trace") for note in self.state_dir.glob("spool/*.json"))


def target(rank: int, size: int, address: str, job: str = "train") -> str:
    return f"job={job},rank={rank},size={size},addr={address}"
