"""The trainers' packages and data, put in `.tools` when first asked for."""

import sys
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path

from harness.tools import TOOLS, installed_once, need
from harness.torch_versions import OLDEST, python_with_torch
from model_changes import ENVIRONMENT

GENERATE = Path(__file__).parent / "jobs/generate.py"
PIP = ["-m", "pip", "install", "--quiet", "--no-deps", "--requirement"]
LINK = (
    "import pathlib, site, sys; pathlib.Path(site.getsitepackages()[0], 'torch.pth').write_text(sys.argv[1])"
)


def python_for_jax() -> Path:
    return _installed("jax", _with_jax)


def python_for_torch() -> Path:
    return _installed("torch", _with_torch)


def data_for(trainer: str, python: Path) -> Path:
    def generate(folder: Path) -> list[list[object]]:
        offline = [f"{name}={value}" for name, value in ENVIRONMENT.items()]
        return [["mkdir", folder], ["env", *offline, python, "-P", GENERATE, trainer, folder]]

    return installed_once(f"trainers-data-{trainer}-{zlib.crc32(GENERATE.read_bytes()):08x}", generate)


def _installed(name: str, commands: Callable[[Path, Path], list[list[object]]]) -> Path:
    pins = Path(__file__).with_name(f"{name}.txt")
    folder = f"trainers-{name}-{zlib.crc32(pins.read_bytes()):08x}"
    return installed_once(folder, partial(commands, pins)) / "bin/python"


def _with_jax(pins: Path, folder: Path) -> list[list[object]]:
    """MaxText needs a newer Python than the project does."""
    create = [need("micromamba"), "create", "--quiet", "--yes", "--root-prefix", TOOLS / "mamba"]
    create += ["--prefix", folder, "--override-channels", "--channel", "conda-forge", "python=3.12", "pip"]
    return [[*create], [folder / "bin/python", *PIP, pins]]


def _with_torch(pins: Path, folder: Path) -> list[list[object]]:
    """The tests' PyTorch is linked, and so neither fetched twice nor changed.

    The newest would not do: transformers asks CUDA about its stream, and crashes in the stand-ins for that.
    """
    torch = next(Path(python_with_torch(OLDEST)).parents[1].glob("lib/*/site-packages"))
    python = folder / "bin/python"
    return [[sys.executable, "-m", "venv", folder], [python, *PIP, pins], [python, "-c", LINK, torch]]
