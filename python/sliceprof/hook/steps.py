"""Follows the job's loop: its steps, and when it last did anything.

Steps are the job's `StepTraceAnnotation`s, or else the dispatches of its main program. The functions that the
job's thread calls here take a microsecond or two, and do not block. They run at every step, so they spell out
what `watched` and `shielded` would do with three more calls.
"""

import collections
import operator
import sys
from threading import get_ident
from time import monotonic_ns
from typing import Any

from . import dispatches, link
from .faults import Suppress, excuse, hide_hook
from .outputs import Results, path_to_small_array
from .programs import Program, Programs
from .wrappers import named_after

MAX_BACKLOG = 1024
MAX_MARKER_NAMES = 64
HEARTBEAT_NS = 500_000_000
# After this many runs of the main program with no marker, the markers belonged to something else.
MAX_RUNS_UNMARKED = 1000
# Results are looked at only in a wait this long, and in the first steps, which may all be mere dispatches.
LONG_WAIT_NS = 1_000_000_000
RUN_AHEAD_STEPS = 70
FAILURE = "cannot follow the job's steps"


class Loop:
    """The job's thread writes the public fields, and any other may read them."""

    def __init__(self) -> None:
        self.thread: int | None = None
        """The thread that steps."""
        self.step: int | None = None
        """The step that began last."""
        self.active_ns = monotonic_ns()
        """When that thread last began a step or dispatched a program."""
        self.step_time_ns: int | None = None
        """As the agent has worked it out. It is unset until a few steps have been timed."""
        self.usual_idle_ns = 0
        self.queued = 0
        """In a long wait, how many runs of the main program are known to be unfinished."""
        self.results = Results()

        self._programs = Programs()
        self._syncs = Program(runs=1)
        self._source: str | Program | None = None
        self._source_count = self._steps_of_source = self._runs_unmarked = 0
        self._has_ended = False
        self._markers: dict[str, int] = {}
        # Each step's number, its start, and the longest idle time in the step before.
        self._begun: collections.deque[tuple[int, int, int]] = collections.deque(maxlen=MAX_BACKLOG)
        self._longest_idle = self._ready_ns = self._reported_ns = self._polled_after = self._ready_looks = 0

    def marked(self, name: str, number: object) -> None:
        now = self._note_activity(is_stepping=name == self._source)
        count = self._markers.get(name, 0)
        if count or len(self._markers) < MAX_MARKER_NAMES:
            self._markers[name] = count + 1
        if name != self._source:
            if isinstance(self._source, str) and self._standing(name) <= self._standing(self._source):
                return
            self._follow(name)
        self._runs_unmarked = 0
        if type(number) is not int:
            # Reading a JAX array would wait for its device.
            is_numpy = type(number).__module__ == "numpy" and hasattr(type(number), "denominator")
            number = operator.index(number) if is_numpy else count  # type: ignore[arg-type]
        self._begin(number, now)

    def dispatched(self, function: Any, args: Any, kwargs: Any, output: Any) -> None:
        """jaxlib calls this after each call of a jitted function."""
        try:
            program = self._programs.count(function, args, output)
            now = self._note_activity(program is self._source)
            if program is not self._programs.main:
                return
            if (path := program.result_path) is not None and not self.results.add(output, path):
                program.result_path = path_to_small_array(output)
            if isinstance(self._source, str):
                self._runs_unmarked += 1
                if self._runs_unmarked < MAX_RUNS_UNMARKED:
                    return
            if program is not self._source:
                self._follow(program)
            self._begin(program.runs - 1, now)
        except BaseException as error:
            if not excuse(error, FAILURE):
                raise

    def synced(self) -> None:
        """PyTorch/XLA has dispatched what the job had traced."""
        now = self._note_activity(is_stepping=self._source is self._syncs)
        if not isinstance(self._source, str):
            if self._source is not self._syncs:
                self._follow(self._syncs)
            self._syncs.runs += 1
            self._begin(self._syncs.runs, now)

    def _standing(self, name: str) -> tuple[bool, int]:
        """An evaluation may mark steps of its own, and more of them."""
        return "train" in name.lower(), self._markers.get(name, 0) // (1 if name == self._source else 2)

    def _note_activity(self, is_stepping: bool) -> int:
        """An input thread may go on dispatching while the loop hangs, so only the loop's thread counts."""
        now = monotonic_ns()
        if is_stepping or self.thread is None or self.thread == get_ident():
            idle = now - self.active_ns
            if idle > self._longest_idle and (idle < LONG_WAIT_NS or self._was_waiting_for_queue()):
                self._longest_idle = idle
            self.active_ns = now
        return now

    def _was_waiting_for_queue(self) -> bool:
        """A long wait is usual if the devices worked through it, or if that cannot be seen."""
        main = self._programs.main
        return (
            main is None
            or main.result_path is None
            or (self._polled_after == self.active_ns and self._ready_looks > 1)
        )

    def _follow(self, source: str | Program) -> None:
        self._begun.clear()
        self._source, self._steps_of_source = source, 0
        self._source_count += 1

    def _begin(self, number: int, now: int) -> None:
        self._begun.append((number, now, self._longest_idle))
        self.thread, self.step, self.active_ns, self._longest_idle = get_ident(), number, now, 0
        self._steps_of_source += 1

    def report(self, is_last: bool = False) -> link.Message | None:
        now, active, queued = monotonic_ns(), self.active_ns, 0
        is_waiting = now - active > LONG_WAIT_NS
        # A daemon thread that is inside jaxlib when the interpreter ends aborts the process.
        self._has_ended |= is_last
        if not self._has_ended and (is_waiting or self._steps_of_source < RUN_AHEAD_STEPS):
            finished, queued = self.results.poll()
            # At the first look in a wait, what has finished may have done so long before.
            if self._polled_after != active:
                self._ready_looks = 0
            elif finished:
                self._ready_ns, self._ready_looks = now, self._ready_looks + 1
            self._polled_after = active
        self.queued = queued
        if not (self._begun or is_last or now - self._reported_ns >= HEARTBEAT_NS):
            return None
        self._reported_ns = now
        self._programs.age(now)
        return {
            "source": self._source_count,
            "steps": self._take_begun(),
            "idle_ns": self.idle_ns(now),
            "queued": queued,
        }

    def _take_begun(self) -> list[tuple[int, int, int]]:
        """The job's thread may be taking them too as it ends, or dropping them."""
        taken = []
        with Suppress(IndexError):
            for _ in range(len(self._begun)):
                taken.append(self._begun.popleft())
        return taken

    def idle_ns(self, now: int) -> int:
        """Since the loop last did anything, or a run of its main program was seen to end."""
        return max(now - max(self.active_ns, self._ready_ns), 0)

    def set_pace(self, request: link.Message) -> None:
        self.step_time_ns, self.usual_idle_ns = request["step_time_ns"], request["usual_idle_ns"]


loop = Loop()


def follow(marker: Any) -> None:
    """Reports the loop to the agent. `marker` is the framework's class of step markers."""
    link.on_tick("progress", loop.report)
    link.on_ask("pace", loop.set_pace)
    original = marker.__init__

    def __init__(*args: Any, **kwargs: Any) -> None:
        try:
            original(*args, **kwargs)
        except BaseException as error:
            hide_hook(error)
            raise
        try:
            name = args[1] if len(args) > 1 else kwargs["name"]
            # A subclass of str could run the job's code at each comparison.
            loop.marked(name if type(name) is str else str.__str__(name), kwargs.get("step_num"))
        except BaseException as error:
            if not excuse(error, FAILURE):
                raise

    marker.__init__ = named_after(original, __init__)


def install() -> None:
    follow(sys.modules["jax._src.profiler"].StepTraceAnnotation)
    dispatches.watch(loop.dispatched)
    dispatches.release_when_asked(loop.results)
