"""One trainer's rows of the table."""

import statistics
from collections.abc import Iterator

from measure import Row, spread

from trainers.faults import FAULTS, Trial
from trainers.healthy import Healthy

STEP_PERCENT, GOODPUT_POINTS = 3, 3


def of_healthy(starts: list[Healthy]) -> Iterator[Row]:
    alarms, minutes = sum(len(start.alarms) for start in starts), sum(start.seconds for start in starts) / 60
    remarks = f"{sum(len(start.remarks) for start in starts)} other pauses and findings"
    measured = f"{alarms} in {len(starts)} starts and {minutes:.1f} minutes"
    yield Row("false hangs, slowdowns and blamed ranks", "none", measured, remarks, alarms == 0)
    if paces := [start.step_ms for start in starts if start.step_ms]:
        yield _step_time(paces)
    for part in starts[0].goodput:
        pairs = [start.goodput[part] for start in starts]
        said, own = max(pairs, key=lambda pair: abs(pair[0] - pair[1]))
        if said or own:
            measured = spread([said - own for said, own in pairs], "{:+.1f} points")
            beside = f"at worst {said:.1f}% for the job's {own:.1f}%"
            holds = abs(said - own) <= GOODPUT_POINTS
            yield Row(f"goodput: {part}", f"within {GOODPUT_POINTS} points", measured, beside, holds)


def _step_time(starts: list[list[tuple[float, float]]]) -> Row:
    """Each start's mean is judged, since the two clocks never average quite the same steps."""
    errors = [100 * (sum(said for said, _ in pairs) / sum(own for _, own in pairs) - 1) for pairs in starts]
    pairs = [pair for start in starts for pair in start]
    close = sum(100 * abs(said / own - 1) <= STEP_PERCENT for said, own in pairs)
    beside = f"the job's is {statistics.mean(own for _, own in pairs):.0f} ms; "
    beside += f"{close} of {len(pairs)} single answers are within {STEP_PERCENT}%"
    holds = max(map(abs, errors)) <= STEP_PERCENT
    return Row("step time", f"within {STEP_PERCENT}%", spread(errors, "{:+.1f} %"), beside, holds)


def of_faults(trials: list[Trial], prefetches: bool) -> Iterator[Row]:
    """A slowdown has the line that holds up the loop, not the planted one if a thread reads ahead."""
    for kind, name in FAULTS.items():
        if marks := [(one.has_kind, one.has_rank, one.has_line) for one in trials if one.fault == kind]:
            judged = 2 if prefetches and kind == "slowdown" else 3
            right, count = sum(all(mark[:judged]) for mark in marks), len(marks)
            beside = "kind {}, rank {}, planted line {}".format(*map(sum, zip(*marks, strict=True)))
            what = f"{name}: {'kind and rank' if judged == 2 else 'kind, rank and line'}"
            yield Row(what, "19 in 20", f"{right} of {count}", beside, 20 * right >= 19 * count)
