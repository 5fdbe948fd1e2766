"""Keeps the hook's file descriptors out of the job's way.

A job may close every low descriptor, and then expects the next file that it opens to be its alone.
"""

import contextlib
import fcntl
import os
from collections.abc import Iterator

from .native import resource

# `select` takes no descriptor from 1024 on.
FLOOR = 512
# src/commands/run/folder.rs lays it out. By now the job may have cleared its environment.
_RUN_FOLDER = os.path.normpath(os.path.join(__file__, "../../.."))


@contextlib.contextmanager
def placed_high() -> Iterator[None]:
    """Whatever the block opens gets a high number. The kernel gives out the lowest, so this holds those."""
    floor = min(FLOOR, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2)
    held = [os.open(os.devnull, os.O_PATH)]
    try:
        # Each growth of the table waits for a grace period, so grow it once.
        os.close(fcntl.fcntl(held[0], fcntl.F_DUPFD_CLOEXEC, floor))
        while held[-1] < floor:
            held.append(os.dup(held[0]))
        yield
    finally:
        for descriptor in held:
            os.close(descriptor)


@contextlib.contextmanager
def in_run_folder(name: str) -> Iterator[str]:
    """A path that is short enough for a socket, however deep the folder of this `run` lies."""
    folder = os.open(_RUN_FOLDER, os.O_PATH)
    try:
        yield f"/proc/self/fd/{folder}/{name}"
    finally:
        os.close(folder)


def now_open() -> set[int]:
    return set(map(int, os.listdir("/proc/self/fd")))
