"""Keeps the hook's exceptions from the job, and lets the job's own pass.

A signal handler runs wherever the main thread happens to be, so its exception can come out of any line here.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from types import FrameType, TracebackType
    from typing import Any

_FOLDER = os.path.dirname(__file__) + os.sep
# All that the hook calls.
_LIBRARIES = {*sys.stdlib_module_names, "jax", "jaxlib", "torch", "torch_tpu", "torch_xla"}

_said: set[str] = set()


def say_once(kind: str, text: str) -> None:
    """Writes one line on stderr, the first time that this kind of fault occurs."""
    # With no stderr at its start, the job's first file has become descriptor 2.
    if kind not in _said and sys.__stderr__ is not None:
        _said.add(kind)
        with Suppress(OSError):
            # Unlike `sys.stderr`, this takes no lock that the job's thread could be holding.
            os.write(2, f"sliceprof: {' '.join(text.split())}\n".encode(errors="replace"))


class Suppress:
    """As `contextlib.suppress`, but only for the hook's own exceptions."""

    def __init__(self, kind: type[Exception]) -> None:
        self._kind = kind

    def __enter__(self) -> None:
        pass

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> bool:
        return isinstance(error, self._kind) and is_own(error)


def shielded(function: Callable[..., Any], failure: str) -> Callable[..., Any]:
    """`function`, for a thread of the job. If it has a fault, that gives `None` and a line on stderr."""

    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except BaseException as error:
            if not excuse(error, failure):
                raise

    return call


def excuse(error: BaseException, failure: str) -> bool:
    """Reports an exception of the hook's own. For one of the job's it gives False: raise that again."""
    if is_own(error):
        say_once(failure, f"the hook {failure} ({error!r}); the job runs on")
        return True
    hide_hook(error)
    return False


def is_own(error: BaseException) -> bool:
    """A signal handler's exception has passed through its frame. One that another thread set has no text."""
    if not isinstance(error, Exception) or not error.args:
        return False
    frames = [entry.tb_frame for entry in _entries(error) if not is_ours(entry.tb_frame)]
    modules = [type(error).__module__, *(frame.f_globals.get("__name__") for frame in frames)]
    return all(str(module).partition(".")[0] in _LIBRARIES for module in modules)


def is_ours(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(_FOLDER)


def hide_hook(error: BaseException) -> None:
    """Takes the hook's frames out of a traceback. From Python 3.11, a bare `raise` puts none back."""
    kept = None
    for entry in reversed(list(_entries(error))):
        if not is_ours(entry.tb_frame):
            entry.tb_next, kept = kept, entry
    # Assigning the attribute would fail on an exception that is a frozen dataclass.
    BaseException.with_traceback(error, kept)


def _entries(error: BaseException) -> Iterator[TracebackType]:
    entry = error.__traceback__
    while entry is not None:
        yield entry
        entry = entry.tb_next
