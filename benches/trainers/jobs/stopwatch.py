"""The job's own timing: a line in a file as each part of its work begins and ends."""

import contextlib
import functools
import os
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from trainers.jobs.storage import rank


def timing_file(folder: Path, rank: int) -> Path:
    return folder / f"timing.{rank}"


def note(part: str, edge: str, at: float | None = None) -> None:
    os.write(_file(), f"{part} {edge} {at or time.time()}\n".encode())


@contextlib.contextmanager
def timed(part: str) -> Iterator[None]:
    note(part, "begins")
    yield
    note(part, "ends")


def on_jax_span(event: str, start_time: float, end_time: float, **_: object) -> None:
    """JAX reports each tracing, lowering and compilation."""
    if event.startswith("/jax/core/compile/") and threading.current_thread() is threading.main_thread():
        note("compilation", "begins", start_time)
        note("compilation", "ends", end_time)


@functools.cache
def _file() -> int:
    return os.open(timing_file(Path(), rank()), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
