"""What a running job is told to do, and the file through which all ranks take it up at the same step."""

import contextlib
import dataclasses
import fcntl
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

RANKS = 4

Fault = Literal[
    "none", "device", "input", "checkpoint", "gc", "recompile", "rotating", "hang-read", "hang-lock"
]


@dataclasses.dataclass(frozen=True)
class Plan:
    shape: str
    # Device time in a healthy step.
    device_ms: float
    # A pipeline's device time that is moved from its first stage to its second.
    imbalance_ms: float = 0
    fault: Fault = "none"
    # None means every rank.
    rank: int | None = None
    # For `device` the extra time in a step, for `input` the time to read a step's batches, else a pause's.
    fault_ms: float = 0
    # Steps from one pause to the next. With 0 there is one in each profiling window, as with a hang.
    every: int = 0
    # Whether input and pauses have a TraceAnnotation. Few real jobs have one.
    annotate: bool = False
    # Arguments of a `sliceprof.Profiler` for the loop to drive, as JSON.
    profiler: str | None = None


class ControlFile:
    """Ranks note each step that they begin, so a new plan can be set for a step that none has begun."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def create(self, plan: Plan) -> None:
        state = {"serial": 0, "plan": dataclasses.asdict(plan), "from_step": 0, "reached": -1}
        self._path.write_text(json.dumps(state))

    def announce(self, plan: Plan) -> int:
        """Gives the plan's serial number. Every rank must have taken up the plan before it."""
        with self._locked() as state:
            serial: int = state["serial"] + 1
            state.update(serial=serial, plan=dataclasses.asdict(plan), from_step=state["reached"] + 1)
        return serial

    def latest(self) -> tuple[int, Plan]:
        with self._locked() as state:
            return state["serial"], Plan(**state["plan"])

    def begin_step(self, serial: int, step: int) -> bool:
        """False if this step belongs to a later plan than `serial`."""
        with self._locked() as state:
            if state["serial"] != serial and step >= state["from_step"]:
                return False
            state["reached"] = max(state["reached"], step)
            return True

    @contextlib.contextmanager
    def _locked(self) -> Iterator[dict[str, Any]]:
        with self._path.open("r+") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            state = json.loads(before := file.read())
            yield state
            if (after := json.dumps(state)) != before:
                # Padded, since truncating a file can wait for the disk.
                file.seek(0)
                file.write(after.ljust(len(before)))
