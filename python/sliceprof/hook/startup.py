"""Starts the hook's parts, in a process whose backend has just come up."""

import os
import sys
from collections.abc import Callable
from typing import Any

from . import exits, guard, link, pauses, server, stacks, steps, window
from .faults import is_own, say_once

Parts = dict[str, Callable[[], None]]


def start_jax(bridge: Any) -> None:
    profiler = server.jax_profiler()
    server.immunize(profiler)
    parts: Parts = {
        # Its tick must come before any that gives up the GIL.
        "window": lambda: window.install(profiler, profiler.TraceMe.is_enabled),
        "steps": steps.install,
        "guard": lambda: guard.install(profiler, "ProfilerSession", profiler.TraceMe.is_enabled),
        "stacks": stacks.install,
        "pauses": pauses.install,
    }
    # JAX's own `process_index` would call `get_backend`, which is still on the stack and refuses that.
    backend = bridge._default_backend
    rank, size = backend.process_index(), 1 + max(device.process_index for device in backend.devices())
    slice_index = getattr(backend.local_devices()[0], "slice_index", None)
    start(profiler, parts, rank, size, slice_index, backend.platform)


def start(
    profiler: Any, parts: Parts, rank: int, size: int, slice_index: int | None = None, platform: str = ""
) -> None:
    """A part that fails leaves the others working."""
    is_helper = size == 1 and _looks_like_a_helper()
    hello = {
        "pid": os.getpid(),
        "rank": rank,
        "size": size,
        "slice": slice_index,
        "is_helper": is_helper,
        "platform": platform,
    }
    server.install(profiler)
    failures = []
    for name, install in (parts | {"exits": exits.install}).items():
        try:
            install()
        except Exception as error:
            if not is_own(error):
                raise
            failures.append(f"{name} ({error!r})")
    if failures:
        say_once("start", f"with this release the hook lacks {', '.join(failures)}; the job runs on")
    if link.start(hello) and not is_helper:
        server.wait_until_served()


def _looks_like_a_helper() -> bool:
    """A data loader or a script's one-liner. If it is the job after all, the agent asks it to serve."""
    if os.environ.get("SLICEPROF_HOOK_PID") == str(os.getpid()) and not os.environ.get("SLICEPROF_RUN"):
        return False
    multiprocessing = sys.modules.get("multiprocessing")
    is_worker = multiprocessing is not None and multiprocessing.parent_process() is not None
    return is_worker or sys.argv[:1] == ["-c"] or "--multiprocessing-fork" in sys.orig_argv
