"""Traces a Pathways job's workers through its client, when a capture asks. The job's own trace comes first.

agent/src/backend/pathways_hook.rs is the other end.
"""

import atexit
import os
import sys
import threading
from typing import Any

from ... import link
from ...wrappers import watched

EXPORT_TIMEOUT_SECS = 30.0

_stop, _idle = threading.Event(), threading.Event()
_result: link.Message = {"was_cut": False, "error": None}


def is_used() -> bool:
    """`pathwaysutils.initialize` replaces JAX's function only if the backend is Pathways."""
    start_trace = getattr(sys.modules.get("jax.profiler"), "start_trace", None)
    platforms = getattr(sys.modules["jax"].config, "jax_platforms", None) or ""
    return "proxy" in platforms or str(getattr(start_trace, "__module__", "")).startswith("pathwaysutils")


def install(devices: int) -> None:
    profiling: Any = sys.modules["pathwaysutils.profiling"]
    start_trace = profiling.start_trace

    def trace(request: link.Message) -> None:
        try:
            # It is a limit, and no job has more hosts than devices.
            start_trace(request["folder"], max_num_hosts=request["hosts"] or devices)
            _stop.wait(request["seconds"])
            profiling.stop_trace()
        except Exception as error:
            _result["error"] = repr(error)[:300]
        finally:
            _idle.set()

    def begin(request: link.Message) -> None:
        _result.update(was_cut=False, error=None)
        _stop.clear()
        _idle.clear()
        link.spawn(lambda: trace(request))

    _idle.set()
    profiling.start_trace = watched(start_trace, _give_way)
    atexit.register(_give_way)
    os.register_at_fork(after_in_child=_idle.set)
    link.on_ask("trace_workers", begin)
    link.on_ask("worker_trace", _state)


def _state(request: link.Message) -> link.Message:
    if request["stop"]:
        _stop.set()
    return {"is_running": not _idle.is_set(), **_result}


def _give_way(*_: Any, **__: Any) -> None:
    if not _idle.is_set():
        _result["was_cut"] = True
        _stop.set()
        _idle.wait(EXPORT_TIMEOUT_SECS)
