"""The right answers, from what jobs/stopwatch.py wrote."""

import itertools
import statistics
from collections import defaultdict
from pathlib import Path

import numpy as np

from trainers.jobs.stopwatch import timing_file

# Where two overlap, the later one counts.
PARTS = ("input", "evaluation", "checkpoint", "startup", "compilation")
CHORES = ("evaluation", "checkpoint", "compilation")
TICK = 0.0002


class Timing:
    """One rank's, as of now."""

    def __init__(self, folder: Path, rank: int, began: float) -> None:
        file, edges = timing_file(folder, rank), defaultdict(list)
        for line in file.read_text().split("\n")[:-1] if file.exists() else []:
            part, edge, at = line.split()
            edges[part, edge].append(float(at))
        self.began, self.steps = began, sorted(edges["step", "begins"])
        edges["startup", "begins"], edges["startup", "ends"] = [began], self.steps[:1]
        self.spans = {
            part: list(zip(edges[part, "begins"], [*edges[part, "ends"], np.inf], strict=False))
            for part in PARTS
        }

    def seconds(self, since: float, until: float) -> dict[str, float]:
        """What each part took of that time."""
        times = np.arange(since, until, TICK)
        owners = np.full(len(times), -1)
        for number, part in enumerate(PARTS):
            for first, last in np.searchsorted(times, self.spans[part]):
                owners[first:last] = number
        return {part: TICK * int((owners == number).sum()) for number, part in enumerate(PARTS)}

    def step_time(self, since: float, until: float) -> float | None:
        """The mean of the steps in that time that held no chore."""
        chores = [span for part in CHORES for span in self.spans[part] if span[1] > since]
        lengths = [
            end - start
            for start, end in itertools.pairwise(at for at in self.steps if since <= at <= until)
            if not any(first < end and start < last for first, last in chores)
        ]
        return statistics.mean(lengths) if lengths else None
