"""Tells the agent how the program ends. A process that goes without a word was killed, or crashed."""

import atexit
import contextlib
import functools
import os
import sys
import threading
from typing import Any

from . import link
from .steps import loop

MAX_ERROR_CHARS = 200

# The argument of the last `sys.exit`, and the loop's last activity then. The job may catch the exception.
_requested: tuple[object, int] | None = None
_has_told = False


def install() -> None:
    exit_now, raise_exit = os._exit, sys.exit

    @functools.wraps(exit_now)
    def _exit(status: int) -> Any:
        _tell(_failure(status))
        exit_now(status)

    @functools.wraps(raise_exit)
    def exit(status: Any = None, /) -> Any:
        global _requested
        if threading.current_thread() is threading.main_thread():
            _requested = (status, loop.active_ns)
        raise_exit(status)

    # So that pickle finds it under its name.
    _exit.__module__ = "os"
    os._exit, sys.exit = _exit, exit
    # Handlers run last to first, so this precedes JAX's own, which waits for the other ranks.
    atexit.register(_at_exit)
    link.on_tick("exit", _check_main_thread)


def _check_main_thread() -> None:
    """Other threads, and the job's own exit handlers, may take long after the program's last line."""
    main = threading.main_thread()
    if loop.thread == main.ident and not main.is_alive():
        _at_exit()


def _at_exit() -> None:
    if (error := getattr(sys, "last_value", None)) is not None:
        _tell(f"raised {type(error).__name__}")
    else:
        _tell(_failure(_requested[0]) if _requested and _requested[1] == loop.active_ns else None)


def _failure(status: object) -> str | None:
    if status is None or (isinstance(status, int) and status == 0):
        return None
    return f"exited with status {int(status) if isinstance(status, int) else 1}"


def _tell(error: str | None) -> None:
    global _has_told
    with contextlib.suppress(Exception):
        if not _has_told:
            _has_told = True
            link.notify("progress", loop.report(is_last=True) or {})
            link.notify("exit", {"error": error and error[:MAX_ERROR_CHARS]})
