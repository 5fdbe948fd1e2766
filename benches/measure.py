"""What the benchmarks share."""

import contextlib
import os
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from harness import Lab, Outcome, Process

# By default the number of page faults in a traced step differs by chance between two equal processes, and
# moves the step by up to half. With these settings of glibc's both have the same number.
STEADY_HEAP = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(1 << 30)}
STEADY_HEAP["MALLOC_ARENA_MAX"] = "1"

# For several hosts the client opens its window this long after its call, whatever `delay_ms` says.
XPROF_DELAY_SECONDS = 3
XPROF_CLIENT = """
import sys, time
from xprof.convert import _pywrap_profiler_plugin as plugin
began = time.monotonic()
plugin.trace(sys.argv[1], sys.argv[2], "", True, int(sys.argv[3]), 1, {})
print(began, time.monotonic())
"""


class Row(NamedTuple):
    what: str
    target: str
    measured: str
    beside: str
    holds: bool


class Timed(NamedTuple):
    outcome: Outcome
    seconds: float
    peak_mib: float


def timed(process: Process, watch_memory: bool = False) -> Timed:
    """Waits for a process that must succeed. Its peak is polled: its rusage would include our own."""
    peak = 0.0
    while watch_memory and process.alive:
        with contextlib.suppress(OSError, StopIteration):
            peak = process.memory_mib("VmHWM")
        time.sleep(0.002)
    process.child.wait()
    seconds, outcome = time.monotonic() - process.started, Outcome(process)
    if outcome.status != 0:
        raise ChildProcessError(f"exit {outcome.status}: {outcome.stderr[-2000:]}")
    return Timed(outcome, seconds, peak)


def spread(figures: Sequence[float], form: str) -> str:
    """The range of several runs, as in "1.2 to 1.4 s"."""
    low, high = form.format(min(figures)), form.format(max(figures))
    return low if low == high else f"{low.split()[0]} to {high}"


def cpu_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rsplit(")", 1)[1].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


@contextlib.contextmanager
def busy_disk(lab: Lab) -> Iterator[None]:
    """Two writers keep the disk's journal busy."""
    write = 'while :; do dd if=/dev/zero of="$0" bs=1M count=512 conv=fsync status=none; done'
    writers = [lab.spawn("busy-disk", "sh", "-c", write, lab.folder / f"ballast-{n}") for n in range(2)]
    yield
    for writer in writers:
        writer.kill()


def xprof_client(lab: Lab, addresses: str, logdir: Path, duration_ms: int) -> tuple[float, float]:
    """Captures with xprof's own client. Gives when its call began and ended, so without Python's start."""
    client = lab.spawn("xprof-client", sys.executable, "-c", XPROF_CLIENT, addresses, logdir, duration_ms)
    began, ended = map(float, timed(client).outcome.stdout.splitlines()[-1].split())
    return began, ended
