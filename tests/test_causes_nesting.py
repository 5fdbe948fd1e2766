"""The cause is the innermost event, though those that are open at an edge of the window are lost."""

import pytest
from harness.made_up import DISPATCH_MS, START, Host, Op, environment

STEPS, STEP_MS, LOAD_MS = 30, 100, 95
STACK = [
    "<module> (train.py:16)",
    "main (train.py:13)",
    "write_metrics (train.py:6)",
    "emit (metrics/io.py:3)",
]


def starved_host():
    host = Host()
    for step in range(STEPS):
        launch = 1 + step * STEP_MS + LOAD_MS
        host.marker(step, launch, DISPATCH_MS)
        host.run("jit_step", 7, [Op("dot.1", "", launch, STEP_MS - LOAD_MS)])
    return host


def cause(sliceprof, folder, host):
    (folder / "w-0.xplane.pb").write_bytes(bytes(host) + environment(START))
    (finding,) = sliceprof("report", folder, "--json").json["findings"]
    assert finding["kind"] == "host_bound"
    return finding["cause"]


@pytest.mark.parametrize("still_open", [1, 2])
def test_callers_that_the_hook_had_not_ended_as_the_window_closed_are_not_the_cause(
    sliceprof, tmp_path, still_open
):
    """As in real windows, each frame begins anew every 100 ms, and the last ones lack their callers."""
    host = starved_host()
    for piece in range(STEPS):
        for depth, frame in enumerate(STACK):
            if piece < STEPS - 1 or depth >= still_open:
                host.add("sliceprof", f"sliceprof: {frame}", piece * 100 + depth / 1e3, 99.99 - depth / 500)

    assert cause(sliceprof, tmp_path, host) == "write_metrics (train.py:6)"


@pytest.mark.parametrize(
    ("outer", "inner"), [("epoch", "load_batch"), ("$train.py:20 train_epoch", "$data.py:7 load_batch")]
)
def test_an_epoch_is_not_the_cause_because_the_first_and_the_last_are_lost(sliceprof, tmp_path, outer, inner):
    host = starved_host()
    for first in range(3, 27, 4):
        host.add("python", outer, 0.9 + first * STEP_MS, 4 * STEP_MS - 0.01)
    for step in range(STEPS):
        host.add("python", inner, 1 + step * STEP_MS, LOAD_MS)

    assert cause(sliceprof, tmp_path, host) == inner
