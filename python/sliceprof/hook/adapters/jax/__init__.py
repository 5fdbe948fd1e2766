"""The hook's parts for JAX. A step is a `StepTraceAnnotation`, or else a run of the main program."""

import sys
from collections.abc import Sequence
from types import FrameType
from typing import Any

from ... import guard, looks, server, stacks, startup, steps, window
from ...activity import activity
from ...adapter import Adapter, Doing
from ...faults import excuse
from ...frames import Frame
from . import dispatches, pathways
from .outputs import has_ended
from .programs import Programs

loop, programs = steps.loop, Programs()

# What the job calls to run a program, and to fetch a result.
_RUNS = ("/pjit.py", "/stages.py", "/pxla.py", "/pmap.py", "/traceback_util.py", "/profiler.py")
_FETCHES = ("_value", "block_until_ready", "__array__", "effects_barrier")


def start(bridge: Any) -> None:
    profiler = server.jax_profiler()
    server.immunize(profiler)
    is_recording = getattr(getattr(profiler, "TraceMe", None), "is_enabled", bool)
    parts: startup.Parts = {
        # Its tick must come before any that gives up the GIL.
        "window": lambda: window.install(profiler, profiler.TraceMe.is_enabled),
        "steps": _watch_steps,
        "guard": lambda: guard.install(profiler, "ProfilerSession", profiler.TraceMe.is_enabled),
        "stacks": stacks.install,
    }
    # JAX's own `process_index` would call `get_backend`, which is still on the stack and refuses that.
    backend = bridge._default_backend
    rank, size = backend.process_index(), 1 + max(device.process_index for device in backend.devices())
    slice_index = getattr(backend.local_devices()[0], "slice_index", None)
    adapter = Adapter(_doing, has_ended, is_recording, lambda: _device_memory(bridge._default_backend))
    platform = backend.platform
    if pathways.is_used():
        platform, parts["pathways"] = "pathways", lambda: pathways.install(backend.device_count())
    startup.start(adapter, profiler, parts, rank, size, slice_index, platform)


def _watch_steps() -> None:
    steps.follow_markers(sys.modules["jax._src.profiler"].StepTraceAnnotation)
    dispatches.watch(_dispatched)
    dispatches.release_when_asked(_release)


def _release(is_all: bool) -> None:
    if looks.looker:
        looks.looker.completions.release(is_all)


def _dispatched(function: Any, args: Any, kwargs: Any, output: Any) -> None:
    """jaxlib calls this after each call of a jitted function."""
    try:
        program = programs.count(function, args, output)
        if program is programs.main:
            loop.stepped(program, program.runs - 1, program.witnesses.pick(output), program)
        elif program.is_op:
            loop.touched()
        else:
            loop.dispatched(program.witnesses.pick(output), program)
    except BaseException as error:
        if not excuse(error, steps.FAILURE):
            raise


def _doing(top: FrameType, frames: Sequence[Frame]) -> Doing:
    found = activity(top, frames)
    if found == "compiling":
        return "compiling"
    in_jax = [frame for frame in frames if frame.is_jax]
    completions = looks.looker.completions if looks.looker else None
    # With a run that may still be going, a fetch or a call into NumPy may be the wait for it.
    may_be_running = completions is not None and (completions.is_blind or completions.running is not None)
    if found in ("outside_jax", "waiting_on_thread"):
        return "own"
    if found == "native" and not may_be_running:
        return "own"
    if may_be_running or (found == "waiting_on_jax" and all(frame.file.endswith(_RUNS) for frame in in_jax)):
        # On a CPU, XLA runs a program that looks cheap on the caller's thread.
        return "computing"
    is_wait = any(frame.function in _FETCHES or "/multihost_utils" in frame.file for frame in in_jax)
    return "own" if found == "waiting_on_jax" and not is_wait else "waiting"


def _device_memory(backend: Any) -> tuple[int, int] | None:
    # Under Pathways the question would go to every worker.
    if getattr(backend, "platform", None) not in ("tpu", "gpu") or "pathwaysutils" in sys.modules:
        return None
    known = [stats for device in backend.local_devices() if (stats := device.memory_stats())]
    levels = [(stats["bytes_in_use"], stats["bytes_limit"]) for stats in known if "bytes_limit" in stats]
    return max(((used, max(limit - used, 0)) for used, limit in levels), default=None)
