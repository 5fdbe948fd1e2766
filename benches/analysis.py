"""`sliceprof report` beside XProf's overview, on one large real session."""

import shutil
import sys
from collections.abc import Iterator

from harness import JaxJob, Lab
from measure import Row, timed

LEAST_BYTES = 100e6
OVERVIEW = """
import sys
from xprof.convert.raw_to_tool_data import xspace_to_tool_data
sys.exit(xspace_to_tool_data(sys.argv[1:], "overview_page", {})[0] is None)
"""


def report_beside_xprof(lab: Lab) -> Iterator[Row]:
    # No input wait, so the job makes events as fast as it can.
    job, seconds, size = JaxJob(lab, 2, "--input-ms", 0), 2.0, 0
    while size < LEAST_BYTES:
        flags = ["--service_addr", job.service_addr, "--logdir", "logs", "--host-tracer-level", "3", "--json"]
        captured = timed(lab.start("capture", *flags, "--duration_ms", round(seconds * 1000))).outcome
        size = sum(target["bytes"] for target in captured.json["targets"])
        seconds *= 1.15 * LEAST_BYTES / size
    for process in job.processes:
        process.kill()

    ours = timed(lab.start("report", captured.session, "--json"), watch_memory=True)
    files = shutil.copytree(captured.session, lab.folder / "for-xprof").glob("*.xplane.pb")
    peer = timed(lab.spawn("overview", sys.executable, "-c", OVERVIEW, *files), watch_memory=True)
    speed, share = peer.seconds / ours.seconds, ours.peak_mib / peer.peak_mib
    yield Row(
        f"`report` on a real session of {size / 1e6:.0f} MB",
        "10× as fast, in 1/4 of the memory",
        f"{ours.seconds:.2f} s, {speed:.0f}×; {ours.peak_mib:.0f} MiB, 1/{1 / share:.0f}",
        f"XProf's overview: {peer.seconds:.1f} s; {peer.peak_mib:.0f} MiB",
        speed >= 10 and share <= 0.25,
    )
