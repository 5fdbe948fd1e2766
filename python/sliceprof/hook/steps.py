"""Follows the job's loop: its steps, and when it last did anything.

Steps are the job's `StepTraceAnnotation`s, or else the dispatches of its main program. The functions that the
job's thread calls here take a microsecond or two, and neither block nor raise.
"""

import collections
import importlib
import operator
import sys
from threading import get_ident
from time import monotonic_ns
from typing import Any

from . import link, say_once
from .programs import Program, Programs, Results

MAX_BACKLOG = 1024
MAX_MARKER_NAMES = 64
HEARTBEAT_NS = 500_000_000
# After this many runs of the main program with no marker, the markers belonged to something else.
MAX_RUNS_UNMARKED = 1000
# Results are looked at only in a wait this long, and in the first steps, which may all be mere dispatches.
LONG_WAIT_NS = 1_000_000_000
RUN_AHEAD_STEPS = 70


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

        self._programs, self._results = Programs(), Results()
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
            now = self._note_activity(is_stepping=program is self._source)
            if program is not self._programs.main:
                return
            self._results.add(program, output)
            if isinstance(self._source, str):
                self._runs_unmarked += 1
                if self._runs_unmarked < MAX_RUNS_UNMARKED:
                    return
            if program is not self._source:
                self._follow(program)
            self._begin(program.runs - 1, now)
        except Exception as error:
            say_once("steps", f"the hook cannot follow the job's steps ({error!r}); the job runs on")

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
            finished, queued = self._results.poll()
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
            "steps": [self._begun.popleft() for _ in range(len(self._begun))],
            "idle_ns": self.idle_ns(now),
            "queued": queued,
        }

    def idle_ns(self, now: int) -> int:
        """Since the loop last did anything, or a run of its main program was seen to end."""
        return max(now - max(self.active_ns, self._ready_ns), 0)

    def set_pace(self, request: link.Message) -> None:
        self.step_time_ns, self.usual_idle_ns = request["step_time_ns"], request["usual_idle_ns"]


loop = Loop()


def install() -> None:
    follow(importlib.import_module("jax._src.profiler").StepTraceAnnotation)
    _watch_dispatches()


def follow(marker: Any) -> None:
    """Reports the loop to the agent. `marker` is the framework's class of step markers."""
    link.on_tick("progress", loop.report)
    link.on_ask("pace", loop.set_pace)
    original = marker.__init__

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        try:
            loop.marked(args[0] if args else kwargs["name"], kwargs.get("step_num"))
        except Exception as error:
            say_once("steps", f"the hook cannot follow the job's steps ({error!r}); the job runs on")

    marker.__init__ = __init__


class _SharedSlot:
    """Stands for jaxlib's post-call hook, which JAX sets for `jax_debug_nans` and clears all the time."""

    def __init__(self, slot: Any) -> None:
        self._slot = slot
        self.set_local(slot.value)
        self.set_global(slot.get_global())

    def __getattr__(self, name: str) -> Any:
        return getattr(self._slot, name)

    def set_global(self, theirs: Any) -> None:
        self._slot.set_global(theirs or loop.dispatched)

    def set_local(self, theirs: Any) -> None:
        self._slot.set_local(theirs or loop.dispatched)


def _watch_dispatches() -> None:
    api: Any = importlib.import_module("jax._src.api")
    if hasattr(api, "_post_hook_state"):
        api._post_hook_state = _SharedSlot(api._post_hook_state)
    else:
        state = sys.modules["jax._src.lib"].jax_jit.global_state()

        def take_slot() -> None:
            state.post_hook = state.post_hook or loop.dispatched

        take_slot()
        link.on_tick("dispatches", take_slot)

    # A program's first run, and every run of one with host callbacks, go through Python and miss the slot.
    executable = importlib.import_module("jax._src.interpreters.pxla").ExecuteReplicated
    original = executable.__call__

    def __call__(self: Any, *args: Any) -> Any:
        output = original(self, *args)
        loop.dispatched(self, args, None, output)
        return output

    executable.__call__ = __call__
