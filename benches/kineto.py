"""The time and memory of `sliceprof report` on Kineto traces, beside HolisticTraceAnalysis."""

import gzip
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from harness import Lab
from harness.tools import installed_once, real_traces
from measure import Row, timed

# HTA also asks for JupyterLab, which loading does not use.
HTA, ITS_IMPORTS = (
    "HolisticTraceAnalysis==0.5.0",
    ["pandas<3", "psutil", "plotly", "networkx", "pyyaml", "pydot"],
)
# It prints the seconds that loading took, so without Python's start and its imports.
PEER = """
import sys, time
from hta.trace_analysis import TraceAnalysis
began = time.monotonic()
assert len(TraceAnalysis(trace_dir=sys.argv[1]).t.traces) == 8
print(time.monotonic() - began)
"""
# What each further copy of the step adds to these numbers.
STRIDES = {'"ts": ': 634_000, '"correlation": ': 1_000_000, '"External id": ': 1_000_000, "ProfilerStep#": 1}


def megatron(folder: Path, steps: int) -> Path:
    """The real step of eight ranks, so many times in a row."""
    folder.mkdir()
    for trace in (real_traces() / "kineto/megatron-tp8").glob("*.json.gz"):
        head, _, rest = gzip.decompress(trace.read_bytes()).decode().partition('"traceEvents": [')
        names = rest.rindex("{", 0, rest.index('"process_name"'))
        parts = re.split(f"({'|'.join(STRIDES)})([0-9]+)", rest[:names])
        with (folder / trace.stem).open("w") as out:
            out.write(f'{head}"traceEvents": [')
            for step in range(steps):
                fields = zip(parts[1::3], parts[2::3], parts[3::3], strict=True)
                out.write(
                    parts[0] + "".join(f"{key}{int(n) + step * STRIDES[key]}{on}" for key, n, on in fields)
                )
            out.write(rest[names:])
    return folder


def hta_python() -> Path:
    def commands(folder: Path) -> list[list[object]]:
        pip: list[object] = [folder / "bin/pip", "install", "--quiet"]
        return [[sys.executable, "-m", "venv", folder], [*pip, *ITS_IMPORTS], [*pip, "--no-deps", HTA]]

    return installed_once("hta-0.5.0", commands) / "bin/python"


def beside_hta(lab: Lab) -> Iterator[Row]:
    for steps, rounds in [(1, 3), (34, 1)]:
        folder = megatron(lab.folder / f"{steps}-steps", steps)
        runs = [timed(lab.start("report", folder, "--json"), watch_memory=True) for _ in range(rounds)]
        # Its memory is that of its main process alone, without the workers that parse.
        peers = [timed(lab.spawn("hta", hta_python(), "-c", PEER, folder), True) for _ in range(rounds)]
        ours, peer = (
            min(run.seconds for run in runs),
            min(float(run.outcome.stdout.split()[-1]) for run in peers),
        )
        our_mib, peer_mib = max(run.peak_mib for run in runs), min(run.peak_mib for run in peers)
        megabytes = sum(path.stat().st_size for path in folder.iterdir()) / 1e6
        yield Row(
            f"`report` on {megabytes:,.0f} MB of Kineto traces",
            "20× as fast as HTA loads them, in a tenth of its memory",
            f"{ours:.2f} s; {our_mib:.0f} MiB",
            f"HTA: {peer:.1f} s; {peer_mib:,.0f} MiB",
            20 * ours <= peer and 10 * our_mib <= peer_mib,
        )
