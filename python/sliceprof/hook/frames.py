"""Reads the stacks of other threads."""

from __future__ import annotations

import contextlib
import gc
import os
import sys
import threading
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import NamedTuple

from .faults import is_ours

_STANDARD_LIBRARY = (os.path.dirname(os.__file__) + os.sep, "<frozen ")

_walking = threading.Lock()
_thresholds: list[int] = []


class Frame(NamedTuple):
    function: str
    file: str
    line: int

    @property
    def is_jax(self) -> bool:
        return "/jax/_src/" in self.file or "/jax/experimental/" in self.file or "/jaxlib/" in self.file

    @property
    def package(self) -> str:
        """The installed package that it belongs to, if any."""
        if "/site-packages/" not in self.file and "/dist-packages/" not in self.file:
            return ""
        return self.file.rpartition("-packages/")[2].partition("/")[0].removesuffix(".py")

    @property
    def is_launcher(self) -> bool:
        return self.function == "<module>" and not self.file.endswith(".py")

    @property
    def is_standard(self) -> bool:
        return self.file.startswith(_STANDARD_LIBRARY) and not self.package


@contextlib.contextmanager
def current_frames() -> Iterator[dict[int, FrameType]]:
    """Each thread's innermost frame. Keep none beyond the block: a frame holds its variables alive."""
    # Without the GIL, reading another thread's frame can crash the process.
    if not getattr(sys, "_is_gil_enabled", lambda: True)():
        yield {}
    elif sys.version_info[:2] != (3, 11):
        yield sys._current_frames()
    else:
        # Here a frame object is made when first asked for, which can start a collection. One inside
        # _current_frames can deadlock (python/cpython#106883), and one in a walk lets the other thread run.
        with _walking:
            _thresholds.append(gc.get_threshold()[0])
            gc.set_threshold(0)
            try:
                yield sys._current_frames()
            finally:
                _resume_collections()


def _resume_collections() -> None:
    """Unlike `gc.disable`, a threshold shows whether the job has changed it meanwhile."""
    if _thresholds and gc.get_threshold()[0] == 0:
        gc.set_threshold(_thresholds[0])
    _thresholds.clear()


os.register_at_fork(after_in_child=_resume_collections)


def walk(frame: FrameType | None) -> list[Frame]:
    """Innermost first, without the hook's own frames."""
    frames = []
    while frame is not None:
        if not is_ours(frame):
            frames.append(Frame(frame.f_code.co_name, frame.f_code.co_filename, frame.f_lineno or 0))
        frame = frame.f_back
    return frames


def installed_job(frames: Sequence[Frame]) -> str:
    """If all of this code is installed, the job's package, which is the outermost."""
    packages = [frame.package for frame in _outside_jax_and_python(frames) if not frame.is_launcher]
    return packages[-1] if packages and all(packages) else ""


def place(frames: Sequence[Frame]) -> str:
    """The innermost frame of the job's own code, as `function (file.py:12)`."""
    candidates, package = _outside_jax_and_python(frames), installed_job(frames)
    own = [frame for frame in candidates if frame.package == package and not frame.is_launcher]
    for function, file, line in own or candidates or frames:
        return f"{function} ({os.path.basename(file)}:{line})"
    return "no Python code"


def _outside_jax_and_python(frames: Sequence[Frame]) -> list[Frame]:
    return [frame for frame in frames if not frame.is_jax and not frame.is_standard]
