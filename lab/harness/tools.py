"""Finds the programs that are not ours."""

import os
import shutil
import sys
from pathlib import Path

CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"))
LAB_TOOLS = Path(os.environ.get("LAB_TOOLS", CACHE / "sliceprof-lab/tools"))


class MissingToolError(Exception):
    """Skips a test, or under CI fails it."""


def need(program: str) -> str:
    places = [str(Path(sys.executable).parent), str(LAB_TOOLS / "bin"), os.environ["PATH"], "/usr/sbin"]
    if found := shutil.which(program, path=os.pathsep.join(places)):
        return found
    raise MissingToolError(f"{program} is not installed; lab/cluster/tools installs it")
