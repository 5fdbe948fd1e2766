"""Holds sliceprof against real JAX jobs that measure themselves, and prints a Markdown table.

shapes  step time, time lost and `--steps 5`, on every shape of loop
kinds   each kind of fault at 10% to 50% of the time, and healthy runs: the truth against the answer
gate    `compare` on the loop that fetches its loss every tenth step
live    the gate's replays on fresh recordings, and tests/live: the rate at which each test passes

Each miss is named on stderr. The exit status is 1 if a target is missed.
"""

import argparse
import contextlib
import json
import os
import random
import signal
import statistics
import sys
import tempfile
from collections import Counter
from functools import partial
from pathlib import Path

from corpus import scenarios
from corpus.job import CorpusJob
from corpus.plan import RANKS
from corpus.scenarios import KINDS, Scenario, healthy
from corpus.score import Score, percent
from corpus.shapes import SHAPES
from corpus.truth import Truth
from harness import ROOT, Lab, Outcome
from live import pass_rates
from trials import Bench, Trials, note, print_table

LEAST_RATE = 0.95
STEPS = 5
GATE_DEVICE_MS, REGRESSION = 200, 0.1
# A row of the table of kinds, and the faults that take turns in it.
PLANTED = {
    "Slow device": ["slow_device"],
    "Slow input": ["slow_input"],
    "Slow device in a pipeline": ["slow_in_stage"],
    "Checkpoint, collection, compilation": ["checkpoint", "gc", "recompile"],
    "Each host pauses in turn": ["rotating"],
    "Every reader slow": ["starved"],
    "Heavy stage": ["uneven"],
    "Throttled connections": ["slow_link"],
    "Blocked read, deadlock": ["hang_read", "hang_lock"],
}


def device_ms(shape: str) -> float:
    """Gloo's jitter of 5 to 15 ms would blur the truth about a loss, so most steps are doubled here."""
    own = SHAPES[shape].device_ms
    return 2 * own if 50 <= own < 1000 else own


def whole_steps_captured(bench: Bench, shape: str, run: int) -> bool:
    """Whether `--steps` succeeds, and the job's own log agrees that the window holds that many steps."""
    logdir = bench.sessions / f"{shape}-steps-{run}"
    saved = logdir.with_suffix(".json")
    if not saved.exists():
        bench.job.switch(healthy(shape, device_ms(shape)).plan)
        capture = bench.job.capture(logdir, "--steps", STEPS)
        held = len(bench.job.periods_ms(capture.session)) if capture.status == 0 else 0
        saved.write_text(json.dumps({"held": held, "capture": capture.json}))
    result = json.loads(saved.read_text())
    if result["held"] >= STEPS and len(result["capture"]["common_steps"]) >= STEPS:
        return True
    note(f"{logdir} holds {result['held']} steps: {result['capture'].get('message')}")
    return False


def shapes(trials: Trials, args: argparse.Namespace) -> bool:
    def measure(bench: Bench, shape: str) -> tuple[list[str], bool]:
        def slowed(fault: str) -> Score:
            return bench.score(
                f"{shape}-{fault}", lambda job: job.scenario(shape, fault, device_ms=device_ms(shape))
            )

        unchanged = bench.score(shape, lambda _: healthy(shape, device_ms(shape)))
        by_input = slowed("slow_input")
        # In a loop that its input bounds, a slower device costs nothing.
        by_device = None if SHAPES[shape].kind else slowed("slow_device")
        scores = [score for score in (unchanged, by_input, by_device) if score]
        errors = [score.step_error for score in scores]
        worst = "none given" if None in errors else percent(max(filter(None, errors), key=abs, default=0))
        losses = [(percent(s.loss_error) or "not found") if s else "" for s in (by_device, by_input)]
        captured = sum(whole_steps_captured(bench, shape, run) for run in range(args.runs))
        # A loaded machine can make a healthy job host-bound, but no host is to blame for that.
        is_true = "step" not in unchanged.misses and not unchanged.blamed
        holds = is_true and not any(slow.misses for slow in scores[1:]) and captured >= LEAST_RATE * args.runs
        step = f"{unchanged.truth.step_ms:.0f} ms"
        row = [f"`{shape}`", step, worst, *losses, f"{captured} of {args.runs}", "yes" if holds else "**no**"]
        note(" ".join(row))
        return row, holds

    results = trials.map(measure, args.shapes or SHAPES)
    head = ["Loop", "Step", "Worst error in it", "Error in the loss: device", "Input", "`--steps 5`", "Holds"]
    print_table(head, [row for row, _ in results])
    return all(holds for _, holds in results)


