"""XPK's command line as a dry run, to render a workload: `python xpk_stubbed.py XPK_FOLDER ARGUMENT...`.

Its cloud libraries are not installed, and it may start no program and open no socket.
"""

import argparse
import importlib
import importlib.abc
import importlib.machinery
import importlib.metadata
import os
import sys
from types import ModuleType
from typing import Any
from unittest import mock

CLOUD_LIBRARIES = {"google", "kubernetes", "docker", "requests", "urllib3", "cloud_accelerator_diagnostics"}
# This one would run git, to learn XPK's version.
STUBBED = CLOUD_LIBRARIES | {"setuptools_scm"}
FORBIDDEN = {"socket.connect", "socket.getaddrinfo", "socket.sendto", "subprocess.Popen", "os.system"}


class Stubs(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name: str, *_: object) -> importlib.machinery.ModuleSpec | None:
        is_stubbed = name.partition(".")[0] in STUBBED
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if is_stubbed else None

    def create_module(self, spec: importlib.machinery.ModuleSpec) -> Any:
        return mock.MagicMock(name=spec.name)

    def exec_module(self, module: ModuleType) -> None:
        pass


def forbid(event: str, arguments: object) -> None:
    if event in FORBIDDEN:
        raise PermissionError(f"XPK may only render text, and tried {event}{arguments}")


def main(folder: str, *arguments: str) -> None:
    sys.path[0] = folder
    sys.meta_path.insert(0, Stubs())
    sys.addaudithook(forbid)
    os.environ["XPK_VERSION_OVERRIDE"] = importlib.metadata.version("xpk")
    # XPK's own `main` adds a check for updates, and telemetry.
    parser = argparse.ArgumentParser(prog="xpk")
    importlib.import_module("xpk.parser.core").set_parser(parser=parser)
    args = parser.parse_args([*arguments, "--dry-run", "--skip-validation"])
    args.enable_ray_cluster = False
    importlib.import_module("xpk.utils.execution_context").set_context(dry_run_value=True, quiet_value=True)
    args.func(args)


if __name__ == "__main__":
    main(*sys.argv[1:])
