"""While a window is open, adds events to the job's own trace that say where the host's time goes.

The profiler itself says whether one is open, so this works whoever asked for the capture. Outside a window
that question, on each tick, is all: no thread runs, and nothing of the job is wrapped.
"""

import contextlib
import os
import time
from collections.abc import Callable
from typing import Any

from . import cpu, feeders, interruptions, link
from .faults import say_once
from .samples import Sampler

# Readers of the trace know the hook's events and threads by these: crates/trace/src/names.rs.
EVENT_PREFIX, LINE_NAME = "sliceprof: ", "sliceprof"
SAMPLE_SECS, MAX_SAMPLE_SECS, CPU_SECS = 0.01, 0.1, 0.25
# Samples are spaced out until they take no more of the time than this.
MAX_LOAD = 0.005


class Recorder:
    def __init__(self, trace_me: Any, is_open: Callable[[], bool]) -> None:
        self._trace_me, self._is_open = trace_me, is_open
        self._is_running = False
        self._sampler: Sampler | None = None
        # Undoes what was wrapped for the window.
        self._changes = contextlib.ExitStack()
        os.register_at_fork(after_in_child=self._changes.close)

    def tick(self) -> None:
        if sampler := self._sampler:
            sampler.glimpse()
        elif self._is_open() and not self._is_running:
            # A trace names a line after its thread. The new thread inherits this name.
            with contextlib.suppress(OSError), open("/proc/thread-self/comm", "w") as name:
                name.write(LINE_NAME)
            self._begin("sampling begins").__exit__(None, None, None)
            self._is_running = True
            link.spawn(self._run)

    def _begin(self, name: str, **stats: int) -> Any:
        # To the profiler, a name ends at "#". And it takes only UTF-8, which a file's name need not be.
        text = name.replace("#", "_").encode(errors="replace").decode()
        event = self._trace_me(EVENT_PREFIX + text, **stats)
        event.__enter__()
        return event

    def _run(self) -> None:
        try:
            with self._changes as changes:
                changes.enter_context(interruptions.garbage_collections(self._begin))
                changes.enter_context(interruptions.compilations(self._begin))
                self._sampler = Sampler(self._begin, changes.enter_context(feeders.watching()))
                changes.callback(setattr, self, "_sampler", None)
                self._sample(self._sampler)
        except Exception as error:
            say_once("window", f"the hook cannot add its events to a trace ({error!r}); the job runs on")
        finally:
            self._is_running = False

    def _sample(self, sampler: Sampler) -> None:
        meter, period, period_ends = cpu.Meter(), self._begin("CPU"), time.monotonic() + CPU_SECS
        cost = phase = 0.0
        while self._is_open():
            began = time.thread_time()
            sampler.sample()
            cost += (time.thread_time() - began - cost) / 8
            if time.monotonic() >= period_ends:
                period.set_metadata(**meter.advance())
                period.__exit__(None, None, None)
                period, period_ends = self._begin("CPU"), time.monotonic() + CPU_SECS
            # Even gaps could keep step with the job's loop, and always meet it at the same line.
            phase = (phase + link.GOLDEN_RATIO) % 1
            time.sleep(min(max(SAMPLE_SECS, cost / MAX_LOAD), MAX_SAMPLE_SECS) * (0.5 + phase))


def install(profiler: Any, is_recording: Callable[[], bool]) -> None:
    link.on_tick("window", Recorder(profiler.TraceMe, is_recording).tick)
