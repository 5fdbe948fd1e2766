"""Traces of the corpus's loops, of a job whose clocks are wrong, and of one that traces itself."""

import dataclasses
import json
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path

from corpus.job import CorpusJob
from corpus.plan import Plan
from corpus.scenarios import HEAVY_STAGE, Scenario, healthy, planted
from corpus.truth import Truth, pace_ms
from harness import Coordinator, JaxJob, Lab, Outcome, wait_for
from harness.injob import ClientJob, listening_agents, manifests
from harness.lab import Arg

from recordings.scene import Scene, Stage, keep

UNEVEN = Plan("fill_drain", 85, imbalance_ms=25)
# Gloo's collectives take 5 to 15 ms a step.
MOST_OVERHEAD_MS = 20


def flaw(scenario: Scenario, truth: Truth, periods: list[float]) -> str | None:
    """By the job's own log, whether the window holds what was planted and nothing else."""
    stalls = sum(period > 2 * truth.step_ms for period in periods)
    if scenario.cycle == 1 and stalls != (scenario.kind == "pause"):
        return f"{stalls} steps took over twice the usual time"
    is_steady = abs(statistics.fmean(periods) / pace_ms(periods, scenario.cycle) - 1) < 0.06
    if scenario.kind != "pause" and not is_steady:
        return "the pace was not steady"
    if scenario.is_planted and truth.share < 0.15:
        return f"the fault cost only {truth.share:.0%} of the time"
    if (
        scenario.kind is None
        and not scenario.is_planted
        and truth.step_ms > scenario.plan.device_ms + MOST_OVERHEAD_MS
    ):
        return f"a healthy step took {truth.step_ms:.0f} ms"
    return None


def scene(choose: Scenario | Callable[[CorpusJob], Scenario]) -> Scene:
    def play(job: CorpusJob, folder: Path) -> str | None:
        scenario = choose(job) if callable(choose) else choose
        capture, truth = job.record(scenario, Path(tempfile.mkdtemp(dir=job.lab.folder)))
        keep(folder, capture.session, truth=dataclasses.asdict(truth))
        return flaw(scenario, truth, job.recorded_periods_ms)

    return play


def sized(shape: str, fault: str, share: float = 0.45, rank: int = 2) -> Scene:
    return scene(lambda job: job.scenario(shape, fault, share, rank))


def own_window(job: CorpusJob, folder: Path) -> str | None:
    """The job opens a window itself, in the middle of a run on its device."""
    logdir, device_ms = Path(tempfile.mkdtemp(dir=job.lab.folder)), 250
    options = {"steps": 5, "skip_first_steps": 6, "all_processes": True, "logdir": str(logdir)}
    job.switch(Plan("maxtext", device_ms, profiler=json.dumps(options)))
    wait_for(lambda: len(list(logdir.rglob("*.xplane.pb"))) == 4, "the job's four traces")
    (session,) = {trace.parent for trace in logdir.rglob("*.xplane.pb")}
    keep(folder, session, truth={"device_ms": device_ms})
    step_ms = statistics.median(job.periods_ms())
    return f"a step took {step_ms:.0f} ms" if step_ms > device_ms + MOST_OVERHEAD_MS else None


def start_with_wrong_clocks(lab: Lab) -> tuple[Lab, JaxJob]:
    return lab, JaxJob(lab, 3, rank_flags={1: ["--input-ms", 80]}, clock_errors_ms=[0, 40, -25])


def wrong_clocks(started: tuple[Lab, JaxJob], folder: Path) -> None:
    """Rank 1 reads a batch in 80 ms, and the others in 20."""
    lab, job = started
    flags: list[Arg] = [
        "--service_addr",
        job.service_addr,
        "--logdir",
        lab.folder / "logs",
        "--duration",
        "2s",
    ]
    capture = Outcome.of(lab, "capture", *flags, "--json")
    keep(folder, capture.session, truth={"ranks": [1], "lost_ms_per_step": 60})


def pause_at_the_edge(lab: Lab, folder: Path) -> None:
    """The job ends its own trace of twelve steps right after a checkpoint of 3 s."""
    job, coordinator = ClientJob(lab, 3), Coordinator(lab)
    listening_agents(coordinator, job.addresses, job.endpoints)
    first = job.step + 30
    job.run(
        f"""
        import time
        profiler = sliceprof.Profiler(all_processes=True, steps=12)
        each_step.append(lambda step: step == {first + 13} and time.sleep(3))
        each_step.append(lambda step: step >= {first} and profiler.step(step))
        """
    )
    keep(folder, manifests(coordinator.logdir)[0]["path"], truth={})


CORPUS = {
    "maxtext": scene(healthy("maxtext", 150)),
    "maxtext-slow_readers": scene(planted(healthy("maxtext", 150).plan, "input", "host_bound", None, 300)),
    "maxtext-hang_read": sized("maxtext", "hang_read"),
    "maxtext-pause": scene(planted(healthy("maxtext").plan, "checkpoint", "pause", 2, 2000)),
    "maxtext-own_window": own_window,
    "blocking-pause": scene(planted(healthy("blocking").plan, "checkpoint", "pause", 2, 1000)),
    "blocking-rotating": sized("blocking", "rotating"),
    "every_tenth": scene(healthy("every_tenth")),
    "every_tenth-slow_devices": scene(planted(healthy("every_tenth").plan, "device", None, None, 60)),
    "every_tenth-slow_device": sized("every_tenth", "slow_device"),
    "unmarked": scene(healthy("unmarked")),
    "unmarked-slow_device": sized("unmarked", "slow_device"),
    "evals-slow_device": sized("evals", "slow_device"),
    "nested-slow_input": sized("nested", "slow_input"),
    "unnumbered-slow_input": sized("unnumbered", "slow_input"),
    "run_ahead-slow_input": sized("run_ahead", "slow_input"),
    "barrier-slow_input": sized("barrier", "slow_input"),
    "fill_drain-uneven": scene(Scenario(UNEVEN, UNEVEN, "uneven_stages", HEAVY_STAGE)),
    "fill_drain-slow_device": scene(planted(UNEVEN, "device", "slow_host", 1, 45)),
    "large_collectives-slow_link": sized("large_collectives", "slow_link", 0.5, 3),
}
STAGES = [
    Stage(CorpusJob, {f"corpus-{name}": play for name, play in CORPUS.items()}, has_own_network=True),
    Stage(start_with_wrong_clocks, {"wrong_clocks": wrong_clocks}),
    Stage(lambda lab: lab, {"pause_at_the_edge": pause_at_the_edge}),
]
