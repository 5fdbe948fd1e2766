"""Keeps the job's own `jax.profiler.start_trace` from clashing with a capture.

A process has one profiler. A trace that begins while a capture has it seems to work, and raises when it is
stopped. The job comes first: the agent ends its capture early. A direct capture can only be waited for.
"""

import atexit
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from . import link, say_once

AGENT_TIMEOUT_SECS = 30.0
AGENT_ANSWER_SECS = 1.0
DIRECT_TIMEOUT_SECS = 5.0
POLL_SECS = 0.01
# A direct capture keeps the profiler while it exports, and nothing shows that.
EXPORT_SECS = 0.3
CLASH = "Another profiling session active"

_answered, _free = threading.Event(), threading.Event()


def install(profiler: Any, session_class: str, is_recording: Callable[[], bool]) -> None:
    real = getattr(profiler, session_class)

    class ProfilerSession:
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            self._has_ended = False
            try:
                _wait_for_profiler(is_recording)
            except Exception as error:
                say_once("guard", f"the hook cannot guard the job's own trace ({error!r}); the job runs on")
            self._session = real(*args, **kwargs)

        def __getattr__(self, name: str) -> Any:
            found = getattr(self.__dict__.get("_session"), name)
            if not name.startswith("stop"):
                return found

            def stop(*args: Any, **kwargs: Any) -> Any:
                try:
                    return found(*args, **kwargs)
                except Exception as error:
                    if CLASH not in str(error):
                        raise
                    say_once(
                        "clash", "the job's own trace is empty, because a direct capture had the profiler"
                    )
                    return _empty_trace(name)
                finally:
                    self._end()

            return stop

        def _end(self) -> None:
            if not self._has_ended:
                self._has_ended = True
                link.notify("tracing", {"is_on": False})

        __del__ = _end

    setattr(profiler, session_class, ProfilerSession)
    link.on_ask("profiler", _note_answer)
    # The server's end waits for a capture's window. Ended early, the capture also keeps its trace.
    atexit.register(_end_capture)


def _note_answer(request: link.Message) -> None:
    _answered.set()
    if request["is_free"]:
        _free.set()


def _end_capture() -> None:
    _answered.clear()
    _free.clear()
    if link.notify("tracing", {"is_on": True}) and _answered.wait(AGENT_ANSWER_SECS):
        _free.wait(AGENT_TIMEOUT_SECS)


def _wait_for_profiler(is_recording: Callable[[], bool]) -> None:
    _end_capture()
    if is_recording():
        deadline = time.monotonic() + DIRECT_TIMEOUT_SECS
        while is_recording() and time.monotonic() < deadline:
            time.sleep(POLL_SECS)
        time.sleep(EXPORT_SECS)


def _empty_trace(method: str) -> Any:
    if method == "stop_and_get_profile_data":
        return sys.modules["jax.profiler"].ProfileData.from_serialized_xspace(b"")
    return b"" if method == "stop" else None
