"""Jobs that use the Python package."""

import json
import sys
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from harness.lab import ROOT, Arg, Lab, Process, free_port, wait_for
from harness.product import Agent, Coordinator, target

PACKAGE = {"PYTHONPATH": str(ROOT / "python")}


class RaisedInJobError(Exception):
    """Holds the traceback."""


def script(lab: Lab, code: str, env: Mapping[str, str] | None = None) -> Process:
    """Runs `code` in a process of its own, with `sliceprof` imported."""
    code = "import sliceprof\n" + textwrap.dedent(code)
    return lab.spawn("script", sys.executable, "-u", "-c", code, env=PACKAGE | dict(env or {}))


def listening_agents(
    coordinator: Coordinator, addresses: Sequence[str], endpoints: Sequence[str], *flags: Arg
) -> list[Agent]:
    """One agent for each address, as the job `train`, each listening for its process."""
    size = len(addresses)
    agents = [
        Agent(
            coordinator,
            f"worker-{rank}",
            "--target",
            target(rank, size, address),
            "--listen",
            endpoint,
            *flags,
        )
        for rank, (address, endpoint) in enumerate(zip(addresses, endpoints, strict=True))
    ]
    for agent in agents:
        agent.process.wait_to_say("listening for the job")
    coordinator.wait_for_agents(size)
    return agents


def manifests(logdir: Arg, count: int = 1) -> list[Any]:
    """Waits for so many finished sessions, and gives all there are, oldest first, each with its `path`."""

    def found() -> list[Path] | None:
        files = list(Path(str(logdir)).glob("plugins/profile/*/manifest.json"))
        return files if len(files) >= count else None

    files = wait_for(found, f"{count} sessions in {logdir}")
    read = [json.loads(file.read_text()) | {"path": file.parent} for file in files]
    return sorted(read, key=lambda manifest: manifest["created"])


class ClientJob:
    """A real JAX job with a collective in every step, whose processes run Python on request."""

    def __init__(self, lab: Lab, size: int) -> None:
        ports, peers = [free_port() for _ in range(size)], f"127.0.0.1:{free_port()}"
        self.addresses = [f"127.0.0.1:{port}" for port in ports]
        self.endpoints = [f"127.0.0.1:{free_port()}" for _ in ports]
        self._orders = [lab.folder / f"rank-{port}.order" for port in ports]
        puppet: list[Arg] = [sys.executable, "-P", ROOT / "tests/lab/harness/puppet.py"]
        self.processes = [
            lab.spawn(
                f"rank-{rank}",
                *puppet,
                *(rank, size, ports[rank], peers, self._orders[rank]),
                env=PACKAGE | {"SLICEPROF_AGENT": self.endpoints[rank]},
            )
            for rank in range(size)
        ]
        for process in self.processes:
            process.wait_to_say("ready", 240)
        self._logged = [0] * size

    def run(self, code: str, ranks: Sequence[int] | None = None, at: int = 0) -> list[Any]:
        """Runs `code` as step `at` or the next one begins, and gives what each rank left in `result`."""
        chosen = range(len(self.processes)) if ranks is None else ranks
        for rank in chosen:
            draft = self._orders[rank].with_suffix(".new")
            draft.write_text(json.dumps({"code": textwrap.dedent(code), "at": at}))
            draft.rename(self._orders[rank])
        answers = [self._answer(rank) for rank in chosen]
        if raised := [answer["raised"] for answer in answers if "raised" in answer]:
            raise RaisedInJobError(raised[0])
        return [answer["result"] for answer in answers]

    def run_together(self, code: str) -> int:
        """Runs `code` on every rank as one and the same step begins, and gives that step."""
        # Rank 0 holds the others in this step's collective until it has its order, which is written last.
        hold = f"""
            import os, time
            def hold(now, held=step):
                while now == held and not os.path.exists({str(self._orders[0])!r}):
                    time.sleep(0.005)
            each_step.append(hold)
            result = step + 1
            """
        step = int(self.on_first(hold))
        self.run(code, range(len(self.processes))[::-1], at=step)
        return step

    def on_first(self, code: str, at: int = 0) -> Any:
        return self.run(code, [0], at)[0]

    @property
    def step(self) -> int:
        return int(self.on_first("result = step"))

    def take_steps(self, count: int) -> None:
        self.run("", at=self.step + count)

    def log(self, rank: int = 0) -> str:
        """What it has logged since `reset`."""
        return self.processes[rank].stderr[self._logged[rank] :]

    def wait_to_log(self, text: str, rank: int = 0) -> None:
        wait_for(lambda: text in self.log(rank), f"rank {rank} to log {text!r}")

    def reset(self) -> None:
        """Undoes what a test has set up."""
        self.run(
            """
            each_step.clear()
            input_secs = 0.02
            for name in ("reporter", "profiler"):
                if name in globals():
                    globals().pop(name).close()
            """
        )
        self._logged = [len(process.stderr) for process in self.processes]

    def _answer(self, rank: int) -> Any:
        file, process = self._orders[rank].with_suffix(".answer"), self.processes[rank]
        wait_for(lambda: file.exists() or not process.alive, f"rank {rank} to answer", 120, every=0.005)
        if not file.exists():
            raise ChildProcessError(f"rank {rank} has ended:\n{process.stderr[-3000:]}")
        answer = json.loads(file.read_text())
        file.unlink()
        return answer
