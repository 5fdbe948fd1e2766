"""Two releases of PyTorch that run on a CPU, installed when first asked for, and jobs under torchrun.

`python -m harness.torch_versions` installs both.
"""

import contextlib
import re
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from harness.lab import Arg, free_port
from harness.product import Coordinator
from harness.run import NO_TRIGGER, run, wait_for_status
from harness.tools import TOOLS, installed_once, need

OLDEST, NEWEST = "2.8.0", "2.16.0"
TESTED = (OLDEST, NEWEST)
NEEDED_BY_NEWEST = ("filelock", "fsspec", "jinja2", "networkx", "numpy", "setuptools>=77", "sympy")
COMPILE_WHAT_IS_USED = """
import sys
sys.dont_write_bytecode = False
import torch._dynamo, torch._inductor.compile_fx
from torch.distributed import fsdp, optim, pipelining, run, tensor
torch.compile(torch.sin, backend="eager")(torch.ones(1))
"""


def python_with_torch(version: str) -> str:
    install = _from_pypi if version == NEWEST else _from_conda_forge
    return str(installed_once(f"torch-{version}", partial(install, version)) / "bin/python")


def line_of(script: Path, comment: str) -> str:
    """`function (file.py:12)`, for the line that ends with `comment`."""
    before = script.read_text().partition(f"# {comment}")[0]
    function, line = re.findall(r"def (\w+)", before)[-1], before.count("\n") + 1
    return f"{function} ({script.name}:{line})"


class Torchrun:
    """Two ranks of `script`, under one `sliceprof run`."""

    def __init__(
        self,
        coordinator: Coordinator,
        version: str,
        *script: Arg,
        restarts: int = 0,
        env: Mapping[str, str] | None = None,
    ) -> None:
        command: list[Arg] = [
            python_with_torch(version),
            "-m",
            "torch.distributed.run",
            "--nproc-per-node",
            2,
        ]
        command += ["--master-addr", "127.0.0.1", "--master-port", free_port(), "--max-restarts", restarts]
        # Before 2.9, the recorder is off by default.
        settings = {"GLOO_SOCKET_IFNAME": "lo", "TORCH_FR_BUFFER_SIZE": "2000", **(env or {})}
        self.process = run(
            coordinator.lab, *command, *script, coordinator=coordinator, flags=NO_TRIGGER, env=settings
        )
        self.coordinator, self.folder = coordinator, self.process.stem.parent
        # torchrun puts each rank in a session of its own, and so must end them itself.
        coordinator.lab.processes.remove(self.process)
        coordinator.lab.cleanups.insert(0, lambda _: self.stop())

    def stop(self) -> None:
        self.process.child.terminate()
        self.process.wait()

    def wait_for_status(self, condition: Callable[[Any], object], what: str) -> Any:
        return wait_for_status(self.coordinator, condition, what, seconds=300)

    def wait_for_pace(self) -> Any:
        def has_pace(now: Any) -> bool:
            return sum(bool(rank.get("step_time_ms")) and rank["step"] > 20 for rank in now["ranks"]) == 2

        return self.wait_for_status(has_pace, "both ranks to step")

    @contextlib.contextmanager
    def fault(self, name: str, rank: int) -> Iterator[None]:
        """As tests/lab/jobs/torch_loop.py reads them."""
        (file := self.folder / f"{name}.{rank}").touch()
        yield
        file.unlink(missing_ok=True)


def _from_conda_forge(version: str, folder: Path) -> list[list[object]]:
    create = [need("micromamba"), "create", "--quiet", "--yes", "--root-prefix", TOOLS / "mamba"]
    create += ["--prefix", folder, "--override-channels", "--channel", "conda-forge"]
    return [[*create, "python=3.11", f"pytorch={version}=cpu_generic*"]]


def _from_pypi(version: str, folder: Path) -> list[list[object]]:
    """conda-forge lags behind, and PyPI's wheel is linked to gigabytes of CUDA that a CPU never calls."""
    pip = [folder / "bin/python", "-m", "pip", "install", "--quiet", "--no-compile"]
    return [
        [sys.executable, "-m", "venv", folder],
        [*pip, *NEEDED_BY_NEWEST, "typing-extensions"],
        [*pip, "--no-deps", f"torch=={version}"],
        [sys.executable, "-m", "harness.torch_versions", folder],
        [folder / "bin/python", "-c", COMPILE_WHAT_IS_USED],
    ]


def _stub_cuda(libraries: Path) -> None:
    """Gives each missing library a stand-in, whose every function returns cudaErrorNoDevice."""
    read = ["readelf", "--dynamic", "--dyn-syms", "--version-info", "--wide"]
    listing = subprocess.check_output([*read, *libraries.glob("lib*.so")], text=True)
    versions = dict(re.findall(r"File: (\S+) +Cnt: 1\n.*Name: (\S+)", listing))
    wanted = set(re.findall(r" UND (\w+)(?:@(\S+))?", listing))
    defined = set(re.findall(r" \d+ (\w+)$", listing, re.MULTILINE))
    is_nvidias = re.compile(r"(_Z\w*?)?_*(cu|nccl|nv)").match
    unversioned = {name for name, version in wanted if not version and is_nvidias(name)} - defined
    for library in set(re.findall(r"NEEDED.*\[(lib(?:cu|nv|nccl).*)\]", listing)):
        version = versions.get(library, library)
        names = unversioned | {name for name, of in wanted if of == version}
        (script := libraries / f"{library}.map").write_text(f"{version} {{ global: *; }};")
        source = "".join(f"int {name}() {{ return 100; }}\n" for name in names)
        build = ["gcc", "-xc", "-", "-shared", "-fPIC", f"-Wl,-soname,{library},--version-script,{script}"]
        subprocess.run([*build, "-o", libraries / library], input=source, text=True, check=True)


if __name__ == "__main__":
    if sys.argv[1:]:
        _stub_cuda(next(Path(sys.argv[1]).glob("lib/*/site-packages/torch/lib")))
    else:
        for tested in TESTED:
            python_with_torch(tested)
