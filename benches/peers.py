"""Installs the tools that sliceprof is set against, and runs them."""

import json
import math
import sys
import sysconfig
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from harness import Lab
from harness.lab import Arg
from harness.tools import installed_once
from harness.torch_versions import NEWEST, python_with_torch
from measure import timed

# A peer's script sets `answer`. It works `with clock():`, which leaves out Python's start and the imports.
AROUND_SCRIPT = """
import contextlib, json, sys, time
@contextlib.contextmanager
def clock():
    global seconds
    began = time.monotonic()
    yield
    seconds = time.monotonic() - began
answer = None
{}
print(json.dumps([seconds, answer]))
"""


class Result(NamedTuple):
    seconds: float
    peak_mib: float
    answer: Any


def environment(
    name: str, packages: Sequence[str], bare: Sequence[str] = (), with_torch: bool = False
) -> Path:
    """The `bin` of an environment with `packages` and what they need, and with the `bare` ones alone."""

    def commands(folder: Path) -> list[list[object]]:
        pip: list[object] = [folder / "bin/pip", "install", "--quiet"]
        steps: list[list[object]] = [[sys.executable, "-m", "venv", folder], [*pip, *packages]]
        return [*steps, [*pip, "--no-deps", *bare]] if bare else steps

    # Other pins make another environment.
    folder = installed_once(f"{name}-{zlib.crc32(' '.join([*packages, *bare]).encode()):08x}", commands)
    if with_torch:
        torch = site_packages(Path(python_with_torch(NEWEST)).parents[1])
        (site_packages(folder) / "torch.pth").write_text(f"{torch}\n")
    return folder / "bin"


def site_packages(venv: Path) -> Path:
    return Path(sysconfig.get_path("purelib", "venv", {"base": str(venv)}))


def run_script(lab: Lab, python: Arg, script: str, *args: Arg) -> Result:
    run = timed(lab.spawn("peer", python, "-c", AROUND_SCRIPT.format(script), *args), watch_memory=True)
    seconds, answer = json.loads(run.outcome.stdout.splitlines()[-1])
    return Result(seconds, run.peak_mib, answer)


def is_same_op(ours: Any, count: float, microseconds: float) -> bool:
    """Holds one of a report's `top_ops` against a peer's figures. Each tool has its own way to name an op."""
    return ours["occurrences"] == count and math.isclose(ours["self_time_us"], microseconds, rel_tol=1e-3)
