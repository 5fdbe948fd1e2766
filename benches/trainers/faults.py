"""Plants a fault in one rank's storage, and marks the first incident that `status` gives for it."""

import contextlib
import time
from pathlib import Path
from typing import Any, NamedTuple

from harness import wait_for
from harness.torch_versions import line_of

from trainers.healthy import describe
from trainers.job import Job
from trainers.jobs import storage

# Each is named for the kind of incident that is its right answer.
FAULTS = {"slowdown": "slow input", "hang": "hang", "crash": "crash"}
SLOW_STEPS = 4
# After an incident begins, the time for its cause to be filled in.
SETTLE_SECONDS = 1
PATIENCE_SECONDS = 25


class Trial(NamedTuple):
    fault: str
    rank: int
    said: str
    has_kind: bool
    has_rank: bool
    has_line: bool


def plant(job: Job, kind: str, rank: int, step_seconds: float) -> Trial:
    note = f"{kind} planted in rank {rank}"
    earlier = {_key(incident) for incident in job.status(f"before {note}")["incidents"]}

    def answer() -> Any:
        new = [one for one in job.status(note)["incidents"] if _key(one) not in earlier]
        # A pause that is over was a checkpoint or an evaluation.
        return next((one for one in new if one["kind"] != "pause" or one["ongoing"]), None)

    incident = None
    delay = SLOW_STEPS * step_seconds / job.trainer.fetches_per_step
    with job.fault(kind, rank, delay), contextlib.suppress(TimeoutError):
        wait_for(answer, note, PATIENCE_SECONDS + job.stall_after, every=0.5)
        time.sleep(SETTLE_SECONDS)
        incident = answer()
    if kind != "crash":
        _recover(job)
    if not incident:
        return Trial(kind, rank, "nothing", False, False, False)
    has_line = line_of(Path(storage.__file__), kind) in incident["cause"]
    return Trial(
        kind, rank, describe(incident), incident["kind"] == kind, incident["ranks"] == [rank], has_line
    )


def _key(incident: Any) -> tuple[str, bool]:
    """A hang becomes a pause when it ends."""
    return incident["time"], incident["kind"] == "slowdown"


def _recover(job: Job) -> None:
    """An incident that never ends hides the next fault, which then counts as missed."""

    def is_calm() -> bool:
        return not any(incident["ongoing"] for incident in job.status("recovering")["incidents"])

    job.wait_for_steps(20)
    with contextlib.suppress(TimeoutError):
        wait_for(is_calm, "the incident to end", PATIENCE_SECONDS, every=0.5)
