"""Tells the agent how the program ends. A process that goes without a word was killed, or crashed."""

import atexit
import sys
import threading
from typing import Any

from . import link
from .faults import shielded
from .steps import loop
from .wrappers import os_exit, sys_exit

MAX_ERROR_CHARS = 200
FAILURE = "cannot report the job's end"

# What the last `sys.exit` meant, and the loop's last activity then. The job may catch the exception.
_requested: tuple[str | None, int] | None = None
_has_told = False


def install() -> None:
    sys_exit.before = shielded(_note_request, FAILURE)
    os_exit.before = shielded(lambda *args, **kwargs: _tell(_failure(*args, *kwargs.values())), FAILURE)
    # Handlers run last to first, so this precedes JAX's own, which waits for the other ranks.
    atexit.register(shielded(_at_exit, FAILURE))
    link.on_tick("exit", _check_main_thread)


def _note_request(*args: Any, **_: Any) -> None:
    global _requested
    if threading.get_ident() == threading.main_thread().ident:
        _requested = (_failure(*args), loop.active_ns)


def _check_main_thread() -> None:
    """Other threads, and the job's own exit handlers, may take long after the program's last line."""
    # `is_alive` would take a lock that the main thread, as it ends, asserts to be free.
    if loop.thread == threading.main_thread().ident and vars(threading).get("_SHUTTING_DOWN"):
        _at_exit()


def _at_exit() -> None:
    if (error := getattr(sys, "last_value", None)) is not None:
        _tell(f"raised {type(error).__name__}")
    else:
        _tell(_requested[0] if _requested and _requested[1] == loop.active_ns else None)


def _failure(status: Any = None, *_: object) -> str | None:
    if status is None:
        return None
    number = int.__int__(status) if issubclass(type(status), int) else 1
    return f"exited with status {number}" if number else None


def _tell(error: str | None) -> None:
    global _has_told
    if not _has_told:
        _has_told = True
        link.notify("progress", loop.report(is_last=True) or {})
        link.notify("exit", {"error": error and error[:MAX_ERROR_CHARS]})
