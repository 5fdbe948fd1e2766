"""The time and memory of `sliceprof report`: on one large real session, and on thousands of hosts."""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from harness import ROOT, JaxJob, Lab
from harness.made_up import session
from measure import Row, Timed, timed

RELEASE = "d9c2680"
LEAST_BYTES = 120e6
MOST_HOSTS, STEPS = 2304, 100
ROUNDS = 7
OVERVIEW = """
import sys
from xprof.convert.raw_to_tool_data import xspace_to_tool_data
sys.exit(xspace_to_tool_data(sys.argv[1:], "overview_page", {})[0] is None)
"""


def large_sessions(lab: Lab) -> tuple[Path, Path]:
    """A real session of at least `LEAST_BYTES`, and one of a tenth of its length."""
    # No input wait, so the job makes events as fast as it can.
    job, seconds = JaxJob(lab, 2, "--input-ms", 0), 2.0

    def capture(seconds: float) -> Path:
        flags = ["--service_addr", job.service_addr, "--logdir", "logs", "--host-tracer-level", "3", "--json"]
        return timed(lab.start("capture", *flags, "--duration_ms", round(seconds * 1000))).outcome.session

    while (size := size_of(large := capture(seconds))) < LEAST_BYTES:
        seconds *= 1.1 * LEAST_BYTES / size
    small = capture(seconds / 10)
    for process in job.processes:
        process.kill()
    return large, small


def size_of(session: Path) -> int:
    return sum(trace.stat().st_size for trace in session.glob("*.xplane.pb"))


def released_binary() -> Path:
    """The last release, built from this repository's history unless SLICEPROF_RELEASE names its binary."""
    if named := os.environ.get("SLICEPROF_RELEASE"):
        return Path(named)
    source = ROOT / "target" / f"source-{RELEASE}"
    source.mkdir(parents=True, exist_ok=True)
    archive = subprocess.run(["git", "archive", RELEASE], cwd=ROOT, check=True, stdout=subprocess.PIPE)
    subprocess.run(["tar", "-x"], cwd=source, input=archive.stdout, check=True)
    build = ["cargo", "build", "--locked", "--release", "--all-features", "--target-dir", "target"]
    subprocess.run(build, cwd=source, check=True)
    return source / "target/release/sliceprof"


def best_reports(lab: Lab, *cases: tuple[Path, Path]) -> list[Timed]:
    """The fastest `report` of each binary on its session. They take turns, so that all meet the same load."""
    rounds = [
        [timed(lab.spawn("report", binary, "report", path, "--json"), True) for binary, path in cases]
        for _ in range(ROUNDS)
    ]
    return [
        min(runs, key=lambda run: run.seconds)._replace(peak_mib=max(run.peak_mib for run in runs))
        for runs in zip(*rounds, strict=True)
    ]


def report_on_a_large_session(lab: Lab) -> Iterator[Row]:
    binary, release = lab.binaries / "sliceprof", released_binary()
    large, small = large_sessions(lab)
    ours, released, shorter = best_reports(lab, (binary, large), (release, large), (binary, small))
    yield Row(
        f"`report` on a real session of {size_of(large) / 1e6:.0f} MB",
        "at most 1.33× the release's time",
        f"{ours.seconds:.2f} s, {ours.seconds / released.seconds:.2f}×; {ours.peak_mib:.0f} MiB",
        f"0.1.0: {released.seconds:.2f} s; {released.peak_mib:.0f} MiB",
        ours.seconds <= 4 / 3 * released.seconds,
    )
    many, few = (sum(host["events"] for host in run.outcome.json["hosts"]) for run in (ours, shorter))
    yield Row(
        "Its memory against the number of events",
        "flat: under 1.5× for 10× the events",
        f"{many:,} events: {ours.peak_mib:.0f} MiB",
        f"{few:,} events: {shorter.peak_mib:.0f} MiB",
        ours.peak_mib < 1.5 * shorter.peak_mib,
    )

    files = shutil.copytree(large, lab.folder / "for-xprof").glob("*.xplane.pb")
    peer = timed(lab.spawn("overview", sys.executable, "-c", OVERVIEW, *files), watch_memory=True)
    speed, share = peer.seconds / ours.seconds, ours.peak_mib / peer.peak_mib
    yield Row(
        "The same beside XProf",
        "10× as fast, in 1/4 of the memory",
        f"{speed:.0f}×, in 1/{1 / share:.0f}",
        f"XProf's overview: {peer.seconds:.1f} s; {peer.peak_mib:.0f} MiB",
        speed >= 10 and share <= 0.25,
    )


def report_on_many_hosts(lab: Lab) -> Iterator[Row]:
    def slow_host(host: int, _: int) -> float:
        return 15 * (host == 77)

    binary, sizes = lab.binaries / "sliceprof", (MOST_HOSTS, MOST_HOSTS // 10)
    folders = [session(lab.folder / f"{n}-hosts", n, STEPS, device="tpu", compute=slow_host) for n in sizes]
    many, few = best_reports(lab, *((binary, folder) for folder in folders))
    named = [slow["host"] for slow in many.outcome.json["stragglers"]]
    yield Row(
        f"`report` on {MOST_HOSTS:,} made-up hosts of {STEPS} steps",
        "linear: under 15× for 10× the hosts; 150 MiB",
        f"{many.seconds:.2f} s, {many.seconds / few.seconds:.1f}×; {many.peak_mib:.0f} MiB",
        f"{sizes[1]} hosts: {few.seconds:.2f} s; {few.peak_mib:.0f} MiB",
        many.seconds < 15 * few.seconds and many.peak_mib < 150 and named == ["w-77"],
    )
