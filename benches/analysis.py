"""The time and memory of `sliceprof report`: on one large real session, and on thousands of hosts."""

import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

import peers
from harness import JaxJob, Lab
from harness.made_up import session
from measure import Row, Timed, timed

LEAST_BYTES = 120e6
MOST_HOSTS, STEPS = 2304, 100
ROUNDS = 7
PARSE = """
from jax.profiler import ProfileData
with clock():
    parsed = [ProfileData.from_file(file) for file in sys.argv[1:]]
"""
OVERVIEW = """
from xprof.convert.raw_to_tool_data import xspace_to_tool_data
with clock():
    assert xspace_to_tool_data(sys.argv[1:], "overview_page", {})[0]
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


def best_reports(lab: Lab, *sessions: Path) -> list[Timed]:
    """The fastest `report` of each session. They take turns, so that all meet the same load."""
    rounds = [[timed(lab.start("report", path, "--json"), True) for path in sessions] for _ in range(ROUNDS)]
    return [
        min(runs, key=lambda run: run.seconds)._replace(peak_mib=max(run.peak_mib for run in runs))
        for runs in zip(*rounds, strict=True)
    ]


def report_on_a_large_session(lab: Lab) -> Iterator[Row]:
    large, small = large_sessions(lab)
    ours, shorter = best_reports(lab, large, small)
    files = list(shutil.copytree(large, lab.folder / "for-xprof").glob("*.xplane.pb"))
    parse, parse_mib = min(peers.run_script(lab, sys.executable, PARSE, *files)[:2] for _ in range(3))
    overview, overview_mib, _ = peers.run_script(lab, sys.executable, OVERVIEW, *files)
    yield Row(
        f"`report` on a real session of {size_of(large) / 1e6:.0f} MB",
        "no slower than parsing it, in a quarter of the memory",
        f"{ours.seconds:.2f} s; {ours.peak_mib:.0f} MiB",
        f"JAX's parser alone: {parse:.2f} s; {parse_mib:,.0f} MiB. "
        f"XProf's overview page, which computes more: {overview:.1f} s; {overview_mib:,.0f} MiB",
        ours.seconds <= parse and ours.peak_mib <= parse_mib / 4,
    )
    many, few = (sum(host["events"] for host in run.outcome.json["hosts"]) for run in (ours, shorter))
    yield Row(
        "Its memory against the number of events",
        "under 1.5× for 10× the events",
        f"{many:,} events: {ours.peak_mib:.0f} MiB",
        f"{few:,} events: {shorter.peak_mib:.0f} MiB",
        ours.peak_mib < 1.5 * shorter.peak_mib,
    )


def report_on_many_hosts(lab: Lab) -> Iterator[Row]:
    def slow_host(host: int, _: int) -> float:
        return 15 * (host == 77)

    sizes = (MOST_HOSTS, MOST_HOSTS // 10)
    folders = [session(lab.folder / f"{n}-hosts", n, STEPS, device="tpu", compute=slow_host) for n in sizes]
    many, few = best_reports(lab, *folders)
    named = [slow["host"] for slow in many.outcome.json["stragglers"]]
    yield Row(
        f"`report` on {MOST_HOSTS:,} made-up hosts of {STEPS} steps",
        "under 15× for 10× the hosts; 150 MiB",
        f"{many.seconds:.2f} s, {many.seconds / few.seconds:.1f}×; {many.peak_mib:.0f} MiB",
        f"{sizes[1]} hosts: {few.seconds:.2f} s; {few.peak_mib:.0f} MiB",
        many.seconds < 15 * few.seconds and many.peak_mib < 150 and named == ["w-77"],
    )
