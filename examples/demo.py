"""The README's demo: a job that nobody edited, with wrong clocks and one slow host, which then hangs."""

import itertools
import json
import shlex
import signal
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from harness import ROOT, Lab, Process, free_port
from harness.lab import Arg
from harness.own import said, wait_for_line
from harness.run import run

CLOCK_ERRORS_MS = [0, 40, -25, 100]
# The devices need 100 ms for a step, and rank 2's reader 500 ms for a batch.
SLOW_READER = ["--device-ms", "100", "--fault", "input", "--fault-ms", "500", "--fault-from", "0"]


def say(text: str) -> None:
    print(f"\n==> {text}", file=sys.stderr, flush=True)


def start_job(lab: Lab, control: Path) -> list[Process]:
    script: list[Arg] = [sys.executable, ROOT / "tests/lab/jobs/transformer.py", *SLOW_READER]
    script += ["--control", control, "--peers", f"127.0.0.1:{free_port()}"]
    ranks = []
    for rank, error_ms in enumerate(CLOCK_ERRORS_MS):
        own: list[Arg] = ["--rank", rank, "--truth", lab.folder / "steps.jsonl" if rank == 2 else "/dev/null"]
        # Nobody wants to watch a demo hang for the usual 30 s.
        env = lab.wrong_clock(error_ms) | {"SLICEPROF_STALL_AFTER": "5s"}
        ranks.append(run(lab, *script, *own, env=env))
    for process in ranks:
        process.wait_to_say("ready", 300)
    return ranks


def own_step_ms(log: Path) -> float:
    times = [json.loads(line)["time"] for line in log.read_text().split("\n")[:-1]][-11:]
    return 1000 * float(statistics.median(after - before for before, after in itertools.pairwise(times)))


def main(logdir: str) -> int:
    # So that the job is ended on a plain kill too.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    signal.signal(signal.SIGHUP, signal.default_int_handler)
    with tempfile.TemporaryDirectory(prefix="sliceprof-demo-") as folder, Lab(Path(folder)) as lab:
        binary, control = lab.binaries / "sliceprof", lab.folder / "control.json"

        say("sliceprof run -- python transformer.py    # 4 times; the clocks disagree, and one reads slowly")
        first, *others = start_job(lab, control)
        capture = ["capture", "--steps", "5", "--logdir", logdir]
        say(f"sliceprof {shlex.join(capture)}")
        if status := subprocess.run([binary, *capture], env=lab.env, check=False).returncode:
            for rank, process in enumerate([first, *others]):
                say(f"rank {rank}'s log ends:\n{process.stderr[-1000:]}")
            return status
        say(f"by its own clock the job takes a step every {own_step_ms(lab.folder / 'steps.jsonl'):.0f} ms")

        say("rank 1 now deadlocks, and nobody asks anything. Rank 0's log says:")
        earlier = len(said(first))
        control.write_text(json.dumps({"fault": "hang-lock", "fault_rank": 1}))
        wait_for_line(first, "stacks are saved")
        print(*(f"sliceprof: {line}" for line in said(first)[earlier:]), sep="\n", flush=True)
    xprof = Path(sys.executable).with_name("xprof")
    say(f"the job is ended. To look further:\n    {shlex.join([str(xprof), '--logdir', logdir])}")
    print(f"    {shlex.join([str(binary), 'report', logdir, '--html', 'report.html'])}\n", file=sys.stderr)
    return 0


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1]))
    except KeyboardInterrupt:
        sys.exit(130)
