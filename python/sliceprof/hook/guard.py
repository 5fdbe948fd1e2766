"""Keeps the job's own `jax.profiler.start_trace`, and its exit, from clashing with a capture.

A process has one profiler. A trace that begins while a capture has it seems to work, and raises when it is
stopped. The job comes first: the agent ends whatever capture it serves, and admits none meanwhile.
"""

import atexit
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from . import link
from .faults import say_once
from .wrappers import watched

EXPORT_TIMEOUT_SECS = 30.0
AGENT_ANSWER_SECS = 1.0
FOREIGN_TIMEOUT_SECS = 5.0
POLL_SECS = 0.01
# A capture keeps the profiler while it exports, and of a foreign one nothing shows that.
EXPORT_SECS = 0.3
CLASH = "Another profiling session active"

_answered, _free = threading.Event(), threading.Event()
# The ids of the job's sessions that have not been stopped.
_open: set[int] = set()


def install(profiler: Any, session_class: str, is_recording: Callable[[], bool]) -> None:
    real = getattr(profiler, session_class)

    class ProfilerSession:
        @watched
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            # Within the job's own trace there is no capture to wait for, and a clash is the job's to meet.
            self._is_nested = bool(_open) or threading.get_ident() in link.threads
            _open.add(id(self))
            if not self._is_nested:
                end_capture()
                _outwait_foreign_capture(is_recording)
            self._session = real(*args, **kwargs)

        def __getattr__(self, name: str) -> Any:
            found = getattr(self.__dict__.get("_session"), name)
            if not name.startswith("stop"):
                return found

            def stop(*args: Any, **kwargs: Any) -> Any:
                try:
                    return found(*args, **kwargs)
                except Exception as error:
                    if self._is_nested or CLASH not in str(error):
                        raise
                    say_once("clash", "the job's own trace is empty, because a capture had the profiler")
                    return _empty_trace(name)
                finally:
                    _close(self)

            return watched(stop)

        # By the time that the interpreter frees an open session, this module's names may be gone.
        def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
            if not is_finalizing():
                self.__dict__.pop("_session", None)
                _close(self)

    setattr(profiler, session_class, ProfilerSession)
    follow_agent()


def follow_agent() -> None:
    link.on_ask("profiler", _note_answer)
    # A tracer that runs on into the interpreter's end aborts it. Ended early, the capture keeps its trace.
    atexit.register(end_capture)


def _close(session: object) -> None:
    if id(session) in _open:
        _open.discard(id(session))
        if not _open:
            allow_captures()


def allow_captures() -> None:
    link.notify("tracing", {"is_on": False})


def _note_answer(request: link.Message) -> None:
    _answered.set()
    if request["is_free"]:
        _free.set()


def end_capture() -> None:
    _answered.clear()
    _free.clear()
    if link.notify("tracing", {"is_on": True}) and _answered.wait(AGENT_ANSWER_SECS):
        _free.wait(EXPORT_TIMEOUT_SECS)


def _outwait_foreign_capture(is_recording: Callable[[], bool]) -> None:
    """One through a server of the job's own, which the agent cannot end."""
    if is_recording():
        deadline = time.monotonic() + FOREIGN_TIMEOUT_SECS
        while is_recording() and time.monotonic() < deadline:
            time.sleep(POLL_SECS)
        time.sleep(EXPORT_SECS)


def _empty_trace(method: str) -> Any:
    if method == "stop_and_get_profile_data":
        return sys.modules["jax.profiler"].ProfileData.from_serialized_xspace(b"")
    return b"" if method == "stop" else None
