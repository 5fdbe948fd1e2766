"""A PyTorch/XLA job that nobody edited, under `sliceprof run`. Run with tests/heavy/run."""

import signal

import pytest
from harness import Coordinator, Outcome
from harness.heavy import installed
from harness.run import run, wait_for_status

JOB = """
import contextlib, itertools, signal, sys, threading, time
import torch, torch_xla
import torch_xla.debug.profiler as xp

orders = []
signal.signal(signal.SIGUSR1, lambda *_: orders.append(trace_itself))
signal.signal(signal.SIGUSR2, lambda *_: orders.append(read_batch))

def trace_itself():
    xp.start_trace("own")
    xp.stop_trace()
    print("traced", flush=True)

def read_batch():
    threading.Event().wait()

is_marked = sys.argv[1] == "marked"
weights = torch.ones(128, 128, device=torch_xla.device())
for step in itertools.count(1_000_000):
    with xp.StepTrace("train", step_num=step) if is_marked else contextlib.nullcontext():
        weights = torch.tanh(weights @ weights)
        time.sleep(0.05)
    if not is_marked:
        torch_xla.sync()
    while orders:
        orders.pop()()
"""


@pytest.mark.parametrize("loop", ["marked", "plain"])
def test_it_has_steps_captures_its_own_trace_and_stacks(lab, loop):
    python, coordinator = installed("torch/bin/python"), Coordinator(lab, "--stall-after", "5s")
    (script := lab.folder / "train.py").write_text(JOB)
    env = {"PJRT_DEVICE": "CPU", "LD_LIBRARY_PATH": str(python.parents[1] / "lib")}
    job = run(lab, python, script, loop, coordinator=coordinator, flags=["--slow-steps", 0], env=env)

    (rank,) = wait_for_status(coordinator, lambda now: now["history"], "steps", seconds=300)["ranks"]
    assert rank["step_time_ms"] >= 50 and (rank["step"] > 1_000_000) == (loop == "marked")

    flags = ["--job", "train", "--open-ended", "--json"]
    capture = lab.start("capture", *coordinator.reach, *flags)
    wait_for_status(coordinator, lambda now: now["ranks"][0]["step"] > rank["step"] + 60, "a window")
    job.signal(signal.SIGUSR1)
    job.wait_to_say("traced")
    assert Outcome(capture, 60).outcomes == ["captured"]
    assert list(lab.folder.glob("**/own/**/*.xplane.pb"))

    job.signal(signal.SIGUSR2)
    status = wait_for_status(coordinator, lambda now: now["state"] == "stalled", "the hang")
    (hang,) = status["incidents"]
    assert hang["ranks"] == [] and "read_batch (train.py:16)" in hang["cause"]
    assert "sliceprof:" not in job.stderr
