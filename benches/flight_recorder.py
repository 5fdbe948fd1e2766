"""The time of `sliceprof report` on Flight Recorder dumps, beside PyTorch's `fr_trace`."""

import copy
import pickle
from collections.abc import Iterator
from pathlib import Path

import peers
from analysis import best_reports
from harness import Lab
from harness.tools import real_traces
from measure import Row

# The real job has about ten entries for each of 16 ranks. These have 100 times the entries, or the ranks.
SHAPES = [(16, 1000), (1600, 10)]
# What `torchfrtrace FOLDER` does. Its answer is the ranks that it finds missing from a collective.
FR_TRACE = """
from torch.distributed.flight_recorder import fr_trace
args = fr_trace.JobConfig().parse_args(sys.argv[1:])
with clock():
    details, version = fr_trace.read_dir(args)
    found = fr_trace.build_db(details, args, version)
answer = sorted({rank for collective in found.collectives for rank in collective.missing_ranks or ()})
"""


def made_up(folder: Path, real: Path, ranks: int, entries: int) -> Path:
    """One group repeats an all-reduce of the real job, and the rank a third along never enters the last."""
    dump = pickle.loads(real.read_bytes())
    model = next(entry for entry in dump["entries"] if entry["profiling_name"] == "nccl:all_reduce")
    model |= {"pg_id": 0, "process_group": ("0", "default_pg")}
    # In a real dump, entries share their strings but not their lists.
    calls = [
        copy.deepcopy(model)
        | {"record_id": number - 1, "collective_seq_id": number, "op_id": number}
        | ({"state": "completed", "retired": True} if number < entries else {})
        for number in range(1, entries + 1)
    ]
    dump["pg_config"] = {"0": {"name": "0", "desc": "default_pg", "ranks": str(list(range(ranks)))}}
    folder.mkdir()
    for rank in range(ranks):
        dump["entries"] = calls[:-1] if rank == ranks // 3 else calls
        last = {"completed": entries - 1, "enqueued": len(dump["entries"]), "started": -1}
        dump["pg_status"] = {"0": {f"last_{stage}_collective": number for stage, number in last.items()}}
        (folder / f"_dump_{rank}").write_bytes(pickle.dumps(dump, 2))
    return folder


def beside_fr_trace(lab: Lab) -> Iterator[Row]:
    python = peers.environment("fr-trace", ["tabulate==0.10.0"], with_torch=True) / "python"
    real = real_traces() / "flight-recorder/gil-kept"
    jobs = {"a real job's 16 dumps": (real, [9, 14])}
    for ranks, entries in SHAPES:
        folder = made_up(lab.folder / f"{ranks}-ranks", real / "_dump_0", ranks, entries)
        jobs[f"{ranks:,} made-up dumps of {entries:,} entries"] = (folder, [ranks // 3])
    for what, (folder, culprits) in jobs.items():
        (ours,) = best_reports(lab, folder)
        peer = min(peers.run_script(lab, python, FR_TRACE, folder) for _ in range(2))
        named = ours.outcome.json["findings"][0]["ranks"]
        yield Row(
            f"`report` on {what}, {sum(dump.stat().st_size for dump in folder.iterdir()) / 1e3:,.0f} kB",
            "twice as fast as `fr_trace` after its imports",
            f"{ours.seconds * 1000:,.0f} ms; {ours.peak_mib:.0f} MiB; names {named}",
            f"`fr_trace`: {peer.seconds * 1000:,.0f} ms; {peer.peak_mib:,.0f} MiB; names {peer.answer}",
            2 * ours.seconds <= peer.seconds and named == culprits == peer.answer,
        )
