"""Finds the programs that are not ours, and installs some of them in the checkout."""

import fcntl
import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

TOOLS = Path(__file__).resolve().parents[3] / ".tools"
LAB_TOOLS = Path(os.environ.get("LAB_TOOLS", TOOLS / "lab"))


class MissingToolError(Exception):
    """Skips a test, or under CI fails it."""


class CannotRunHereError(MissingToolError):
    """The machine lacks a right, a kernel feature or other people's data, so the test skips under CI too."""


def need(program: str) -> str:
    places = [Path(sys.executable).parent, LAB_TOOLS / "bin", TOOLS / "micromamba/bin", os.environ["PATH"]]
    if found := shutil.which(program, path=os.pathsep.join([*map(str, places), "/usr/sbin"])):
        return found
    raise MissingToolError(
        f"{program} is not installed; `scripts/test --install-system-packages` installs it"
    )


def need_root(what: str) -> None:
    if os.geteuid() != 0:
        raise CannotRunHereError(f"{what} need root")


def real_traces() -> Path:
    if "SLICEPROF_TRACES" not in os.environ:
        raise CannotRunHereError("SLICEPROF_TRACES names no folder of real TPU and GPU traces")
    return Path(os.environ["SLICEPROF_TRACES"])


def installed_once(name: str, commands: Callable[[Path], Sequence[Sequence[object]]]) -> Path:
    """A folder in `.tools`, filled by `commands` when it is first asked for."""
    folder = TOOLS / name
    TOOLS.mkdir(exist_ok=True)
    with open(f"{folder}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / ".installed").exists():
            shutil.rmtree(folder, ignore_errors=True)
            for command in commands(folder):
                done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
                if done.returncode:
                    raise MissingToolError(f"cannot install {name}: {done.stderr[-1000:]}")
            (folder / ".installed").touch()
    return folder
