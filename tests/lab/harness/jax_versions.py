"""Other releases of JAX than the one in requirements-demo.txt, installed when first asked for.

`python -m harness.jax_versions` installs those that the tests use.
"""

import importlib.metadata
import sys
from functools import partial
from pathlib import Path

from harness.tools import TOOLS, installed_once, need

INSTALLED = importlib.metadata.version("jax")
NEWEST = "0.12.2"
# The newest JAX needs a newer Python than the project does.
PYTHON_FOR_NEWEST = "3.13"
TESTED = ("0.4.30", "0.5.3", "0.6.2", "0.8.3", INSTALLED, NEWEST)
TESTED_UNDER_RUN = ("0.4.38", "0.8.3", INSTALLED, NEWEST)


def python_with_jax(version: str) -> tuple[str, list[Path]]:
    """An interpreter, and what to put on its PYTHONPATH."""
    if version == INSTALLED:
        return sys.executable, []
    folder = installed_once(f"jax-{version}-{sys.implementation.cache_tag}", partial(_commands, version))
    return (str(folder / "bin/python"), []) if version == NEWEST else (sys.executable, [folder])


def _commands(version: str, folder: Path) -> list[list[object]]:
    pip = ["-m", "pip", "install", "--quiet", f"jax=={version}", f"jaxlib=={version}"]
    if version != NEWEST:
        return [[sys.executable, *pip, "--no-deps", "--target", folder]]
    create = [
        need("micromamba"),
        "create",
        "--quiet",
        "--yes",
        "--root-prefix",
        TOOLS / "mamba",
        "--prefix",
        folder,
    ]
    create += ["--override-channels", "--channel", "conda-forge", f"python={PYTHON_FOR_NEWEST}", "pip"]
    return [create, [folder / "bin/python", *pip]]


if __name__ == "__main__":
    for tested in {*TESTED, *TESTED_UNDER_RUN}:
        python_with_jax(tested)
