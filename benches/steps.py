"""How long `capture --steps` takes under `sliceprof run`, on a real JAX job of two ranks."""

import statistics
import sys
from collections.abc import Iterator

from harness import Coordinator, Lab, free_port
from harness.lab import Arg
from harness.run import NO_TRIGGER, run, wait_for_status
from harness.stalls import TRANSFORMER
from measure import Row, timed

RANKS, STEPS, RUNS = 2, 5, 10


def under_run(parent: Lab) -> Iterator[Row]:
    for device_ms in (100, 500):
        with Lab(parent.folder / str(device_ms), parent.binaries) as lab:
            yield five_steps(lab, device_ms)


def five_steps(lab: Lab, device_ms: int) -> Row:
    coordinator = Coordinator(lab)
    job: list[Arg] = [sys.executable, TRANSFORMER, "--size", RANKS, "--peers", f"127.0.0.1:{free_port()}"]
    job += ["--device-ms", device_ms, "--input-ms", 0, "--seconds", 900]
    for rank in range(RANKS):
        run(lab, *job, "--rank", rank, coordinator=coordinator, flags=NO_TRIGGER)
    status = wait_for_status(
        coordinator, lambda now: now["ranks"] and (now["ranks"][0]["step"] or 0) > 30, "steps"
    )
    step_ms = status["ranks"][0]["step_time_ms"]

    times = [
        timed(coordinator.start("capture", "--job", "train", "--steps", STEPS)).seconds * 1000
        for _ in range(RUNS)
    ]
    limit = 8 * step_ms + 200
    return Row(
        f"`capture --steps {STEPS}` on steps of {step_ms:.0f} ms: median; worst of {RUNS}",
        f"eight steps and 200 ms, or {limit:.0f} ms",
        f"{statistics.median(times):.0f}; {max(times):.0f} ms",
        "",
        max(times) <= limit,
    )
