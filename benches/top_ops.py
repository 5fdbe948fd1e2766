"""The time and memory from a large XSpace to its top ops: `sliceprof report`, XProf and xprof-rs.

Real traces of a GPU and a TPU job are played many times in a row. Every run is cold: no tool has a cache of
its own, and the file is in the kernel's.
"""

import json
import math
import sys
from collections.abc import Iterator
from pathlib import Path

import peers
from analysis import ROUNDS, best_reports, size_of
from harness import Lab
from harness.tools import real_traces
from harness.xplane import XLine, XSpace, encode
from measure import Row, timed

TRACES = {"MI300": "amd-mi300-conv", "TPU v6e": "tpu-v6e-inference"}
BYTES, TOP = 100e6, 3
# Stats that tie events to each other, so each further copy needs its own.
IDS, ID_STRIDE = {"correlation_id", "run_id", "_p", "_c", "flow"}, 1 << 20
XPROF = f"""
from xprof.convert.raw_to_tool_data import xspace_to_tool_data
with clock():
    table = json.loads(xspace_to_tool_data(sys.argv[1:], "hlo_stats", {{}})[0])
names = [column["id"] for column in table["cols"]]
rows = [dict(zip(names, (cell and cell["v"] for cell in row["c"]))) for row in table["rows"]]
answer = [[row["occurrences"], row["total_self_time"]] for row in rows if row["category"] != "IDLE"][:{TOP}]
"""
# Its commands, with their fields for an op's count and time. The second reads no HLO, and groups by kernel.
XPROF_RS = {
    "get_hlo_stats": ("occurrences", "total_self_time_us"),
    "get_kernel_stats": ("execution_count", "total_duration_us"),
}


def repeated(trace: Path, folder: Path) -> Path:
    """A session in which the trace's events come again and again, for about `BYTES`."""
    space = XSpace.FromString(trace.read_bytes())
    lines = [(plane, line) for plane in space.planes for line in plane.lines]
    copies = math.ceil(BYTES / sum(line.ByteSize() for _, line in lines))
    span_ps = max(
        line.timestamp_ns * 1000 + event.offset_ps + event.duration_ps
        for _, line in lines
        for event in line.events
    )
    strides = dict.fromkeys(IDS, ID_STRIDE) | {"device_offset_ps": span_ps}
    for plane, line in lines:
        events = list((copy := XLine(events=line.events)).events)
        moving = [
            (stat, stat.WhichOneof("value"), strides[name])
            for event in events
            for stat in event.stats
            if (name := plane.stat_metadata[stat.metadata_id].name) in strides
        ]
        for _ in range(copies - 1):
            for event in events:
                event.offset_ps += span_ps
            for stat, kind, stride in moving:
                setattr(stat, kind, getattr(stat, kind) + stride)
            line.MergeFromString(encode(copy))
    for plane in space.planes:
        for stat in plane.stats:
            if plane.stat_metadata[stat.metadata_id].name == "profile_stop_time":
                stat.uint64_value += (copies - 1) * span_ps // 1000
    folder.mkdir()
    (folder / trace.name).write_bytes(encode(space))
    return folder


def xprof_rs(lab: Lab, command: str, session: Path) -> peers.Result | None:
    """The fastest of several runs, or `None` if it cannot read the session, as with the real TPU trace."""
    program = peers.environment("xprof-rs", ["xprof-rs==0.1.3"]) / "xprof-rs"
    try:
        runs = [timed(lab.spawn(command, program, command, session), True) for _ in range(ROUNDS)]
    except ChildProcessError:
        return None
    ops = [[op[key] for key in XPROF_RS[command]] for op in json.loads(runs[0].outcome.stdout)[:TOP]]
    return peers.Result(min(run.seconds for run in runs), min(run.peak_mib for run in runs), ops)


def beside_xprof(lab: Lab) -> Iterator[Row]:
    for chip, name in TRACES.items():
        session = repeated(real_traces() / f"{name}.xplane.pb", lab.folder / name)
        (ours,) = best_reports(lab, session)
        results = {f"xprof-rs `{command}`": xprof_rs(lab, command, session) for command in XPROF_RS}
        # XProf comes last, since it leaves its caches in the session.
        results["XProf"] = peers.run_script(lab, sys.executable, XPROF, session / f"{name}.xplane.pb")
        beside, to_beat = [], []
        for peer, result in results.items():
            if not result:
                beside.append(f"{peer} fails")
                continue
            pairs = zip(ours.outcome.json["top_ops"][:TOP], result.answer, strict=True)
            agrees = all(peers.is_same_op(op, *figures) for op, figures in pairs)
            note = "the same" if agrees else "other"
            beside.append(f"{peer}: {result.seconds:.2f} s; {result.peak_mib:,.0f} MiB; {note} top ops")
            to_beat += [result.seconds] if agrees else []
        events = ours.outcome.json["hosts"][0]["events"]
        yield Row(
            f"`report` on a {chip} trace of {size_of(session) / 1e6:.0f} MB and {events:,} events",
            f"twice as fast as any peer with the same top {TOP} ops",
            f"{ours.seconds:.2f} s; {ours.peak_mib:.0f} MiB",
            ". ".join(beside),
            2 * ours.seconds <= min(to_beat, default=0),
        )
