"""What watching costs a PyTorch step: under `sliceprof run`, and under TraceML.

The method is that of `run_overhead`, so neither is charged for what its threads do between blocks.
"""

import json
import signal
from collections.abc import Iterator

import peers
from harness import Coordinator, Lab, free_port
from harness.run import wait_for_status
from measure import Row
from run_overhead import PAIRS, Job, compare, torch_job

PACKAGES = ["traceml-ai==0.5.0", "msgspec==0.23.0"]
# Its cheapest mode times whole steps, as `run` does. Its default also times their phases.
MODES = ["manual", "auto"]
BLOCK = 200
STEPS = PAIRS * BLOCK
# It sends its figures only to this aggregator.
SETUP = """
import traceml_ai as traceml
aggregator = dict(aggregator_host="127.0.0.1", aggregator_port={port}, on_missing_aggregator="raise")
traceml.init(mode={mode!r}, session_id={mode!r}, logs_dir="traceml", **aggregator)
"""


def beside_traceml(lab: Lab) -> Iterator[Row]:
    tools = peers.environment("traceml", PACKAGES, with_torch=True)
    program = [str(tools / "python"), "-c"]
    coordinator, plain = Coordinator(lab), Job(lab, None, [*program, torch_job()])
    hooked = Job(lab, coordinator, [*program, torch_job()])
    usual, ours, error = compare(hooked, plain, "small", BLOCK)
    wait_for_status(coordinator, lambda now: now["ranks"][0]["step"] >= STEPS, "every step to be counted")
    hooked.process.kill()

    def under_traceml(mode: str) -> tuple[float, float, int]:
        """What it adds to a step, the error of that, and the steps that it counted."""
        port = free_port()
        flags = ["--logs-dir", "traceml", "--run-name", mode, "--aggregator-bind-host", "127.0.0.1"]
        aggregator = lab.spawn("aggregator", tools / "traceml", "serve", *flags, "--aggregator-port", port)
        script = torch_job(SETUP.format(mode=mode, port=port), "with traceml.trace_step(model)")
        watched = Job(lab, None, [*program, script])
        _, added, error = compare(watched, plain, "small", BLOCK)
        for process in (watched.process, aggregator):
            process.signal(signal.SIGINT)
            process.wait()
        summary = json.loads((aggregator.stem.parent / f"traceml/{mode}/final_summary.json").read_text())
        return added, error, summary["step_time"]["metadata"]["training_total_steps"]

    results = {mode: under_traceml(mode) for mode in MODES}
    beside = [
        f"{mode} mode: {added:.0f} ± {error:.0f} µs, {counted:,} steps counted"
        for mode, (added, error, counted) in results.items()
    ]
    yield Row(
        f"Watching a PyTorch step of {usual:.0f} µs",
        "half of TraceML's cost",
        f"{ours:.0f} ± {error:.0f} µs, {STEPS:,} steps counted",
        f"TraceML's {'; '.join(beside)}",
        all(2 * ours <= added and counted == STEPS for added, _, counted in results.values()),
    )
