"""Other releases of JAX than the one in requirements-demo.txt, installed when first asked for.

`python -m harness.jax_versions` installs those that the tests use.
"""

import fcntl
import importlib.metadata
import shutil
import subprocess
import sys
from pathlib import Path

from harness.tools import CACHE, MissingToolError, need

INSTALLED = importlib.metadata.version("jax")
NEWEST = "0.12.1"
# The newest JAX needs a newer Python than the project does.
PYTHON_FOR_NEWEST = "3.13"
TESTED = ("0.4.30", "0.5.3", "0.6.2", "0.8.3", INSTALLED, NEWEST)
TESTED_UNDER_RUN = ("0.4.38", "0.8.3", INSTALLED, NEWEST)


def python_with_jax(version: str) -> tuple[str, list[Path]]:
    """An interpreter, and what to put on its PYTHONPATH."""
    if version == INSTALLED:
        return sys.executable, []
    folder = CACHE / f"sliceprof-lab/jax/{version}-{sys.implementation.cache_tag}"
    folder.parent.mkdir(parents=True, exist_ok=True)
    with open(f"{folder}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / ".installed").exists():
            shutil.rmtree(folder, ignore_errors=True)
            _install(version, folder)
            (folder / ".installed").touch()
    return (str(folder / "bin/python"), []) if version == NEWEST else (sys.executable, [folder])


def _install(version: str, folder: Path) -> None:
    pip = ["-m", "pip", "install", "--quiet", f"jax=={version}", f"jaxlib=={version}"]
    commands = [[sys.executable, *pip, "--no-deps", "--target", str(folder)]]
    if version == NEWEST:
        create = [need("micromamba"), "create", "--quiet", "--yes", "--prefix", str(folder)]
        create += ["--override-channels", "--channel", "conda-forge", f"python={PYTHON_FOR_NEWEST}", "pip"]
        commands = [create, [str(folder / "bin/python"), *pip]]
    for command in commands:
        if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
            raise MissingToolError(f"cannot install JAX {version}: {done.stderr[-1000:]}")


if __name__ == "__main__":
    for tested in {*TESTED, *TESTED_UNDER_RUN}:
        python_with_jax(tested)
