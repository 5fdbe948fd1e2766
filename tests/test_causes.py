"""Causes with names: a real job with no annotation, under `sliceprof run`."""

import contextlib
import json
import os
import sys
from pathlib import Path

import pytest
from harness import ROOT, CannotRunHereError, Coordinator, Lab, wait_for
from harness.run import RunJob

from sliceprof.hook.cpu import cpu_cgroups

SCRIPT = ROOT / "tests/lab/jobs/transformer.py"


def place(function, code):
    """As a cause should name the one line of the job that holds this code."""
    (line,) = [n for n, text in enumerate(SCRIPT.read_text().splitlines(), 1) if code in text]
    return f"{function} (transformer.py:{line})"


READER = place("read_batches", "time.sleep((args.fault_ms")
STARVED = f"{place('next_batch', 'self.batches.get()')} waiting for {READER}"
COLLECTING = f"garbage collection at {place('pause', '    gc.collect()')}"


class Transformer(RunJob):
    def __init__(self, lab):
        self.control, self.log = lab.folder / "control.json", lab.folder / "steps-2.jsonl"
        flags = ["--control", self.control, "--device-ms", 60, "--input-ms", 5, "--seconds", 1800]
        flags += ["--fault-from", 0, "--eval-every", 10**6, "--checkpoint-every", 10**6]
        super().__init__(
            Coordinator(lab, "--stall-after", "0"),
            SCRIPT,
            4,
            lambda rank: [*flags, "--truth", lab.folder / f"steps-{rank}.jsonl"],
        )
        self.wait_until_ready()

    def steps(self):
        return [json.loads(line) for line in self.log.read_text().split("\n")[:-1]]

    def plant(self, **flags):
        """Returns after five steps with the fault. The first four batches were read before a slow input."""
        self.control.write_text(json.dumps(flags))
        until = len(self.steps()) + (10 if flags["fault"] == "input" else 6)
        wait_for(lambda: len(self.steps()) >= until, "steps with the fault", 120, every=0.1)

    def capture(self, steps):
        """A window as long as the job's last steps took, however fast the machine is."""
        log = self.steps()
        seconds = (log[-1]["time"] - log[-5]["time"]) / 4 * (steps + 2)
        return self.coordinator.capture("--duration", f"{seconds * 1000:.0f}ms")

    def report(self, steps=12):
        capture = self.capture(steps)
        assert capture.outcomes == ["captured"] * 4, capture
        report = self.coordinator.lab.start("report", capture.session, "--json")
        assert report.wait() == 0
        report = json.loads(report.stdout)
        assert capture.json["finding"] == report["finding"]
        return report


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    with Lab(tmp_path_factory.mktemp("causes")) as lab:
        job = Transformer(lab)
        yield job
        assert not [rank.stderr for rank in job.ranks if "sliceprof:" in rank.stderr]


def test_slow_input_on_every_rank_is_named_with_the_function_that_reads(job):
    job.plant(fault="input", fault_ms=400, fault_rank=-1)

    report = job.report(8)

    assert report["findings"][0]["cause"] == STARVED, report["finding"]


def test_slow_input_on_one_rank_is_named_with_the_function_that_reads(job):
    job.plant(fault="input", fault_ms=400)

    report = job.report(8)

    finding = report["findings"][0]
    assert (finding["kind"], finding["ranks"], finding["cause"]) == ("slow_host", [2], STARVED), finding
    waits = sorted(step["input_wait_ms"] for step in job.steps()[-5:])
    assert report["straggler"]["cause_ms"] == pytest.approx(waits[2], rel=0.3)
    assert report["straggler"]["cpu_delay"] is None


@pytest.mark.parametrize(
    ("fault", "every", "cause"),
    [
        ("gc", 4, COLLECTING),
        ("checkpoint", 4, place("save_checkpoint", "time.sleep(milliseconds / 1000)")),
        ("recompile", 1, f"compilation of length_stats at {place('pause', 'length_stats(np.ones')}"),
    ],
    ids=["gc", "checkpoint", "recompile"],
)
def test_a_pause_is_named_with_its_function_and_line(job, fault, every, cause):
    # With next to no device time, the compiler cannot hide behind it on a fast machine.
    job.plant(fault=fault, fault_ms=1000, fault_every=every, device_ms=1)

    report = job.report(16)

    finding = report["findings"][0]
    assert (finding["ranks"], finding["cause"]) == ([2], cause), report["finding"]


def test_an_annotation_keeps_its_place_as_the_cause(job):
    job.plant(fault="input", fault_ms=400, annotate=True)
    assert job.report(6)["findings"][0]["cause"] == "next_batch"


@contextlib.contextmanager
def cpu_limit(pid, share):
    """Moves the process to a new cgroup below its own, and back."""
    parent = Path((cpu_cgroups(f"/proc/{pid}") or ["/nonexistent"])[-1])
    group, quota = parent / f"sliceprof-test-{pid}", int(share * 100_000)
    with contextlib.ExitStack() as undo:
        try:
            group.mkdir()
            undo.callback(group.rmdir)
            if (group / "cpu.max").exists():
                (group / "cpu.max").write_text(f"{quota} 100000")
            else:
                (group / "cpu.cfs_quota_us").write_text(str(quota))
            (group / "cgroup.procs").write_text(str(pid))
            undo.callback((parent / "cgroup.procs").write_text, str(pid))
        except OSError as error:
            raise CannotRunHereError(
                f"this machine does not let the test limit a cgroup's CPU: {error}"
            ) from error
        yield


def test_a_rank_at_its_cpu_limit_is_said_to_be_throttled(job):
    with cpu_limit(job.ranks[2].child.pid, 0.15):
        job.plant(fault="gc", fault_ms=100, fault_every=1)
        report = job.report(6)

    assert report["findings"][0]["ranks"] == [2], report["finding"]
    delay = report["straggler"]["cpu_delay"]
    assert delay["kind"] == "throttling" and delay["ms_per_step"] > 3 * delay["peer_ms_per_step"]
    assert "CPU limit" in report["finding"] and "CPU limit" in report["findings"][0]["advice"]


def test_a_rank_beside_busy_processes_is_said_to_wait_for_a_cpu(job, lab):
    cpus = os.sched_getaffinity(0)
    threads = [int(task.name) for task in Path(f"/proc/{job.ranks[2].child.pid}/task").iterdir()]
    busy = [lab.spawn("busy", sys.executable, "-c", "while True: pass") for _ in range(2)]

    def pin(ids, to):
        for thread in ids:
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(thread, to)

    pin([*threads, *(process.child.pid for process in busy)], {max(cpus)})
    try:
        job.plant(fault="gc", fault_ms=500, fault_every=1)
        report = job.report(6)
    finally:
        pin(threads, cpus)

    assert report["findings"][0]["ranks"] == [2], report["finding"]
    assert report["straggler"]["cpu_delay"]["kind"] == "run_queue", report["finding"]


@pytest.mark.parametrize("python_tracer", [0, 1])
def test_the_hooks_events_do_not_fill_the_trace_of_a_hung_job(job, python_tracer):
    """It comes last, since the job does not recover."""
    job.control.write_text(json.dumps({"fault": "hang-lock", "device_ms": 1}))

    def is_empty():
        flags = ["--duration", "800ms", "--python_tracer_level", python_tracer]
        return job.coordinator.capture(*flags).outcomes == ["empty"] * 4

    assert wait_for(is_empty, "a window after the last step")
