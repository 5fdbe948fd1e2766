"""The README's demo: an asynchronous job with wrong clocks and one slow host, captured through agents."""

import shlex
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from corpus.job import CorpusJob
from corpus.plan import Plan
from harness import Coordinator, Lab

CLOCK_ERRORS_MS = [0, 40, -25, 100]
# A loop written as MaxText's is. The devices need 200 ms for a step, and rank 2's reader 300 ms for a batch.
PLAN = Plan("maxtext", device_ms=200, fault="input", rank=2, fault_ms=300, annotate=True)


def say(text: str) -> None:
    print(f"\n==> {text}", file=sys.stderr, flush=True)


def main(logdir: str) -> int:
    # So that the job is ended on a plain kill too.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    signal.signal(signal.SIGHUP, signal.default_int_handler)
    with tempfile.TemporaryDirectory(prefix="sliceprof-demo-") as folder, Lab(Path(folder)) as lab:
        errors = CLOCK_ERRORS_MS if sys.platform == "linux" else [0] * 4
        say("starting 4 JAX processes on CPU; their clocks disagree, and one has a slow input pipeline")
        job = CorpusJob(lab, errors)
        say(f"by its own clock the job takes a step every {job.pace_ms(PLAN):.0f} ms")
        say("starting a coordinator, and an agent for each process")
        coordinator = Coordinator(lab)
        coordinator.agents(job.addresses, envs=job.envs)

        target = ["--coordinator", coordinator.url, "--job", "train"]
        line = ["capture", *target, "--steps", "10", "--logdir", logdir]
        say(f"sliceprof {shlex.join(line)}")
        status = subprocess.run([lab.binaries / "sliceprof", *line], env=lab.env, check=False).returncode
    if status != 0:
        return status
    binary, xprof = lab.binaries / "sliceprof", Path(sys.executable).with_name("xprof")
    say(f"the job is ended. To look further:\n    {shlex.join([str(xprof), '--logdir', logdir])}")
    print(f"    {shlex.join([str(binary), 'report', logdir, '--html', 'report.html'])}\n", file=sys.stderr)
    report = subprocess.run([binary, "report", logdir], check=True, stdout=subprocess.PIPE, text=True)
    print(report.stdout.splitlines()[0])
    return 0


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1]))
    except KeyboardInterrupt:
        sys.exit(130)
