"""Runs unedited trainers on two CPU ranks under `sliceprof run`, and marks what `status` says of them.

The right answers come from a stopwatch inside each job, and from the faults that were planted. Each start is
healthy at first, then has its share of the slow inputs and hangs, and ends in a crash. The defaults take over
an hour, on cores that nothing else uses. The exit status is 1 if a row misses its target.
"""

import argparse
import contextlib
import sys
import tempfile
import time
from pathlib import Path

from harness import Lab
from trials import note, print_table

from trainers import faults, healthy, rows
from trainers.catalogue import TRAINERS, Trainer
from trainers.job import Job

# sliceprof judges no step until it has a pace, which takes five laps.
WARM_SECONDS = 8


def measure(trainer: Trainer, args: argparse.Namespace, folder: Path) -> list[list[str]]:
    crashes = args.faults if args.crashes is None else args.crashes
    starts, watched, trials = max(args.starts, crashes, 1), [], []
    for start in range(starts):
        with (
            Lab(folder / f"start-{start}") as lab,
            contextlib.closing(Job(lab, trainer, args.stall_after)) as job,
        ):
            job.wait_for_steps(3)
            if start < args.starts:
                watched.append(healthy.watch(job, 60 * args.minutes / args.starts))
                for text in [*(f"FALSE {alarm}" for alarm in watched[-1].alarms), *watched[-1].remarks]:
                    note(f"{lab.folder}: while healthy: {text}")
            else:
                time.sleep(WARM_SECONDS)
            step = job.timing(0).step_time(job.began, time.time())
            assert step, "every step held a chore"
            plan = [(kind, n % 2) for n in range(start, args.faults, starts) for kind in ("slowdown", "hang")]
            for kind, rank in plan + [("crash", (start + 1) % 2)] * (start < crashes):
                trials.append(faults.plant(job, kind, rank, step))
                note(f"{lab.folder}: {kind} in rank {rank}: {trials[-1].said}")
    found = [*(rows.of_healthy(watched) if watched else []), *rows.of_faults(trials, trainer.prefetches)]
    return [[trainer.name, *row[:4], "yes" if row.holds else "**no**"] for row in found]


def main() -> int:
    parser = argparse.ArgumentParser("benches/run trainers", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="|".join(TRAINERS))
    parser.add_argument("--starts", type=int, default=5, help="healthy starts of each trainer (5)")
    parser.add_argument(
        "--minutes", type=float, default=10, help="healthy minutes, over all those starts (10)"
    )
    parser.add_argument("--faults", type=int, default=20, help="how often each fault is planted (20)")
    parser.add_argument("--crashes", type=int, help="fewer crashes than that, since each needs a start")
    parser.add_argument("--stall-after", type=int, default=5, help="seconds, for `sliceprof run` (5)")
    parser.add_argument("--keep", type=Path, help="a new folder for the logs, timings and answers")
    args = parser.parse_args()
    if unknown := set(args.names) - set(TRAINERS):
        parser.error(f"there is no trainer named {', '.join(unknown)}")
    if args.starts and 60 * args.minutes / args.starts < WARM_SECONDS:
        parser.error(f"each start needs {WARM_SECONDS} healthy seconds")
    if args.keep and args.keep.exists():
        parser.error(f"{args.keep} exists")

    with tempfile.TemporaryDirectory(prefix="sliceprof-bench-") as scratch:
        folder = (args.keep or Path(scratch)).resolve()
        table = [
            row for name in args.names or TRAINERS for row in measure(TRAINERS[name], args, folder / name)
        ]
    print_table(["Trainer", "What", "Target", "Measured", "Beside", "Holds"], table)
    return 0 if all(row[-1] == "yes" for row in table) else 1


if __name__ == "__main__":
    sys.exit(main())
