"""The README's demo: a job with wrong clocks and one slow host, a coordinator, agents, and one capture."""

import shlex
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from harness import Coordinator, JaxJob, Lab

CLOCK_ERRORS_MS = [0, 40, -25, 100]
SLOW_RANK = 2


def say(text: str) -> None:
    print(f"\n==> {text}", file=sys.stderr, flush=True)


def main(logdir: str) -> int:
    # So that the job is ended on a plain kill too.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    signal.signal(signal.SIGHUP, signal.default_int_handler)
    with tempfile.TemporaryDirectory(prefix="sliceprof-demo-") as folder, Lab(Path(folder)) as lab:
        errors = CLOCK_ERRORS_MS if sys.platform == "linux" else []
        say("starting 4 JAX processes on CPU; their clocks disagree, and one has a slow input pipeline")
        job = JaxJob(lab, 4, rank_flags={SLOW_RANK: ["--input-ms", 50]}, clock_errors_ms=errors)
        say("starting a coordinator, and an agent for each process")
        coordinator = Coordinator(lab)
        coordinator.agents(job.addresses, envs=job.envs)

        line = [
            "capture",
            "--coordinator",
            coordinator.url,
            "--job",
            "train",
            "--duration",
            "2s",
            "--logdir",
            logdir,
        ]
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
