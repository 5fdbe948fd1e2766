"""Stands for the file system under a trainer's data. The benchmark gives it faults through a file."""

import fcntl
import os
import time
from pathlib import Path


def rank() -> int:
    return int(os.environ.get("TRAINER_RANK") or os.environ["RANK"])


def fault_file(folder: Path, rank: int) -> Path:
    return folder / f"fault.{rank}"


def fetch(*kinds: str) -> None:
    """Does nothing, unless this rank has a fault of one of these kinds, or of any if none is given.

    Its name is none of the words from which sliceprof guesses a cause.
    """
    try:
        file = fault_file(Path(), rank()).open()
    except FileNotFoundError:
        return
    with file:
        kind, _, seconds = file.read().partition(" ")
        if kinds and kind not in kinds:
            return
        if kind == "slowdown":
            time.sleep(float(seconds))  # slowdown
        elif kind == "hang":
            fcntl.flock(file, fcntl.LOCK_SH)  # hang
        elif kind == "crash":
            raise OSError("the disk has failed")  # crash
