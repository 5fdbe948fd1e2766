"""What a newcomer waits for, in a fresh clone of the last commit. Cargo's and pip's downloads are cached."""

import json
import re
import subprocess
from collections import Counter
from collections.abc import Iterator

from harness import ROOT, Lab
from harness.lab import Arg
from measure import Row, timed

# In minutes: two thirds of what each took in the release before.
DEMO_TARGET, BUILD_TARGET = 3.7, 10.7


def minutes_in_a_clone(lab: Lab, *command: str) -> float:
    subprocess.run(["git", "clone", "--quiet", ROOT, clone := lab.folder / "clone"], check=True)
    fresh: list[Arg] = ["env", "--chdir", clone, "--unset=SLICEPROF_BINARIES", "--unset=CARGO_TARGET_DIR"]
    return timed(lab.spawn("newcomer", *fresh, *command)).seconds / 60


def demo(lab: Lab) -> Iterator[Row]:
    minutes = minutes_in_a_clone(lab, "scripts/demo")
    yield Row("`scripts/demo`", f"{DEMO_TARGET} min", f"{minutes:.1f} min", "", minutes <= DEMO_TARGET)


def release(lab: Lab) -> Iterator[Row]:
    flags = ["--locked", "--release", "--workspace", "--all-features", "--bins", "--examples", "--timings"]
    minutes = minutes_in_a_clone(lab, "cargo", "build", *flags)
    costs = costliest((lab.folder / "clone/target/cargo-timings/cargo-timing.html").read_text())
    yield Row("A release build", f"{BUILD_TARGET} min", f"{minutes:.1f} min", costs, minutes <= BUILD_TARGET)


def costliest(timings: str) -> str:
    """Cargo gives its timings only as a page."""
    (units,) = re.findall(r"UNIT_DATA = (\[.*?^\]);", timings, re.DOTALL | re.MULTILINE)
    seconds = Counter[str]()
    for unit in json.loads(units):
        name = "our own crates" if unit["name"].startswith("sliceprof") else unit["name"]
        seconds[name] += unit["duration"]
    return ", ".join(f"{name} {spent / seconds.total():.0%}" for name, spent in seconds.most_common(4))
