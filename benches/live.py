"""Judges live jobs as the gate judges their recordings, many times over."""

import argparse
import os
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from xml.etree import ElementTree

from harness import ROOT
from trials import print_table


def pass_rates(binaries: Path, sessions: Path, args: argparse.Namespace, least_rate: float) -> bool:
    passes: dict[str, list[bool]] = defaultdict(list)
    for run in range(args.runs):
        folder = sessions / f"live-{run}"
        env = os.environ | {"SLICEPROF_BINARIES": str(binaries), "SLICEPROF_RECORDINGS": str(folder)}
        record = [sys.executable, "-m", "recordings", "--trial", str(folder), *args.scenes]
        tests = [
            "-o",
            "norecursedirs=lab fixtures heavy kubernetes",
            "-m",
            "live",
            "-k",
            args.only or "",
            "tests",
        ]
        judge = [sys.executable, "-m", "pytest", "-q", f"--junitxml={folder / 'results.xml'}", *tests]
        # A scene that could not be played fails the tests that need it.
        for command in [judge] if folder.exists() else [record, judge]:
            folder.mkdir(parents=True, exist_ok=True)
            subprocess.run(command, cwd=ROOT, env=env, stdout=sys.stderr, check=False)
        for case in ElementTree.parse(folder / "results.xml").iter("testcase"):
            name = f"{case.attrib['classname'].removeprefix('tests.')}: {case.attrib['name']}"
            passes[name].append(not {child.tag for child in case} & {"failure", "error", "skipped"})
    print_table(
        ["Test", "Passed"], [[f"`{name}`", f"{sum(one)} of {args.runs}"] for name, one in passes.items()]
    )
    return bool(passes) and all(sum(one) >= least_rate * args.runs for one in passes.values())
