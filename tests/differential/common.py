"""What the programs share."""

import os
import re
import subprocess
import sys
import time
import traceback

import jax
import numpy as np

IS_UNDER_RUN = "SLICEPROF_HOOK_DIR" in os.environ
# Where `run` serves the profiler.
PORT = int(os.environ["DIFFERENTIAL_PORT"])


def start():
    """Brings up the backend. A comparison with a hook that has not started would prove nothing."""
    jax.devices()
    assert ("_sliceprof_hook.steps" in sys.modules) == IS_UNDER_RUN


def train(steps=5):
    step = jax.jit(lambda weights: (weights * 1.5 - 0.25, (weights**2).sum()))
    weights = np.arange(8, dtype="f4")
    for number in range(steps):
        with jax.profiler.StepTraceAnnotation("train", step_num=number):
            weights, loss = step(weights)
    print(bits(weights), bits(loss), flush=True)


def bits(array):
    return np.asarray(array).tobytes().hex()


def show(function, *args, **kwargs):
    """Prints the result of a call, or its whole traceback."""
    try:
        text = repr(function(*args, **kwargs))
    except BaseException:
        text = traceback.format_exc()
    print(re.sub(r"0x[0-9a-f]+|\d{12,}", "…", text), flush=True)


def wait_until(condition):
    while not condition():
        time.sleep(0.01)


def be_captured(*flags):
    """Under `run`, returns once a window is open that would outlast the test."""
    if IS_UNDER_RUN:
        target = ["--service_addr", f"127.0.0.1:{PORT}", "--logdir", "../../logs", "--duration", "280s"]
        command = [os.environ["DIFFERENTIAL_BINARY"], "capture", *target, *flags]
        # By way of a shell, so that the program has no child that it lacks alone.
        subprocess.run(["sh", "-c", '"$@" >>../../captures 2>&1 &', "sh", *command], check=True)
        wait_until(jax.profiler.TraceAnnotation.is_enabled)
