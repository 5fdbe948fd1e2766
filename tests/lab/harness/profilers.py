"""Things to profile: a real JAX job, and stand-in servers for faults and scale."""

import json
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from harness.lab import ROOT, Arg, Lab, free_port, wait_for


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
        self.processes = [
            lab.spawn(
                f"rank-{rank}",
                *shared,
                "--rank",
                rank,
                "--port",
                port,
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
