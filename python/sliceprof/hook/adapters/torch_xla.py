"""The hook's parts for PyTorch/XLA, whose steps are its `StepTrace`s, or else its calls of `sync`."""

import functools
import importlib
import itertools
from typing import Any

from .. import guard, stacks, startup, steps, window
from ..activity import Activity
from ..adapter import Adapter, Doing
from ..faults import shielded
from ..wrappers import watched


def start(native: Any) -> None:
    """`native` is `torch_xla._XLAC`, just after the first `sync`."""
    profiler = native.profiler
    is_recording = functools.partial(profiler.TraceMe.is_enabled, 1)
    parts: startup.Parts = {
        "window": lambda: window.install(profiler, is_recording),
        "steps": lambda: _watch_steps(native),
        "guard": lambda: guard.install(profiler, "TslProfilerSessionWrapper", is_recording),
        "stacks": lambda: stacks.install(lambda *_: _activity(native)),
    }

    def doing(*_: object) -> Doing:
        """No run can be seen to end, so a wait for the devices cannot be told from the rank's own work."""
        return "computing"

    rank, size = native._xla_get_process_index(), native._xla_get_num_processes()
    startup.start(Adapter(doing, is_recording=is_recording), profiler, parts, rank, size)


def _watch_steps(native: Any) -> None:
    steps.follow_markers(importlib.import_module("torch_xla.debug.profiler").StepTrace)
    syncs = itertools.count(1)
    synced = shielded(lambda *_, **__: steps.loop.stepped(syncs, next(syncs), None), steps.FAILURE)
    native._xla_step_marker = watched(native._xla_step_marker, after=synced)


def _activity(native: Any) -> Activity:
    """Any operation on a lazy tensor may wait for another rank. But a compilation is counted at both ends."""
    begun, (ended, *_) = (
        native._xla_counter_value("UncachedCompile"),
        native._xla_metric_data("CompileTime") or [0],
    )
    return "compiling" if (begun or 0) > ended else "unknown"
