"""What the hook adds to a window, read back with JAX's own reader, and its CPU counters."""

import signal
import sys
from collections import Counter

import pytest
from harness import Outcome, free_port
from harness.exports import events
from harness.run import NO_TRIGGER, run

from sliceprof.hook.cpu import Meter

JOB = """
import concurrent.futures, ctypes, gc, queue, time
import jax, numpy as np
from jax._src import dispatch

def state():
    return len(gc.callbacks), gc.isenabled(), queue.Queue._put, dispatch.log_elapsed_time

def fetch_shard():
    time.sleep(0.1)

def decode():
    ctypes.PyDLL(None).usleep(200_000)  # keeps the GIL

@jax.jit
def fresh_shape(x):
    return x + 1

pool = concurrent.futures.ThreadPoolExecutor(2)
pool.submit(time.sleep, 600)
fresh_shape(np.ones(1))
before, wrapped_steps = state(), 0
print("ready", flush=True)
for step in range(2, 10**6):
    with jax.profiler.StepTraceAnnotation("train", step_num=step):
        pool.submit(fetch_shard).result()
        decode()
        fresh_shape(np.ones(step))
        gc.collect(1)
    wrapped_steps += state() != before
    if wrapped_steps == 6:
        print("stepped", flush=True)
    if wrapped_steps and state() == before:
        print("restored", flush=True)
"""


def test_a_direct_capture_holds_the_hooks_events_and_the_job_is_as_it_was_afterwards(lab):
    (lab.folder / "job.py").write_text(JOB)
    port = free_port()
    job = run(lab, sys.executable, lab.folder / "job.py", flags=["--port", port, *NO_TRIGGER])
    job.wait_to_say("ready")
    client = lab.start(
        "capture", "--service_addr", f"127.0.0.1:{port}", "--logdir", "logs", "--duration", "60s", "--json"
    )
    job.wait_to_say("stepped")
    client.signal(signal.SIGINT)
    capture = Outcome(client)

    assert capture.outcomes == ["captured"], capture
    (trace,) = capture.session.glob("*.xplane.pb")
    found = events(trace)
    names = Counter(event.name.removeprefix("sliceprof: ") for event in found)
    assert {"waiting for fetch_shard (job.py:10)", "compilation of fresh_shape"} <= set(names)
    assert names["garbage collection"] and names["CPU"]
    assert not [name for name in names if "(threading.py:" in name]
    kept = [dict(event.stats) for event in found if event.name == "sliceprof: a call that keeps the GIL"]
    # Load can only lengthen the 200 ms for which the job keeps it.
    assert max(stats["began_late_ns"] for stats in kept) >= 100e6
    job.wait_to_say("restored")
    assert "sliceprof:" not in job.stderr


V1 = "nr_periods 9\nnr_throttled 4\nthrottled_time {}000\n"
V2 = "usage_usec 77\nnr_periods 9\nnr_throttled 4\nthrottled_usec {}\n"


@pytest.mark.parametrize(
    ("cgroup", "root", "filesystem", "stat", "limited"),
    [
        ("0::/", "/", "cgroup2 cgroup rw,nsdelegate", V2, ""),
        ("0::/job_7/step_0/task_1", "/", "cgroup2 cgroup2 rw", V2, "job_7"),
        ("5:cpuset:/\n4:cpu,cpuacct:/docker/ab\n0::/", "/docker/ab", "cgroup cgroup rw,cpu,cpuacct", V1, ""),
    ],
    ids=["v2 in a container", "v2 with the limit on a parent", "v1 in a container"],
)
def test_throttling_is_read_from_the_cgroup_that_has_the_limit(
    tmp_path, cgroup, root, filesystem, stat, limited
):
    mount = tmp_path / "cgroups"
    (mount / limited).mkdir(parents=True)
    (tmp_path / "cgroup").write_text(cgroup + "\n")
    (tmp_path / "mountinfo").write_text(
        f"30 24 0:27 / {tmp_path}/cpuset rw,nosuid shared:9 - cgroup cgroup rw,cpuset\n"
        f"31 24 0:28 {root} {mount} ro,nosuid master:10 - {filesystem}\n"
    )
    (mount / limited / "cpu.stat").write_text(stat.format(500))
    meter = Meter(str(tmp_path))
    (mount / limited / "cpu.stat").write_text(stat.format(750))

    assert meter.advance() == {"throttled_ns": 250_000}


def test_counters_that_the_kernel_does_not_give_are_left_out(tmp_path):
    assert Meter(str(tmp_path)).advance() == {}
