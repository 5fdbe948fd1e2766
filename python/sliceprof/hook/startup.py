"""Starts the hook's parts, in a process whose JAX backend has just come up."""

import importlib
import os
import sys
from typing import Any

from . import link, say_once, server

# Modules with an `install()`. One that fails leaves the others working.
PARTS = (
    # Its tick must come before any that gives up the GIL.
    "window",
    "steps",
    "guard",
    "exits",
    "stacks",
    "pauses",
)


def start(bridge: Any) -> None:
    # JAX's own `process_index` would call `get_backend`, which is still on the stack and refuses that.
    backend = bridge._default_backend
    rank, size = backend.process_index(), 1 + max(device.process_index for device in backend.devices())
    is_helper = size == 1 and _looks_like_a_helper()
    hello = {
        "pid": os.getpid(),
        "rank": rank,
        "size": size,
        "slice": getattr(backend.local_devices()[0], "slice_index", None),
        "is_helper": is_helper,
        "port": server.install(is_wanted=not is_helper),
    }
    failures = []
    for part in PARTS:
        try:
            importlib.import_module(f".{part}", __package__).install()
        except Exception as error:
            failures.append(f"{part} ({error!r})")
    if failures:
        say_once("start", f"with this JAX the hook lacks {', '.join(failures)}; the job runs on")
    link.start(os.path.join(os.environ["SLICEPROF_HOOK_DIR"], "agent.sock"), hello)


def _looks_like_a_helper() -> bool:
    """A data loader or a script's one-liner. If it is the job after all, the agent asks it to serve."""
    if os.environ.get("SLICEPROF_HOOK_PID") == str(os.getpid()) and "SLICEPROF_RUN" not in os.environ:
        return False
    multiprocessing = sys.modules.get("multiprocessing")
    is_worker = multiprocessing is not None and multiprocessing.parent_process() is not None
    return is_worker or sys.argv[:1] == ["-c"] or "--multiprocessing-fork" in sys.orig_argv
