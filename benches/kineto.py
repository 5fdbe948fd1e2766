"""The time and memory of `sliceprof report` on Kineto traces, beside HolisticTraceAnalysis."""

import gzip
import re
from collections.abc import Iterator
from pathlib import Path

import peers
from harness import Lab
from harness.tools import real_traces
from measure import Row, timed

# HTA also asks for JupyterLab, which loading does not use.
HTA = "HolisticTraceAnalysis==0.5.0"
ITS_IMPORTS = [
    "pandas==2.3.3",
    "psutil==7.2.2",
    "plotly==7.3.0",
    "networkx==3.6.1",
    "pyyaml==6.0.5",
    "pydot==4.0.1",
]
# Its fastest load: the fewest fields, and no trial of its memory use. Its answer is the top kernel.
PEER = """
import pandas
from hta.common.trace import Trace
from hta.configs.parser_config import ParserConfig
ParserConfig.set_default_cfg(ParserConfig(ParserConfig.get_minimum_args()))
with clock():
    loaded = Trace(trace_dir=sys.argv[1])
    loaded.load_traces(include_last_profiler_step=True, use_memory_profiling=False)
kernels = pandas.concat(rank.loc[rank.stream > 0, ["name", "dur"]] for rank in loaded.traces.values())
answer = kernels.groupby("name").dur.agg(["count", "sum"]).sort_values("sum").iloc[-1].tolist()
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


def beside_hta(lab: Lab) -> Iterator[Row]:
    python = peers.environment("hta", ITS_IMPORTS, bare=[HTA]) / "python"
    for steps, rounds in [(1, 3), (34, 1)]:
        folder = megatron(lab.folder / f"{steps}-steps", steps)
        runs = [timed(lab.start("report", folder, "--json"), watch_memory=True) for _ in range(rounds)]
        ours, our_mib = min(run.seconds for run in runs), max(run.peak_mib for run in runs)
        # Its memory is that of its main process alone, without the workers that parse.
        peer = min(peers.run_script(lab, python, PEER, folder) for _ in range(rounds))
        agrees = peers.is_same_op(runs[0].outcome.json["top_ops"][0], *peer.answer)
        megabytes = sum(path.stat().st_size for path in folder.iterdir()) / 1e6
        yield Row(
            f"`report` on {megabytes:,.0f} MB of Kineto traces",
            "20× as fast as HTA loads them, in a tenth of its memory",
            f"{ours:.2f} s; {our_mib:.0f} MiB",
            f"HTA: {peer.seconds:.1f} s; {peer.peak_mib:,.0f} MiB; "
            f"{'the same' if agrees else 'another'} top op",
            20 * ours <= peer.seconds and 10 * our_mib <= peer.peak_mib and agrees,
        )
