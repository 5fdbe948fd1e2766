"""Drives `stalling_job.py` under `sliceprof run`."""

import signal
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from harness.lab import ROOT, Arg
from harness.product import Coordinator, Outcome
from harness.run import RunJob

STALLING = ROOT / "tests/lab/harness/stalling_job.py"
TRANSFORMER = ROOT / "tests/lab/jobs/transformer.py"


def place(function: str, code: str | None = None, script: Path = STALLING) -> str:
    """How a cause should name the one line of the script that ends with `code`."""
    code = code or f"# the line of {function}"
    (line,) = [n for n, text in enumerate(script.read_text().splitlines(), 1) if text.endswith(code)]
    return f"{function} ({script.name}:{line})"


def report_of(coordinator: Coordinator, capture_id: str) -> Any:
    manifest = coordinator.run("wait", capture_id, "--json").json
    report = Outcome.of(coordinator.lab, "report", manifest["path"], "--json").json
    assert report["finding"] == manifest["finding"]
    return report


def take_stacks(coordinator: Coordinator) -> Any:
    """The report on the job's stacks as they are now."""
    capture = coordinator.run("capture", "--job", "train", "--backend", "stacks", "--json")
    return report_of(coordinator, capture.json["id"])


def by_rank(report: Any, field: str) -> list[Any]:
    """A field of each rank's group, in a report on stacks."""
    found = {rank: group[field] for group in report["groups"] for rank in group["ranks"]}
    return [found[rank] for rank in sorted(found)]


def step_on(job: RunJob, steps: int = 20) -> Any:
    """The job's status, once every rank has taken so many more steps and no hang lasts."""
    status = job.wait_for_status(lambda now: now["ranks"] and all(r["step"] for r in now["ranks"]), "steps")
    goals = {rank["rank"]: rank["step"] + steps for rank in status["ranks"]}

    def has_stepped(now: Any) -> bool:
        is_there = [r["step_time_ms"] and r["step"] >= goals.get(r["rank"], 0) for r in now["ranks"]]
        return now["state"] == "running" and len(is_there) == len(job.ranks) and all(is_there)

    return job.wait_for_status(has_stepped, "more steps")


class StallingJob(RunJob):
    def __init__(
        self, coordinator: Coordinator, loop: str, size: int, script: Path = STALLING, **options: Any
    ) -> None:
        self._orders = coordinator.lab.folder / "orders"
        args: list[Arg] = ["--loop", loop, "--orders", self._orders]
        super().__init__(coordinator, script, size, args, **options)
        self.wait_until_ready()

    def order(self, order: str, rank: int) -> None:
        """The rank passes an order that begins with "all " on to the others."""
        self._orders.write_text(order)
        self.ranks[rank].signal(signal.SIGUSR1)

    def release(self, ranks: Iterable[int]) -> None:
        for rank in ranks:
            self.ranks[rank].signal(signal.SIGUSR2)
