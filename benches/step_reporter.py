"""What `StepReporter.step` costs the loop, with the agent working, frozen and dead.

The loop sleeps between calls, so that the reporting thread is at work and the caches are cold.
"""

import os
import signal
import sys
from collections.abc import Iterator

from harness import ROOT, Coordinator, Lab, free_port
from harness.injob import listening_agents
from measure import Row, timed

TARGET_US = 10
# It prints the mean µs of a call and of an empty method, three times, and signals the agent in between.
LOOP = """
import os, statistics, sys, time, sliceprof
class Empty:
    def step(self, number): pass
steps = sliceprof.StepReporter(sliceprof.SlowSteps(factor=1000)).step, Empty().step
for signal in sys.argv[2:]:
    os.kill(int(sys.argv[1]), int(signal))
    times = [], []
    for number in range(3000):
        for step, taken in zip(steps, times):
            time.sleep(0.001)
            began = time.perf_counter_ns()
            step(number)
            taken.append(time.perf_counter_ns() - began)
    print(*(statistics.mean(taken) / 1000 for taken in times))
"""


def per_call(lab: Lab) -> Iterator[Row]:
    port, endpoint = free_port(), f"127.0.0.1:{free_port()}"
    (agent,) = listening_agents(Coordinator(lab), [f"127.0.0.1:{port}"], [endpoint])
    env = {"SLICEPROF_AGENT": endpoint, "SLICEPROF_PORT": str(port), "PYTHONPATH": os.fspath(ROOT / "python")}
    signals = map(int, [0, signal.SIGSTOP, signal.SIGKILL])
    loop = timed(lab.spawn("loop", sys.executable, "-c", LOOP, agent.process.child.pid, *signals, env=env))
    means = list(map(float, loop.outcome.stdout.split()))
    yield Row(
        "A call of `StepReporter.step` with the agent working, frozen and dead",
        f"{TARGET_US} µs",
        "{:.1f}, {:.1f}, {:.1f} µs".format(*means[::2]),
        "an empty method: {:.1f}, {:.1f}, {:.1f} µs".format(*means[1::2]),
        max(means[::2]) < TARGET_US,
    )
