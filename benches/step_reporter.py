"""What `StepReporter.step` costs the loop, with the agent working, frozen and dead.

The loop sleeps between calls, so that the reporting thread is at work and the caches are cold.
Each is timed by itself, beside a method that does nothing. Exits 1 unless the mean is under 10 µs.
"""

import argparse
import logging
import os
import signal
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

sys.path.extend(str(Path(__file__).resolve().parents[1] / folder) for folder in ["lab", "python"])

from harness import Coordinator, Lab, free_port
from harness.injob import listening_agents

import sliceprof

TARGET_US = 10


class Idle:
    def step(self, number: int) -> None:
        pass


def measure(name: str, step: Callable[[int], None], count: int) -> float:
    """Prints its row, and gives the mean in µs."""
    times: tuple[list[float], list[float]] = ([], [])
    for number in range(count):
        for call, taken in zip((step, Idle().step), times, strict=True):
            time.sleep(0.001)
            began = time.perf_counter_ns()
            call(number)
            taken.append((time.perf_counter_ns() - began) / 1000)
    ours, empty = (
        f"mean {statistics.mean(taken):5.2f}  median {statistics.median(taken):5.2f}"
        f"  p99 {statistics.quantiles(taken, n=100)[-1]:5.2f} µs"
        for taken in times
    )
    print(f"{name:14} {ours}    empty method: {empty}")
    return statistics.mean(times[0])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=3000)
    calls = parser.parse_args().calls
    logging.getLogger("sliceprof").setLevel(logging.ERROR)

    with tempfile.TemporaryDirectory() as folder, Lab(Path(folder)) as lab:
        port, endpoint = free_port(), f"127.0.0.1:{free_port()}"
        (agent,) = listening_agents(Coordinator(lab), [f"127.0.0.1:{port}"], [endpoint])
        os.environ.update(SLICEPROF_AGENT=endpoint, SLICEPROF_PORT=str(port))
        reporter = sliceprof.StepReporter(sliceprof.SlowSteps(factor=1000))
        means = [measure("agent working", reporter.step, calls)]
        agent.process.signal(signal.SIGSTOP)
        means.append(measure("agent frozen", reporter.step, calls))
        agent.process.kill()
        means.append(measure("agent dead", reporter.step, calls))
    return int(max(means) >= TARGET_US)


if __name__ == "__main__":
    sys.exit(main())
