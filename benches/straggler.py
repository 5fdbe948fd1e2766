"""How often `sliceprof report` names the right slow host, and how often it blames a healthy job.

One real JAX job (examples/train.py) runs throughout. Before each capture it is either left healthy,
or one rank chosen at random is slowed by 10% to 50% of a step, by input delay or by extra compute.
Exits 1 unless 95% of the runs of each kind are right.
"""

import argparse
import itertools
import json
import math
import os
import random
import signal
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

sys.path.extend(str(Path(__file__).resolve().parents[1] / folder) for folder in ["lab", "examples"])

from harness import ROOT, Lab, Outcome, free_port

INPUT_MS = 40.0
TOLERANCE = 0.2


def run_rank(settings_file: Path) -> None:
    """Runs the example job, and takes new settings from a file at every SIGUSR1."""
    import train

    settings = train.parse()
    signal.signal(signal.SIGUSR1, lambda *_: vars(settings).update(json.loads(settings_file.read_text())))
    train.train(settings)


class Job:
    def __init__(self, lab: Lab, size: int, duration: str) -> None:
        self.lab, self.duration, self.ports = lab, duration, [free_port() for _ in range(size)]
        command = [
            sys.executable,
            __file__,
            f"--size={size}",
            f"--peers=127.0.0.1:{free_port()}",
            "--seconds=3600",
        ]
        self.ranks = [
            lab.spawn(
                "rank",
                *command,
                f"--rank={rank}",
                f"--port={port}",
                env={"STRAGGLER_SETTINGS": str(self.settings(rank))},
            )
            for rank, port in enumerate(self.ports)
        ]
        for rank in self.ranks:
            rank.wait_to_say("ready", 240)

    def settings(self, rank: int) -> Path:
        return self.lab.folder / f"settings-{rank}.json"

    def slow_down(self, slow: int | None, delay_ms: float = 0, rounds: int = 0) -> None:
        for index, rank in enumerate(self.ranks):
            settings = {
                "input_ms": INPUT_MS + delay_ms * (index == slow),
                "extra_compute": rounds * (index == slow),
            }
            self.settings(index).write_text(json.dumps(settings))
            rank.signal(signal.SIGUSR1)
        time.sleep(0.3)

    def report(self, logdir: Path) -> Any:
        addresses = ",".join(f"127.0.0.1:{port}" for port in self.ports)
        done = Outcome.of(
            self.lab, "capture", "--service_addr", addresses, "--logdir", logdir, "--duration", self.duration
        )
        if done.status:
            sys.exit(f"a capture failed: {done}")
        return Outcome.of(self.lab, "report", logdir, "--json").json

    def extra_compute(self, logdir: Path, report: Any, slow: int) -> tuple[float, set[str]]:
        """What the extra rounds really took, in ms, and the ops that only the slow rank ran."""
        own_ms, own_ops = compute_phase(logdir, report["hosts"][slow]["host"])
        peer_ms, peer_ops = compute_phase(logdir, report["hosts"][slow - 1]["host"])
        return own_ms - peer_ms, own_ops - peer_ops


def compute_phase(logdir: Path, host: str) -> tuple[float, set[str]]:
    """By JAX's own reader: the median ms from the extra work's loop to the collective, and the ops run."""
    from jax.profiler import ProfileData

    (path,) = logdir.glob(f"plugins/profile/*/{host}.xplane.pb")
    planes = ProfileData.from_file(str(path)).planes
    events = sorted((e.start_ns, e.name) for plane in planes for line in plane.lines for e in line.events)
    marks = [(at, name) for at, name in events if name.startswith(("while", "psum"))]
    lengths = [end - at for (at, name), (end, _) in itertools.pairwise(marks) if name.startswith("while")]
    return statistics.median(lengths) / 1e6, {name[5:] for _, name in events if name.startswith("end: ")}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binaries", default=ROOT / "target/release", type=Path, help="where sliceprof is")
    parser.add_argument("--runs", type=int, default=20, help="of each kind, slow and healthy")
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--duration", default="3s", help="of each capture")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--keep", type=Path, help="keep the sessions in this new folder")
    args = parser.parse_args()
    choose = random.Random(args.seed)
    errors, right, quiet, healthy = [], 0, 0, 0

    with tempfile.TemporaryDirectory() as scratch, Lab(Path(scratch), args.binaries.resolve()) as lab:
        job, folder = Job(lab, args.ranks, args.duration), (args.keep or lab.folder).resolve()
        job.slow_down(0, rounds=20)
        warm_up = job.report(folder / "warm-up")
        round_ms = job.extra_compute(folder / "warm-up", warm_up, 0)[0] / 20

        for run in range(args.runs):
            job.slow_down(None)
            report = job.report(folder / f"healthy-{run}")
            quiet += report["straggler"] is None
            healthy += report["verdict"] == "healthy"
            print(
                f"{'ok  ' if report['straggler'] is None else 'MISS'} healthy: {report['finding']}",
                flush=True,
            )

            slow, lost_ms = choose.randrange(args.ranks), choose.uniform(0.1, 0.5) * report["step_time_ms"]
            by_input, logdir = run % 2 == 0, folder / f"slow-{run}"
            job.slow_down(slow, lost_ms * by_input, 0 if by_input else math.ceil(lost_ms / round_ms))
            report = job.report(logdir)
            host = report["hosts"][slow]["host"]
            lost_ms, causes = (
                (lost_ms, {"load_batch"}) if by_input else job.extra_compute(logdir, report, slow)
            )
            named, ok = report["stragglers"], False
            if [found["host"] for found in named] == [host] and named[0]["cause"] in causes:
                errors.append(abs(named[0]["lost_ms_per_step"] / lost_ms - 1))
                ok = errors[-1] <= TOLERANCE
            right += ok
            truth = f"{host} by {lost_ms:.1f} ms of {'input' if by_input else 'compute'}"
            print(f"{'ok  ' if ok else 'MISS'} {truth}: {report['finding']}", flush=True)

    print(f"slow runs with host, cause and time right: {right} of {args.runs}")
    if errors:
        print(f"error in the time lost: median {statistics.median(errors):.1%}, worst {max(errors):.1%}")
    print(f"healthy runs with no alarm: {quiet} of {args.runs} ({healthy} called healthy)")
    return 0 if min(right, quiet) >= 0.95 * args.runs else 1


if __name__ == "__main__":
    if "STRAGGLER_SETTINGS" in os.environ:
        run_rank(Path(os.environ["STRAGGLER_SETTINGS"]))
    else:
        sys.exit(main())
