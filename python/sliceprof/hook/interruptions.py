"""Garbage collections and compilations, as events on the job's own threads, where this code runs."""

import contextlib
import gc
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from .faults import shielded
from .wrappers import watched

FAILURE = "cannot add its events to a trace"


@contextlib.contextmanager
def garbage_collections(begin: Callable[..., Any]) -> Iterator[None]:
    running: list[Any] = []

    def note(phase: str, info: dict[str, int]) -> None:
        # The youngest generation is collected thousands of times a second, in microseconds.
        if not info["generation"]:
            return
        if phase == "start":
            running.append(begin("garbage collection", generation=info["generation"]))
        elif running:
            running.pop().__exit__(None, None, None)

    on_collection = shielded(note, FAILURE)
    gc.callbacks.append(on_collection)
    try:
        yield
    finally:
        with contextlib.suppress(ValueError):
            gc.callbacks.remove(on_collection)


@contextlib.contextmanager
def compilations(begin: Callable[..., Any]) -> Iterator[None]:
    """JAX times tracing, lowering and compiling with one context manager, and tells it the function."""
    dispatch: Any = sys.modules.get("jax._src.dispatch")
    timer: Any = getattr(dispatch, "log_elapsed_time", None)
    if timer is None:
        yield
        return
    # Each compiling thread's outermost stage, and its event. Tracing a function also traces those it calls.
    compiling: dict[int, tuple[object, Any]] = {}

    def begin_event(_: object, stage: Any) -> None:
        if threading.get_ident() not in compiling and isinstance(stage.name, str):
            compiling[threading.get_ident()] = (stage, begin(f"compilation of {function_name(stage.name)}"))

    def end_event(stage: Any, *_: object) -> None:
        if compiling.get(threading.get_ident(), [None])[0] is stage:
            compiling.pop(threading.get_ident())[1].__exit__(None, None, None)

    class Stage:
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            self.timer, self.name = timer(*args, **kwargs), kwargs.get("fun_name")

        __enter__ = watched(lambda self: self.timer.__enter__(), after=shielded(begin_event, FAILURE))
        __exit__ = watched(lambda self, *error: self.timer.__exit__(*error), shielded(end_event, FAILURE))

    dispatch.log_elapsed_time = Stage
    try:
        yield
    finally:
        if dispatch.log_elapsed_time is Stage:
            dispatch.log_elapsed_time = timer


def function_name(name: str) -> str:
    """JAX calls a function `f` while it traces it, and `jit(f)` or `jit(f)/jit(main)` afterwards."""
    _, wrapped, rest = name.partition("(")
    return rest.partition(")")[0].rpartition("(")[2] if wrapped else name
