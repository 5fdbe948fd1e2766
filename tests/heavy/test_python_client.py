"""The Python package under real TensorFlow and real Nsight Systems. Run with tests/heavy/run."""

import subprocess
import sys

import pytest
from harness import Coordinator, Outcome, free_port, need
from harness.heavy import installed
from harness.injob import PACKAGE, listening_agents, manifests

MONITORED_SESSION = """
import sys, time
import sliceprof, tensorflow.compat.v1 as tf
import tensorflow

tf.disable_eager_execution()
tensorflow.profiler.experimental.server.start(int(sys.argv[1]))
train = tf.assign_add(tf.train.get_or_create_global_step(), 1)
hook = sliceprof.PeriodicHook(save_steps=50, duration_secs=0.3)
with tf.train.MonitoredSession(hooks=[hook.session_run_hook()]) as session:
    while True:
        session.run(train)
        time.sleep(0.02)
"""

# With no GPU, nsys sees no cudaProfilerStart. An NVTX range opens and closes its capture in the same way.
CUDART_AS_NVTX = """
#include <nvtx3/nvToolsExt.h>
int cudaProfilerStart(void) { nvtxRangePushA("steps"); return 0; }
int cudaProfilerStop(void) { nvtxRangePop(); return 0; }
"""

WINDOWS = """
import time, sliceprof
profiler = sliceprof.Profiler("nsys", steps=2, period=5)
for step in range(5 * {}):
    profiler.step(step)
    time.sleep(0.1)
"""


def served(lab):
    coordinator, port, endpoint = Coordinator(lab), free_port(), f"127.0.0.1:{free_port()}"
    listening_agents(coordinator, [f"127.0.0.1:{port}"], [endpoint])
    return coordinator, port, PACKAGE | {"SLICEPROF_AGENT": endpoint}


def test_the_hook_captures_a_monitored_session_by_its_global_step(lab):
    coordinator, port, env = served(lab)
    lab.spawn("job", installed("tf/bin/python"), "-c", MONITORED_SESSION, port, env=env)

    session = manifests(coordinator.logdir)[0]
    assert session["state"] == "succeeded"
    # TensorFlow may read the global step before or after the same run raises it.
    assert session["trigger"] in [f"the job's periodic hook at step {step}" for step in (50, 51, 52)]


@pytest.mark.parametrize(("end", "ranges"), [("repeat:async", 2), ("stop", 1)])
def test_each_range_under_nsys_gives_a_session_with_a_report_that_nsys_opens(lab, end, ranges):
    nsys = installed("nsys/*/host/target-*/nsys")
    build = [need("cc"), "-shared", "-fPIC", f"-I{nsys.parent}/nvtx/include", "-xc", "-", "-ldl"]
    subprocess.run([*build, "-o", lab.folder / "libcudart.so"], input=CUDART_AS_NVTX.encode(), check=True)
    coordinator, port, env = served(lab)
    env |= {"SLICEPROF_PORT": str(port), "HOME": str(lab.folder), "LD_LIBRARY_PATH": str(lab.folder)}
    env |= {"NSYS_NVTX_PROFILER_REGISTER_ONLY": "0"}
    flags = ["-s", "none", "--trace=osrt,nvtx", "--capture-range=nvtx", "--nvtx-capture=steps"]
    flags += [f"--capture-range-end={end}", "-o", "report"]

    job = Outcome(
        lab.spawn("job", nsys, "profile", *flags, sys.executable, "-c", WINDOWS.format(ranges), env=env)
    )

    assert job.status == 0 and "not delivered" not in job.stdout + job.stderr, job
    sessions = manifests(coordinator.logdir, ranges)
    assert len({session["targets"][0]["sha256"] for session in sessions}) == ranges
    for session in sessions:
        export = ["export", "--type=sqlite", f"--output={lab.folder / session['id']}"]
        opened = Outcome(lab.spawn("nsys", nsys, *export, session["path"] / "worker-0.nsys-rep", env=env))
        assert opened.status == 0, opened
