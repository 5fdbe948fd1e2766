"""Finds what tests/heavy/run has installed."""

import os
from pathlib import Path

from harness.tools import CACHE, MissingToolError


def installed(pattern: str) -> Path:
    folder = Path(os.environ.get("SLICEPROF_HEAVY_DIR", CACHE / "sliceprof-lab/heavy"))
    if found := next(folder.glob(pattern), None):
        return found
    raise MissingToolError(f"there is no {folder / pattern}; tests/heavy/run installs it")
