"""Holds `sliceprof report` against the truth of recorded sessions, and prints a Markdown table."""

import argparse
import dataclasses
import json
import subprocess
import sys
from pathlib import Path
from typing import Any

from corpus.truth import Truth

STEP_TOLERANCE, LOSS_TOLERANCE = 0.05, 0.2
KINDS_THAT_BLAME = ("slow_host", "pause", "slow_link", "stopped")


@dataclasses.dataclass(frozen=True)
class Score:
    truth: Truth
    report: dict[str, Any]

    @property
    def findings(self) -> list[dict[str, Any]]:
        return list(self.report.get("findings", []))

    @property
    def answer(self) -> str:
        """The first finding's kind, or else the verdict."""
        return str(self.findings[0]["kind"] if self.findings else self.report["verdict"])

    @property
    def blamed(self) -> set[str]:
        return {host for f in self.findings if f["kind"] in KINDS_THAT_BLAME for host in f["hosts"]}

    @property
    def match(self) -> dict[str, Any] | None:
        """The finding of the true kind against the true hosts. A job may have others too."""
        # A trace shows only that a job which hangs has stopped.
        wanted = ("stopped" if self.truth.kind == "hang" else self.truth.kind, sorted(self.truth.hosts))
        return next((f for f in self.findings if (f["kind"], sorted(f["hosts"])) == wanted), None)

    @property
    def is_right(self) -> bool:
        """A fault is found and no innocent host is blamed; a healthy job has no finding."""
        if self.truth.kind is None:
            return not self.findings
        return self.match is not None and self.blamed <= set(self.truth.hosts)

    @property
    def step_error(self) -> float | None:
        step_ms = self.report["step_time_ms"]
        if step_ms is None:
            return None
        # Regular pauses may fairly be counted as part of the job's pace.
        has_pauses = self.truth.kind in ("pause", "rotating_pauses")
        own = [self.truth.step_ms, self.truth.mean_step_ms] if has_pauses else [self.truth.step_ms]
        return min((float(step_ms) / ms - 1 for ms in own), key=abs)

    @property
    def loss_error(self) -> float | None:
        if self.match is None or self.truth.lost_ms_per_step <= 0:
            return None
        return float(self.match["lost_ms_per_step"]) / self.truth.lost_ms_per_step - 1

    @property
    def misses(self) -> list[str]:
        checks = {
            "step": self.step_error is not None and abs(self.step_error) <= STEP_TOLERANCE,
            "finding": self.is_right,
            "loss": abs(self.loss_error or 0) <= LOSS_TOLERANCE,
        }
        return [name for name, holds in checks.items() if not holds]


def score(binary: Path, logdir: Path) -> Score:
    done = subprocess.run([binary, "report", logdir, "--json"], capture_output=True, text=True, check=False)
    failure = {"verdict": f"exit {done.returncode}", "step_time_ms": None, "finding": done.stderr.strip()}
    return Score(Truth.load(logdir), json.loads(done.stdout) if done.stdout else failure)


def percent(error: float | None) -> str:
    return "" if error is None else f"{error:+.1%}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path)
    parser.add_argument("logdirs", nargs="+", type=Path, help="each with a truth.json")
    parser.add_argument("--misses", action="store_true", help="print only those, each with its finding")
    args = parser.parse_args()
    logdirs, right = [logdir for logdir in args.logdirs if (logdir / "truth.json").exists()], 0
    print("| Session | Step, ms | Error | Truth | Lost, ms | Answer | Error | Missed |\n" + "|---" * 8 + "|")
    for logdir in logdirs:
        result = score(args.binary, logdir)
        truth, missed = result.truth, ", ".join(result.misses)
        right += not missed
        if args.misses and not missed:
            continue
        answers = [" ".join([found["kind"], *found["hosts"]]) for found in result.findings]
        cells = [
            logdir.name,
            f"{truth.step_ms:.1f}",
            percent(result.step_error),
            " ".join([truth.kind or "healthy", *truth.hosts]),
            f"{truth.lost_ms_per_step:.1f}",
            "; ".join(answers) or result.answer,
            percent(result.loss_error),
            f"{missed}: {result.report['finding']}" if args.misses else missed,
        ]
        print("|", " | ".join(cells), "|", flush=True)
    print(f"\n{right} of {len(logdirs)} are right")
    return 0 if right == len(logdirs) else 1


if __name__ == "__main__":
    sys.exit(main())
