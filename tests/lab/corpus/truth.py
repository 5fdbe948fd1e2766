"""The right answer for a capture, from the job's own log and from what was planted."""

import dataclasses
import itertools
import json
import math
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Self


@dataclasses.dataclass(frozen=True)
class Truth:
    # The median and the mean time from one step's end to the next, over the whole steps in the window.
    step_ms: float
    mean_step_ms: float
    steps: int
    # None for a healthy job.
    kind: str | None
    ranks: list[int]
    # The stems of those ranks' trace files.
    hosts: list[str]
    # The step time less that of the same job mended, and that as a part of the step time.
    # A hang has no loss per step, and its share is the part of the window after the last step.
    lost_ms_per_step: float
    share: float

    @classmethod
    def load(cls, logdir: Path) -> Self:
        return cls(**json.loads((logdir / "truth.json").read_text()))

    def save(self, logdir: Path) -> None:
        (logdir / "truth.json").write_text(json.dumps(dataclasses.asdict(self), indent=1) + "\n")


def periods_ms(ends_ns: Sequence[int]) -> list[float]:
    return [(later - earlier) / 1e6 for earlier, later in itertools.pairwise(ends_ns)]


def pace_ms(periods: Sequence[float], cycle: int) -> float:
    """The mean step of a typical cycle: it counts a loop's rhythm, but not a stall of the machine."""
    starts = range(max(1, len(periods) - cycle + 1))
    return statistics.median(statistics.fmean(periods[start : start + cycle]) for start in starts)


def unpaused_ms(periods: Sequence[float], every: int) -> float:
    """The mean step without the longest, which are the pauses: one in `every` steps, or with 0 one in all."""
    pauses = math.ceil(len(periods) / every) if every else 1
    return statistics.fmean(sorted(periods)[:-pauses])


def window_ns(session: Path) -> tuple[int, int]:
    """When every host was recording, by JAX's own trace reader."""
    # Imported late, so that scoring stored sessions starts at once.
    from jax.profiler import ProfileData

    windows = []
    for path in session.glob("*.xplane.pb"):
        data = ProfileData.from_file(str(path))
        plane = data.find_plane_with_name("Task Environment")
        if plane is None:
            raise ValueError(f"{path} does not say when it was recorded")
        # The times come first. JAX cannot decode the options that follow them.
        stats = dict(itertools.islice(plane.stats, 2))
        windows.append((int(stats["profile_start_time"]), int(stats["profile_stop_time"])))
    return max(start for start, _ in windows), min(stop for _, stop in windows)
