"""Watches a job that has no fault, and holds what `status` says against the job's own timing."""

import time
from datetime import datetime
from typing import Any, NamedTuple

from trainers.job import Job
from trainers.truth import CHORES, PARTS, Timing

ASK_EVERY = 4
# `status` averages 15 laps of a little over half a second.
PACE_SECONDS = 8
OTHER_LOSSES = ("stalled", "restart", "redone")


class Healthy(NamedTuple):
    seconds: float
    alarms: list[str]
    """False hangs, slowdowns, crashes and blamed ranks."""
    remarks: list[str]
    """The other incidents and findings."""
    step_ms: list[tuple[float, float]]
    """Each time that it was asked: what `status` said, and the job's own."""
    goodput: dict[str, tuple[float, float]]
    """Likewise for each part, in percent of the job's life."""


def watch(job: Job, seconds: float) -> Healthy:
    began, answers = time.time(), []
    while (left := began + seconds - time.time()) > 0:
        time.sleep(min(ASK_EVERY, left))
        job.check_alive()
        answers.append((job.status("healthy"), time.time()))
    ranks = [job.timing(rank) for rank in range(2)]
    last, ended = answers[-1]
    findings = {(one["kind"], *one["ranks"]): one for now, _ in answers for one in now["findings"]}
    said = [(one, _is_false(one, ranks)) for one in last["incidents"]]
    said += [(one, bool(one["ranks"]) or one["kind"] == "steps_unseen") for one in findings.values()]
    steps = [
        (now["ranks"][0]["step_time_ms"] or 0, 1000 * own)
        for now, at in answers
        if at - ranks[0].steps[0] > PACE_SECONDS and (own := ranks[0].step_time(at - PACE_SECONDS, at))
    ]
    alarms, remarks = (
        [describe(one) for one, is_false in said if is_false == want] for want in (True, False)
    )
    return Healthy(ended - began, alarms, remarks, steps, _goodput(last["goodput"]["seconds"], ranks, ended))


def describe(incident: Any) -> str:
    return f"{incident['kind']} of ranks {incident['ranks']}: {incident['cause']}"


def _is_false(incident: Any, ranks: list[Timing]) -> bool:
    """A pause may name a rank that spent it on a chore which the other did not have."""
    if incident["kind"] != "pause":
        return True
    # Its time is given in whole seconds.
    began, length = datetime.fromisoformat(incident["time"]).timestamp(), incident["duration_ms"] / 1000
    spent = [rank.seconds(began - 1, began + length + 1) for rank in ranks]
    chores = [sum(seconds[part] for part in CHORES) for seconds in spent]
    return any(chores[rank] - min(chores) < length / 2 for rank in incident["ranks"])


def _goodput(said: dict[str, float], ranks: list[Timing], until: float) -> dict[str, tuple[float, float]]:
    """A stopwatch cannot part `host` from `training`, nor from `input` in a loop that runs ahead."""
    life, spent = until - ranks[0].began, [rank.seconds(rank.began, until) for rank in ranks]
    parts = [part for part in PARTS if part != "input" or ranks[0].spans[part]]
    own = {part: max(seconds[part] for seconds in spent) for part in parts} | dict.fromkeys(OTHER_LOSSES, 0.0)
    total, rest = sum(said.values()), [part for part in said if part not in own]
    shares = {part: (100 * said[part] / total, 100 * own[part] / life) for part in own}
    return shares | {
        " + ".join(rest): (
            100 * sum(map(said.__getitem__, rest)) / total,
            100 - 100 * sum(own.values()) / life,
        )
    }
