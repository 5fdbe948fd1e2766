"""Starts the hook's parts, in a process whose devices have just come up."""

import os
import sys
from collections.abc import Callable
from typing import Any

from . import exits, link, looks, rendezvous, server
from .adapter import Adapter
from .faults import is_own, say_once

Parts = dict[str, Callable[[], object]]


def joining(rank: int, size: int, waits_in: str | None) -> None:
    """The process is about to wait for the other ranks in that call, or has come through it."""
    exits.install()
    link.start({"notice": "joining", "rank": rank, "size": size, "waits_in": waits_in})


def start(
    adapter: Adapter,
    profiler: Any,
    parts: Parts,
    rank: int,
    size: int,
    slice_index: int | None = None,
    platform: str = "",
    has_kineto: bool = False,
) -> None:
    """`profiler` starts XLA's server, where there is one. A part that fails leaves the others working."""
    is_helper = size == 1 and _looks_like_a_helper()
    hello = {
        "pid": os.getpid(),
        "rank": rank,
        "size": size,
        "slice": slice_index,
        "is_helper": is_helper,
        "has_store": rendezvous.was_offered(),
        "platform": platform,
        "has_server": profiler is not None,
        "has_kineto": has_kineto,
    }
    server.install(profiler)
    failures = []
    for name, install in (parts | {"looks": lambda: looks.install(adapter), "exits": exits.install}).items():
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
