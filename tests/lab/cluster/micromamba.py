"""Installs conda-forge's micromamba into a folder, with a conda client that pip can install."""

import asyncio
import sys
from pathlib import Path

import rattler


async def main(prefix: Path) -> None:
    cache, machine = prefix.with_name("conda-cache"), rattler.VirtualPackage.detect()
    gateway = rattler.Gateway(cache_dir=cache)
    records = await rattler.solve(["conda-forge"], ["micromamba"], gateway=gateway, virtual_packages=machine)
    await rattler.install(records, prefix, cache_dir=cache, show_progress=False)


asyncio.run(main(Path(sys.argv[1])))
