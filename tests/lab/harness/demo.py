"""The README's demo, with the lab's binaries."""

import sys
from pathlib import Path

from harness.lab import ROOT, Lab
from harness.product import Outcome


def run_demo(lab: Lab, logdir: Path) -> Outcome:
    env = {"SLICEPROF_BINARIES": str(lab.binaries), "PYTHONPATH": str(ROOT / "tests/lab")}
    return Outcome(lab.spawn("demo", sys.executable, ROOT / "examples/demo.py", logdir, env=env), 300)
