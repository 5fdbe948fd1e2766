"""Traces of a job with no annotation, under `sliceprof run`, so that the hook's events are in them."""

import contextlib
import json
import os
import statistics
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from harness import CannotRunHereError, Coordinator, Lab, wait_for
from harness.lab import Arg
from harness.run import RunJob
from harness.stalls import TRANSFORMER, place

from recordings.scene import Scene, Stage, keep

CULPRIT = 2
PLACES = {
    function: place(function, code, TRANSFORMER)
    for function, code in [
        ("read_batches", "else args.input_ms) / 1000)"),
        ("next_batch", "self.batches.get()"),
        ("save_checkpoint", "time.sleep(milliseconds / 1000)"),
    ]
} | {
    "gc": place("pause", "    gc.collect()", TRANSFORMER),
    "recompile": place("pause", 'self.step, "f4"))', TRANSFORMER),
}


class Transformer(RunJob):
    """`flags` are those of `sliceprof run`."""

    def __init__(self, lab: Lab, device_ms: int = 60, stall_after: str = "0", **options: Any) -> None:
        self._control, self._log = lab.folder / "control.json", lab.folder / f"steps-{CULPRIT}.jsonl"
        args: list[Arg] = ["--control", self._control, "--device-ms", device_ms, "--input-ms", 5]
        args += ["--seconds", 1800, "--fault-from", 0, "--eval-every", 10**6, "--checkpoint-every", 10**6]
        super().__init__(
            Coordinator(lab, "--stall-after", stall_after),
            options.pop("script", TRANSFORMER),
            4,
            lambda rank: [*args, "--truth", lab.folder / f"steps-{rank}.jsonl"],
            **options,
        )
        self.wait_until_ready()

    def steps(self) -> list[Any]:
        """What the culprit has measured of each."""
        return [json.loads(line) for line in self._log.read_text().split("\n")[:-1]]

    def plant(self, **flags: object) -> None:
        self._control.write_text(json.dumps(flags))

    def take_steps(self, count: int) -> None:
        until = len(self.steps()) + count
        wait_for(lambda: len(self.steps()) >= until, f"{count} steps", 120, every=0.1)


def cpu_cgroup(pid: int) -> Path:
    """Where systemd and container runtimes mount it, for cgroup v1 or else v2."""
    groups = dict(line.split(":", 2)[1:] for line in Path(f"/proc/{pid}/cgroup").read_text().splitlines())
    controller = next((name for name in groups if "cpu" in name.split(",")), "")
    return Path("/sys/fs/cgroup", controller, groups[controller].lstrip("/"))


@contextlib.contextmanager
def cpu_limit(job: Transformer) -> Iterator[None]:
    """Moves the culprit to a new cgroup below its own, with 15% of a core, and back."""
    pid = job.ranks[CULPRIT].child.pid
    parent = cpu_cgroup(pid)
    group = parent / f"sliceprof-test-{pid}"
    with contextlib.ExitStack() as undo:
        try:
            group.mkdir()
            undo.callback(group.rmdir)
            if (group / "cpu.max").exists():
                (group / "cpu.max").write_text("15000 100000")
            else:
                (group / "cpu.cfs_quota_us").write_text("15000")
            (group / "cgroup.procs").write_text(str(pid))
            undo.callback((parent / "cgroup.procs").write_text, str(pid))
        except OSError as error:
            raise CannotRunHereError(
                f"this machine does not let a cgroup's CPU be limited: {error}"
            ) from error
        yield


@contextlib.contextmanager
def busy_neighbours(job: Transformer) -> Iterator[None]:
    """Puts the culprit on one core with two busy loops."""
    cpus, lab = os.sched_getaffinity(0), job.coordinator.lab
    threads = [int(task.name) for task in Path(f"/proc/{job.ranks[CULPRIT].child.pid}/task").iterdir()]
    busy = [lab.spawn("busy", sys.executable, "-c", "while True: pass") for _ in range(2)]

    def pin(ids: list[int], to: set[int]) -> None:
        for thread in ids:
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(thread, to)

    pin([*threads, *(process.child.pid for process in busy)], {max(cpus)})
    try:
        yield
    finally:
        pin(threads, cpus)
        for process in busy:
            process.kill()


def scene(
    steps: int,
    beside: Callable[[Transformer], contextlib.AbstractContextManager[object]] = contextlib.nullcontext,
    **flags: Any,
) -> Scene:
    def play(job: Transformer, folder: Path) -> str | None:
        is_input = flags["fault"] == "input"
        with beside(job):
            job.plant(**flags)
            # The first four batches were read before a slow input.
            job.take_steps(10 if is_input else 6)
            log = job.steps()
            # As long as the last steps took, however fast the machine is.
            seconds = (log[-1]["time"] - log[-5]["time"]) / 4 * (steps + 2)
            capture = job.coordinator.capture("--duration", f"{seconds * 1000:.0f}ms")
            window = job.steps()[len(log) :]
            job.plant()
        waits = [step["input_wait_ms"] for step in window]
        keep(folder, capture.session, truth={"places": PLACES, "input_wait_ms": statistics.median(waits)})
        lost_ms = sum(waits if is_input else [step["pause_ms"] for step in window[:-1]])
        share = lost_ms / 1000 / (window[-1]["time"] - window[0]["time"])
        if capture.outcomes != ["captured"] * 4 or share < 0.3:
            return f"the outcomes were {capture.outcomes}, and the fault took {share:.0%} of the time"
        return None

    return play


# With next to no device time, a pause cannot hide behind it on a fast machine.
SCENES = {
    "starved": scene(8, fault="input", fault_ms=400, fault_rank=-1),
    "slow_input": scene(8, fault="input", fault_ms=400),
    "annotated": scene(6, fault="input", fault_ms=400, annotate=True),
    "gc": scene(12, fault="gc", fault_ms=1000, fault_every=4, device_ms=1),
    "checkpoint": scene(12, fault="checkpoint", fault_ms=1000, fault_every=4, device_ms=1),
    "recompile": scene(12, fault="recompile", fault_every=1, device_ms=1),
    "cpu_limit": scene(6, cpu_limit, fault="gc", fault_ms=100, fault_every=1),
    "busy_neighbours": scene(6, busy_neighbours, fault="gc", fault_ms=500, fault_every=1),
}
STAGES = [Stage(Transformer, {f"cause-{name}": play for name, play in SCENES.items()})]
