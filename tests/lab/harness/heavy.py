"""Finds what tests/heavy/run has installed."""

import os
from pathlib import Path

from harness.tools import TOOLS, MissingToolError


def installed(pattern: str) -> Path:
    folder = Path(os.environ.get("SLICEPROF_HEAVY_DIR", TOOLS / "heavy"))
    if found := next(folder.glob(pattern), None):
        return found
    raise MissingToolError(f"there is no {folder / pattern}; tests/heavy/run installs it")
