"""Things to profile: a real JAX job, and stand-in servers for faults and scale."""

import json
import signal
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from harness.lab import ROOT, Arg, Lab, free_port, wait_for
from harness.product import Coordinator, Outcome


class JaxJob:
    """`examples/train.py` in several processes, with real collectives between them."""

    def __init__(
        self,
        lab: Lab,
        size: int,
        *flags: Arg,
        rank_flags: Mapping[int, Sequence[Arg]] | None = None,
        clock_errors_ms: Sequence[float] = (),
        seconds: int = 900,
        env: Mapping[str, str] = {},
    ) -> None:
        ports = [free_port() for _ in range(size)]
        self.addresses = [f"127.0.0.1:{port}" for port in ports]
        # For the agents too: an agent shares its job's clock.
        self.envs = [lab.wrong_clock(error) for error in clock_errors_ms or [0] * size]
        shared: list[Arg] = [
            sys.executable,
            ROOT / "examples/train.py",
            "--size",
            size,
            "--seconds",
            seconds,
            *flags,
        ]
        shared += ["--peers", f"127.0.0.1:{free_port()}"] if size > 1 else []
        self._step_log = lab.folder / f"steps-{ports[0]}.log"
        logs_steps: list[Arg] = ["--step-log", self._step_log]
        self.processes = [
            lab.spawn(
                f"rank-{rank}",
                *shared,
                "--rank",
                rank,
                "--port",
                port,
                *(logs_steps if rank == 0 else []),
                *(rank_flags or {}).get(rank, []),
                env={**clock, **env},
            )
            for rank, (port, clock) in enumerate(zip(ports, self.envs, strict=True))
        ]
        for process in self.processes:
            process.wait_to_say("ready", 240)

    @property
    def service_addr(self) -> str:
        return ",".join(self.addresses)

    def take_steps(self, count: int) -> None:
        """Returns once the job has taken so many more."""
        until = self._step_log.read_text().count("\n") + count
        wait_for(lambda: self._step_log.read_text().count("\n") >= until, f"{count} steps", 120)

    def capture_steps(self, coordinator: Coordinator, count: int, *flags: Arg) -> Outcome:
        """Keeps a window open while the job takes so many steps, however long the machine needs for them."""
        client = coordinator.start("capture", "--job", "train", "--open-ended", "--json", *flags)
        capture = coordinator.wait_for_window()
        self.take_steps(count)
        coordinator.run("stop", capture)
        return Outcome(client)

    def capture_with_a_late_host(self, coordinator: Coordinator, rank: int) -> Outcome:
        """Starts the agents. That of `rank`, which must not be 0, misses the window's first ten steps."""
        agents = [agent.process for agent in coordinator.agents(self.addresses, envs=self.envs)]

        def is_ready() -> bool:
            listed = coordinator.run("list", "--json").lines
            return any("clock_offset_us" in one["targets"][rank] for one in listed if one["targets"])

        # The commit waits for agent 0. Meanwhile the other gets ready, and is then frozen past the start.
        agents[0].signal(signal.SIGSTOP)
        client = coordinator.start("capture", "--job", "train", "--open-ended", "--json")
        wait_for(is_ready, f"rank {rank} to be ready")
        agents[rank].signal(signal.SIGSTOP)
        agents[0].signal(signal.SIGCONT)
        capture = coordinator.wait_for_window()
        self.take_steps(10)
        agents[rank].signal(signal.SIGCONT)
        self.take_steps(40)
        coordinator.run("stop", capture)
        return Outcome(client)


class StandIn:
    """`standin profilers`; its --help lists the faults."""

    def __init__(self, lab: Lab, *flags: Arg, env: Mapping[str, str] | None = None) -> None:
        self.process = lab.spawn("standin", lab.standin, "profilers", *flags, env=env)
        wait_for(lambda: "\n" in self.process.stdout, "the stand-in's addresses", every=0.005)
        self.address = self.process.stdout.splitlines()[0]
        self.addresses = self.address.split(",")

    def calls(self, kind: str | None = None) -> list[Any]:
        """What it was asked so far. The kinds are `probe`, `window` and `cancelled`."""
        calls = [json.loads(line) for line in self.process.stdout.split("\n")[1:-1]]
        return [call for call in calls if kind in (None, call["call"])]

    def wait_until_armed(self) -> None:
        wait_for(lambda: self.calls("window"), "the profiler to be armed")
