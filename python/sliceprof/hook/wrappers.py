"""Watches calls of the job's. Arguments, results and exceptions pass through unchanged."""

from __future__ import annotations

import sys

from .faults import hide_hook

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any


def watched(
    original: Callable[..., Any],
    before: Callable[..., object] | None = None,
    after: Callable[..., object] | None = None,
) -> Callable[..., Any]:
    """`before` gets the call's arguments, and `after` its result and then those.

    An exception leaves no frame of the hook's in its traceback. `before` and `after` must raise none of
    their own.
    """

    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            if before:
                before(*args, **kwargs)
            result = original(*args, **kwargs)
            if after:
                after(result, *args, **kwargs)
            return result
        except BaseException as error:
            hide_hook(error)
            raise

    return named_after(original, call)


def named_after(original: Callable[..., Any], wrapper: Callable[..., Any]) -> Callable[..., Any]:
    # Python's start has not loaded functools, and every process of the job would pay for it.
    for name in ("__module__", "__name__", "__qualname__", "__doc__"):
        if isinstance(value := getattr(original, name, None), str):
            setattr(wrapper, name, value)
    vars(wrapper)["__wrapped__"] = original
    return wrapper


class WatchedBuiltin:
    """Stands for a built-in function. Like that, it does not bind to an instance, and pickles by name."""

    def __init__(self, builtin: Any) -> None:
        self.builtin = builtin
        self.before: Callable[..., object] | None = None
        self.__module__, self.__doc__ = builtin.__module__, builtin.__doc__

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            if self.before:
                self.before(*args, **kwargs)
            return self.builtin(*args, **kwargs)
        except BaseException as error:
            hide_hook(error)
            raise

    def __getattr__(self, name: str) -> Any:
        return getattr(self.builtin, name)

    def __reduce__(self) -> Any:
        return self.builtin.__reduce__()

    def __repr__(self) -> str:
        return repr(self.builtin)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return type(self.builtin)


sys_exit, os_exit = WatchedBuiltin(sys.exit), WatchedBuiltin(sys.modules["posix"]._exit)


def watch_exits() -> None:
    """Call before the job's first line, so that it never holds both a function and its stand-in."""
    for module, stand_in in (("sys", sys_exit), ("os", os_exit), ("posix", os_exit)):
        setattr(sys.modules[module], stand_in.__name__, stand_in)
