"""What `sliceprof run` costs a job: per step, in a window, at its start, and in memory.

A job under `run` and the same job without it are both alive, and take turns to run a block of steps. So
whatever else the machine does falls on both. The cost is the median difference over the pairs of blocks.
"""

import os
import statistics
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from harness import Coordinator, Lab, Process, free_port, wait_for
from harness.lab import Arg
from harness.run import agent_pids, run
from harness.torch_versions import NEWEST, python_with_torch
from measure import STEADY_HEAP, Row

PAIRS = 41
STARTS = 9
# It reads the number of steps to run from a FIFO, and prints the mean seconds that they took.
JOB = """
import sys, time, jax, jax.numpy as jnp
step = jax.jit(lambda w: (jnp.tanh(w @ w), w.sum()))
small, large = jnp.eye(8), jnp.eye(640)
step(small), step(large)
if sys.argv[2] != "0":
    jax.profiler.start_server(int(sys.argv[2]))
print("ready", flush=True)
number = 0
while True:
    with open(sys.argv[1]) as orders:
        size, count = orders.read().split()
    w, began = globals()[size], time.perf_counter()
    for number in range(number, number + int(count)):
        with jax.profiler.StepTraceAnnotation("train", step_num=number):
            w, loss = step(w)
        loss.block_until_ready()
    print((time.perf_counter() - began) / int(count), flush=True)
"""
TORCH_JOB = """
import sys, time, torch
torch.set_num_threads(1)
model, batch = torch.nn.Linear(8, 8), torch.ones(8)
optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
optimizer.step()
{setup}
print("ready", flush=True)
while True:
    with open(sys.argv[1]) as orders:
        count = int(orders.read().split()[1])
    began = time.perf_counter()
    for _ in range(count):
        {around_step}:
            model(batch).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    print((time.perf_counter() - began) / count, flush=True)
"""
# From the end of JAX's import, which `run` does not change and which varies by more than the target.
START = """
import sys, time
began = time.monotonic()
import jax
imported = time.monotonic()
jax.devices()
print(began, time.monotonic() - imported)
"""


def torch_job(setup: str = "", around_step: str = "if True") -> str:
    """The arguments are for a watcher that needs the loop edited. The defaults compile to nothing."""
    return TORCH_JOB.format(setup=setup, around_step=around_step)


class Job:
    def __init__(
        self, lab: Lab, coordinator: Coordinator | None, program: Sequence[Arg] = (sys.executable, "-c", JOB)
    ) -> None:
        self.lab, self.port = lab, free_port()
        self.orders = lab.folder / f"orders-{self.port}"
        os.mkfifo(self.orders)
        command = [*program, self.orders]
        if coordinator:
            flags = ["--port", str(self.port), "--slow-steps", "1000"]
            self.process = run(lab, *command, 0, coordinator=coordinator, flags=flags, env=STEADY_HEAP)
        else:
            self.process = lab.spawn("plain", *command, self.port, env=STEADY_HEAP)
        self.process.wait_to_say("ready")

    def block(self, size: str, count: int) -> float:
        done = len(self.process.stdout.split())
        self.orders.write_text(f"{size} {count}")
        return float(wait_for(lambda: self.process.stdout.split()[done:], "a block of steps", every=0.1)[0])

    def open_window(self) -> Process:
        flags = ["--service_addr", f"127.0.0.1:{self.port}", "--logdir", str(self.lab.folder / "logs")]
        capture = self.lab.start("capture", *flags, "--duration", "280s")
        capture.wait_to_say("recording")
        return capture


def compare(hooked: Job, plain: Job, size: str, count: int) -> tuple[float, float, float]:
    """The plain job's step time, what `run` adds to it, and the standard error of that, all in µs."""
    pairs = []
    for pair in range(PAIRS):
        order = (hooked, plain) if pair % 2 else (plain, hooked)
        times = {job: job.block(size, count) * 1e6 for job in order}
        pairs.append((times[plain], times[hooked] - times[plain]))
    usual, added = zip(*pairs, strict=True)
    return statistics.median(usual), statistics.median(added), 1.25 * statistics.stdev(added) / PAIRS**0.5


def start_ms(process: Process) -> float:
    process.wait()
    began, backend = map(float, process.stdout.split())
    return (began - process.started + backend) * 1000


def resident_mib(pid: int) -> float:
    lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("Rss:")) / 1024


def start_up_ms(lab: Lab, coordinator: Coordinator | None = None) -> tuple[float, float]:
    """The medians under `run`, and without it."""
    starts: tuple[list[float], list[float]] = ([], [])
    for _ in range(STARTS):
        starts[0].append(
            start_ms(run(lab, sys.executable, "-c", START, coordinator=coordinator, job="start"))
        )
        time.sleep(1)
        starts[1].append(start_ms(lab.spawn("plain", sys.executable, "-c", START)))
    return statistics.median(starts[0]), statistics.median(starts[1])


def beside_a_plain_job(lab: Lab) -> Iterator[Row]:
    coordinator = Coordinator(lab)
    ours, usual = start_up_ms(lab, coordinator)
    beside = f"{usual:.0f} ms for Python and the backend"
    yield Row("`run`: start-up", "≤ 100 ms more", f"{ours - usual:.0f} ms more", beside, ours - usual <= 100)

    hooked, plain = Job(lab, coordinator), Job(lab, None)
    coordinator.wait_for_agents(1)
    usual, added, error = compare(hooked, plain, "small", 4000)
    measured = f"{added:.1f} ± {error:.1f} µs a step"
    yield Row("`run`: idle", "≤ 10 µs", measured, f"a step of {usual:.0f} µs", added <= 10)

    (agent,) = agent_pids(lab, hooked.process)
    hook, agent_mib = hooked.process.memory_mib() - plain.process.memory_mib(), resident_mib(agent)
    measured = f"{hook + agent_mib:.1f} MiB: agent {agent_mib:.1f}, hook {hook:.1f}"
    beside = f"a job of {plain.process.memory_mib():.0f} MiB"
    yield Row("`run`: resident memory", "≤ 30 MiB more", measured, beside, hook + agent_mib <= 30)

    windows = [hooked.open_window(), plain.open_window()]
    usual, added, error = compare(hooked, plain, "large", 50)
    for window in windows:
        window.kill()
    measured = f"{added / usual:.1%} ± {error / usual:.1%}"
    beside = f"a traced step of {usual / 1000:.1f} ms"
    yield Row("`run`: in a window", "≤ 2% beyond the tracer", measured, beside, added <= 0.02 * usual)


def beside_plain_pytorch(lab: Lab) -> Iterator[Row]:
    program: list[Arg] = [python_with_torch(NEWEST), "-c", torch_job()]
    coordinator = Coordinator(lab)
    hooked, plain = Job(lab, coordinator, program), Job(lab, None, program)
    hooked.block("small", 100)
    coordinator.wait_for_agents(1)
    usual, added, error = compare(hooked, plain, "small", 1500)
    measured = f"{added:.1f} ± {error:.1f} µs a step"
    yield Row("`run` on PyTorch", "≤ 20 µs", measured, f"a step of {usual:.0f} µs", added <= 20)