def kinds(trials: Trials, args: argparse.Namespace) -> bool:
    def planted(faults: list[str], bench: Bench, run: int) -> Score:
        fault = faults[run % len(faults)]
        choose = random.Random(f"{args.seed} {fault} {run}")
        shape, share = choose.choice(scenarios.shapes_for(fault)), choose.uniform(0.1, 0.5)
        rank = choose.randrange(RANKS)
        return bench.score(
            f"{fault}-{run}-{shape}", lambda job: job.scenario(shape, fault, share, rank, device_ms(shape))
        )

    def unchanged(bench: Bench, run: int) -> Score:
        usual = scenarios.shapes_for("slow_device")
        shape = usual[run % len(usual)]
        return bench.score(f"healthy-{run}-{shape}", lambda _: healthy(shape, device_ms(shape)))

    def others(scores: list[Score]) -> str:
        return ", ".join(f"{count} {answer}" for answer, count in Counter(map(mistake, scores)).most_common())

    rows, holds = [], True
    for name, faults in PLANTED.items():
        scores = trials.map(partial(planted, faults), range(args.runs))
        wrong = [score for score in scores if not score.is_right]
        errors = [abs(score.loss_error) for score in scores if score.loss_error is not None]
        error = f"{statistics.median(errors):.0%}" if errors else ""
        rows.append(
            [name, f"`{KINDS[faults[0]]}`", f"{args.runs - len(wrong)} of {args.runs}", others(wrong), error]
        )
        holds &= args.runs - len(wrong) >= LEAST_RATE * args.runs
    scores = trials.map(unchanged, range(3 * args.runs))
    wrong = [score for score in scores if score.answer != "healthy"]
    rows.append(["Nothing", "`healthy`", f"{len(scores) - len(wrong)} of {len(scores)}", others(wrong), ""])
    print_table(
        ["Planted", "Truth", "Kind and hosts right", "Other answers", "Median error in the loss"], rows
    )
    blamed = sum(bool(score.blamed) for score in scores)
    print(f"\nHealthy runs with a finding against a host: {blamed} of {len(scores)}.")
    return holds and len(scores) - blamed >= LEAST_RATE * len(scores)


def mistake(score: Score) -> str:
    if score.match:
        return "with an innocent host as well"
    return f"`{score.answer}`" + (" of other hosts" if score.answer == score.truth.kind else "")


def gate(trials: Trials, args: argparse.Namespace) -> bool:
    base = healthy("every_tenth", GATE_DEVICE_MS)

    def slower(job: CorpusJob) -> Scenario:
        return scenarios.planted(base.plan, "device", None, None, REGRESSION * job.pace_ms(base.plan))

    def trial(bench: Bench, run: int) -> list[tuple[float, int, int]]:
        """For the unchanged job and the slower: the true change, and the exits without and with --strict."""
        before, results = bench.session(f"gate-{run}-base", lambda _: base), []
        for after, right in [
            (bench.session(f"gate-{run}-unchanged", lambda _: base), 0),
            (bench.session(f"gate-{run}-slower", slower), 4),
        ]:
            compare = partial(Outcome.of, bench.lab, "compare", before, after, "--max-regression", "5%")
            plain, strict = compare("--strict=false"), compare()
            if (plain.status, strict.status) != (right, right):
                note(f"{after}: exits {plain.status} and {strict.status}: {plain.stdout.splitlines()[:1]}")
            change = Truth.load(after).mean_step_ms / Truth.load(before).mean_step_ms - 1
            results.append((change, plain.status, strict.status))
        return results

    rows, holds, results = [], True, trials.map(trial, range(args.runs))
    for index, (name, right) in enumerate([("Unchanged", 0), (f"{REGRESSION:.0%} slower", 4)]):
        changes, plain, strict = zip(*(result[index] for result in results), strict=True)
        counts = [f"{exits.count(right)} of {args.runs}" for exits in (plain, strict)]
        rows.append([name, f"{percent(min(changes))} to {percent(max(changes))}", f"exit {right}", *counts])
        holds &= plain.count(right) >= LEAST_RATE * args.runs
    print_table(["Job", "Change by its own clock", "Right answer", "Given", "With `--strict`"], rows)
    return holds


def main() -> int:
    tables = {table.__name__: table for table in (shapes, kinds, gate)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("table", choices=[*tables, "live"])
    parser.add_argument("--runs", type=int, default=20, help="for each rate")
    parser.add_argument(
        "--shapes", nargs="+", choices=SHAPES, metavar="SHAPE", help="only these, in `shapes`"
    )
    parser.add_argument(
        "--only", metavar="EXPRESSION", help="in `live`, only the tests that pytest's -k picks"
    )
    parser.add_argument(
        "--scenes", nargs="+", default=[], help="in `live`, record only these, as in 'cause-*'"
    )
    parser.add_argument("--jobs", type=int, default=2, help="four-process jobs that run at once")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument(
        "--sessions", type=Path, help="keep the sessions here, and reuse those that are there"
    )
    args = parser.parse_args()
    # So that the jobs are ended on a plain kill too.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    binaries = Path(os.environ.get("SLICEPROF_BINARIES", ROOT / "target/release"))
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="sliceprof-bench-")))
        sessions = (args.sessions or scratch / "sessions").resolve()
        if args.table == "live":
            return 0 if pass_rates(binaries, sessions, args, LEAST_RATE) else 1
        trials = Trials(stack, Lab(scratch, binaries), sessions, args.jobs)
        return 0 if tables[args.table](trials, args) else 1


if __name__ == "__main__":
    sys.exit(main())
