"""Starts a corpus job, switches it from scenario to scenario, and knows the truth about its captures."""

import contextlib
import statistics
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from harness import ROOT, Lab, Outcome, free_port, wait_for
from harness.lab import Arg

from corpus import link, scenarios
from corpus.faults import STEPS_INTO_WINDOW
from corpus.plan import RANKS, ControlFile, Plan
from corpus.scenarios import Scenario
from corpus.shapes import SHAPES
from corpus.truth import Truth, pace_ms, periods_ms, unpaused_ms, window_ns

# The first steps of a plan compile, and fill the queues.
WARM_UP_STEPS = 3
WINDOW_STEPS = 15
HANG_MS = 2000
# The machine's load drifts, and a job's pace with it.
PACE_LIFE_SECONDS = 20


class Pace(NamedTuple):
    step_ms: float
    measured_at: float


class CorpusJob:
    """Four JAX processes. For `slow_link`, give it a lab from `link.own_network`."""

    def __init__(self, lab: Lab, clock_errors_ms: Sequence[float] = (0,) * RANKS) -> None:
        self.lab, self._folder = lab, lab.folder / f"job-{(peers := free_port())}"
        self._folder.mkdir()
        self._control = ControlFile(self._folder / "control.json")
        self._serial, self._plan = 0, scenarios.healthy("maxtext").plan
        self._control.create(self._plan)
        self._paces: dict[Plan, Pace] = {}
        # The steps in the window that `record` took last.
        self.recorded_periods_ms: list[float] = []
        ports = [free_port() for _ in range(RANKS)]
        self._service_ports = {peers, *ports}
        self.addresses = [f"127.0.0.1:{port}" for port in ports]
        # For the agents too: an agent shares its job's clock.
        self.envs = [lab.wrong_clock(error) for error in clock_errors_ms]
        command: list[Arg] = [
            sys.executable,
            "-m",
            "corpus.worker",
            self._folder,
            f"--peers=127.0.0.1:{peers}",
        ]
        path = {"PYTHONPATH": f"{ROOT / 'tests/lab'}:{ROOT / 'python'}"}
        self.processes = [
            lab.spawn(f"rank-{rank}", *command, "--rank", rank, "--port", port, env=env | path)
            for rank, (port, env) in enumerate(zip(ports, self.envs, strict=True))
        ]
        self._wait_for_steps(1, seconds=240)

    def switch(self, plan: Plan, afresh: bool = False) -> None:
        """Returns once the job runs the plan at its steady pace. This also releases a hang."""
        if afresh or plan != self._plan or plan.fault.startswith("hang"):
            self._serial, self._plan = self._control.announce(plan), plan
        self._wait_for_steps(self._warm_up + 2)

    def pace_ms(self, plan: Plan) -> float:
        """A plan's step time, which is measured now unless it was a moment ago."""
        if plan not in self._paces or time.monotonic() - self._paces[plan].measured_at > PACE_LIFE_SECONDS:
            self.switch(plan)
            cycle = SHAPES[plan.shape].cycle
            steps = max(2 * cycle, min(12, round(4000 / plan.device_ms)))
            self._wait_for_steps(self._warm_up + steps + 1)
            self._paces[plan] = Pace(pace_ms(self.periods_ms()[-steps:], cycle), time.monotonic())
        return self._paces[plan].step_ms

    def scenario(
        self, shape: str, fault: str, share: float = 0.3, rank: int = 2, device_ms: float | None = None
    ) -> Scenario:
        """One of `scenarios.KINDS`, sized to cost about `share` of the time."""
        base = scenarios.healthy(shape, device_ms).plan
        if fault == "slow_in_stage":
            base = replace(base, imbalance_ms=base.device_ms / 4)
        return scenarios.sized(fault, base, self.pace_ms(base), share, rank)

    @contextlib.contextmanager
    def running(self, scenario: Scenario) -> Iterator[None]:
        if scenario.is_planted:
            self.pace_ms(scenario.mended)
        self.switch(scenario.plan)
        with contextlib.ExitStack() as stack:
            if scenario.kind == "hang":
                # Before the other ranks' collectives time out.
                stack.callback(self.switch, scenario.mended)
            if scenario.link_rate:
                # The plan stays the same, so the throttled steps would pass for its healthy pace.
                stack.callback(self.switch, scenario.mended, afresh=True)
                pid = self.processes[scenario.ranks[0]].child.pid
                stack.enter_context(link.throttled(self.lab, pid, scenario.link_rate, self._service_ports))
                self._wait_for_steps(len(self._step_ends()) + 3)
            yield

    def wait_until_stalled(self) -> None:
        wait_for(lambda: time.time_ns() - self._step_ends()[-1] > 1e9, "a second without a step")

    def capture(self, logdir: Path, *flags: Arg) -> Outcome:
        target: list[Arg] = ["--service_addr", ",".join(self.addresses), "--logdir", logdir]
        return Outcome.of(self.lab, "capture", *target, "--json", *flags)

    def record(self, scenario: Scenario, logdir: Path, *flags: Arg) -> tuple[Outcome, Truth]:
        """Captures a scenario and saves its truth. Without flags: 15 steps or three cycles, if more."""
        with self.running(scenario):
            capture = self.capture(logdir, *(flags or ["--duration", f"{self._window_ms(scenario):.0f}ms"]))
            if capture.status != 0:
                raise ChildProcessError(f"the capture of {scenario.plan} failed: {capture!r}")
            truth = self._truth(scenario, capture)
        truth.save(logdir)
        return capture, truth

    def periods_ms(self, session: Path | None = None) -> list[float]:
        """The present plan's steps as rank 0's device saw them: all, or those whole in a session's window."""
        if session is None:
            return periods_ms(self._step_ends()[self._warm_up :])
        start, stop = window_ns(session)
        return periods_ms([end for end in self._step_ends() if start <= end <= stop])

    @property
    def _warm_up(self) -> int:
        """In a loop with a cycle, the last step of the first may compile too."""
        return 1 if self._plan.device_ms >= 1000 else max(WARM_UP_STEPS, SHAPES[self._plan.shape].cycle + 1)

    def _window_ms(self, scenario: Scenario) -> float:
        plan = scenario.plan
        if scenario.kind in ("hang", "pause") and not plan.every:
            return self._paces[scenario.mended].step_ms * 2 * STEPS_INTO_WINDOW + (plan.fault_ms or HANG_MS)
        self._wait_for_steps(self._warm_up + plan.every + 2)
        step_ms = statistics.fmean(self.periods_ms()[-max(3, scenario.cycle) :])
        steps = 6 if plan.device_ms >= 1000 else max(WINDOW_STEPS, 3 * scenario.cycle)
        return max(1000, step_ms * (steps + 1.5))

    def _truth(self, scenario: Scenario, capture: Outcome) -> Truth:
        periods = self.recorded_periods_ms = self.periods_ms(capture.session)
        median, mean = statistics.median(periods), statistics.fmean(periods)
        pace = pace_ms(periods, scenario.cycle)
        if not scenario.is_planted:
            self._paces[scenario.plan] = Pace(pace, time.monotonic())
        lost = scenario.planted_loss_ms or pace - self._paces[scenario.mended].step_ms
        share = lost / pace
        if scenario.kind in ("pause", "rotating_pauses"):
            lost = mean - unpaused_ms(periods, scenario.plan.every)
            share = lost / mean
        if scenario.kind == "hang":
            start, stop = window_ns(capture.session)
            lost, share = 0, (stop - self._step_ends()[-1]) / (stop - start)
        files = [Path(target["file"]).name for target in capture.json["targets"]]
        hosts = [files[rank].removesuffix(".xplane.pb") for rank in scenario.ranks]
        ranks = list(scenario.ranks)
        return Truth(median, mean, len(periods), scenario.kind, ranks, hosts, lost, share)

    def _step_ends(self, rank: int = 0) -> list[int]:
        path, prefix = self._folder / f"steps-{rank}.log", f"{self._serial} "
        # The last piece is empty, or a line that is being written.
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [int(line.removeprefix(prefix)) for line in lines if line.startswith(prefix)]

    def _wait_for_steps(self, count: int, seconds: float = 120) -> None:
        def are_done() -> bool:
            for process in self.processes:
                if not process.alive:
                    raise ChildProcessError(f"{process.stem.name} ended:\n{process.stderr[-3000:]}")
            return all(len(self._step_ends(rank)) >= count for rank in range(RANKS))

        wait_for(are_done, f"{count} steps of {self._plan}", seconds, every=0.1)
