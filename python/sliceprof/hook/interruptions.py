"""Garbage collections and compilations, as events on the job's own threads, where this code runs."""

import contextlib
import gc
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any


@contextlib.contextmanager
def garbage_collections(begin: Callable[..., Any]) -> Iterator[None]:
    running: list[Any] = []

    def on_collection(phase: str, info: dict[str, int]) -> None:
        # The youngest generation is collected thousands of times a second, in microseconds.
        if not info["generation"]:
            return
        with contextlib.suppress(Exception):
            if phase == "start":
                running.append(begin("garbage collection", generation=info["generation"]))
            elif running:
                running.pop().__exit__(None, None, None)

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
    compiling: set[int] = set()

    class Stage:
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            self._timer, self._name = timer(*args, **kwargs), kwargs.get("fun_name")
            self._event: Any = None

        def __enter__(self) -> Any:
            entered = self._timer.__enter__()
            # Tracing a function also traces those that it calls.
            if threading.get_ident() not in compiling and isinstance(self._name, str):
                with contextlib.suppress(Exception):
                    self._event = begin(f"compilation of {function_name(self._name)}")
                    compiling.add(threading.get_ident())
            return entered

        def __exit__(self, *error: Any) -> Any:
            if self._event is not None:
                compiling.discard(threading.get_ident())
                with contextlib.suppress(Exception):
                    self._event.__exit__(None, None, None)
            return self._timer.__exit__(*error)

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
