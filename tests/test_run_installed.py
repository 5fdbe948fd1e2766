"""A job that pip has installed, as MaxText is, lies among its libraries. Its own line is still named."""

import sys

import pytest
from harness import Coordinator
from harness.run import run, wait_for_status

TRAINER = """
import sys
import jax, metrics

def write_metrics(loss):
    metrics.emit(loss, wait=float(open(sys.argv[1]).read() or 0))

def main():
    train_step, loss = jax.jit(lambda loss: loss + 1), 0.0
    for step in range(10**6):
        with jax.profiler.StepTraceAnnotation("train", step_num=step):
            loss = train_step(loss)
        write_metrics(float(loss))

if __name__ == "__main__":
    main()
"""
LIBRARY = "import time\ndef emit(value, wait):\n    print('waiting', wait, flush=True); time.sleep(wait)\n"
# As pip writes one for an entry point.
LAUNCHER = "import sys\nfrom trainer.train import main\nsys.exit(main())\n"
OWN_LINE = "write_metrics (train.py:6)"


@pytest.mark.parametrize("started_by", ["python -m", "its launcher"])
def test_a_window_a_pause_and_the_stacks_name_the_jobs_line(lab, started_by):
    site, launcher, wait = lab.folder / "site-packages", lab.folder / "bin/train", lab.folder / "wait"
    files = {site / "trainer/train.py": TRAINER, site / "metrics/__init__.py": LIBRARY, launcher: LAUNCHER}
    for file, text in files.items():
        file.parent.mkdir(parents=True)
        file.write_text(text)
    wait.write_text("0.1")
    coordinator = Coordinator(lab, "--stall-after", "0")
    command = ["-m", "trainer.train"] if started_by == "python -m" else [launcher]
    job = run(lab, sys.executable, *command, wait, coordinator=coordinator, env={"PYTHONPATH": str(site)})
    wait_for_status(coordinator, lambda now: now["ranks"] and now["ranks"][0]["step_time_ms"], "a step time")

    assert OWN_LINE in coordinator.capture("--duration", "3s").json["finding"]

    wait.write_text("1.5")
    wait_for_status(coordinator, lambda now: OWN_LINE in str(now["incidents"]), "a pause at the job's line")

    wait.write_text("1000")
    job.wait_to_say("waiting 1000")
    stacks = coordinator.capture("--backend", "stacks")
    report = coordinator.lab.start("report", stacks.session)
    assert report.wait() == 0
    assert f"{OWN_LINE}, at emit (metrics/__init__.py:3)" in report.stdout
