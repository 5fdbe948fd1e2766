"""Runs sliceprof beside its peers and baselines, and prints the figures as a Markdown table.

Name some of the benchmarks to run only those. The exit status is 1 if a row misses its target.
"""

import argparse
import os
import platform
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import analysis
import building
import dashboard
import flight_recorder
import footprint
import interfaces
import kineto
import kubernetes_scale
import own_coordinator
import run_overhead
import scale
import skew
import stacks
import step_reporter
import steps
import throughput
import top_ops
import torch_stacks
import watching
from harness import ROOT, Lab, MissingToolError
from measure import Row

BENCHMARKS: dict[str, Callable[[Lab], Iterator[Row]]] = {
    "skew": skew.on_loopback,
    "jitter": skew.over_slow_links,
    "steps": steps.under_run,
    "throughput": throughput.one_large_trace,
    "profile": throughput.where_its_time_goes,
    "agents": scale.agents,
    "etcd": scale.agents_on_etcd,
    "ledger": stacks.stepping_and_hanging,
    "stacks": stacks.again_and_again,
    "dashboard": dashboard.views_and_skew,
    "direct": scale.direct,
    "machine": scale.machine,
    "failover": scale.failover,
    "idle": footprint.idle_agent,
    "report": analysis.report_on_a_large_session,
    "hosts": analysis.report_on_many_hosts,
    "xprof": top_ops.beside_xprof,
    "kineto": kineto.beside_hta,
    "dumps": flight_recorder.beside_fr_trace,
    "torch-stacks": torch_stacks.beside_the_debug_server,
    "overhead": footprint.step_time,
    "run": run_overhead.beside_a_plain_job,
    "torch": run_overhead.beside_plain_pytorch,
    "traceml": watching.beside_traceml,
    "own": own_coordinator.one_rank,
    "leader": own_coordinator.whole_slice,
    "reporter": step_reporter.per_call,
    "kubernetes": kubernetes_scale.one_pod,
    "interfaces": interfaces.small_and_large,
    "soak": footprint.soak,
    "demo": building.demo,
    "build": building.release,
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="|".join(BENCHMARKS))
    names = parser.parse_args().names or list(BENCHMARKS)
    if unknown := set(names) - set(BENCHMARKS):
        parser.error(f"there is no benchmark named {', '.join(unknown)}")

    print(
        f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}\n"
    )
    print("| What | Target | Measured | Beside | Holds |\n|---|---|---|---|---|", flush=True)
    binaries, all_hold = Path(os.environ.get("SLICEPROF_BINARIES", ROOT / "target/release")), True
    for name in names:
        with (
            tempfile.TemporaryDirectory(prefix="sliceprof-bench-") as folder,
            Lab(Path(folder), binaries) as lab,
        ):
            try:
                for row in BENCHMARKS[name](lab):
                    print("|", " | ".join([*row[:4], "yes" if row.holds else "**no**"]), "|", flush=True)
                    all_hold &= row.holds
            except MissingToolError as missing:
                print(f"| {name} | | not run: {missing} | | **no** |", flush=True)
                all_hold = False
    return 0 if all_hold else 1


if __name__ == "__main__":
    sys.exit(main())
