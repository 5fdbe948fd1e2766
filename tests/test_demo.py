import re
import sys

import pytest
from harness import ROOT, Outcome
from harness.viewer import XProf


def test_the_demo_names_a_slow_host_and_then_a_hang_and_cleans_up(lab, sliceprof):
    logdir = lab.folder / "demo-logs"
    env = {"SLICEPROF_BINARIES": str(lab.binaries), "PYTHONPATH": str(ROOT / "tests/lab")}

    result = Outcome(lab.spawn("demo", sys.executable, ROOT / "examples/demo.py", logdir, env=env), 300)

    assert result.status == 0, result
    assert re.search(
        r"rank2 holds the job up .*next_batch .* waiting for read_batches", result.stdout + result.stderr
    ), result
    assert "train is stalled" in result.stdout
    assert re.search(r" hang, .* 1 .*pause \(transformer\.py:\d+\)", result.stdout), result
    own_step_ms = int(re.search(r"a step every (\d+) ms", result.stderr)[1])
    report = sliceprof("report", logdir, "--json").json
    assert report["step_time_ms"] == pytest.approx(own_step_ms, rel=0.1)
    assert len(report["compared_steps"]) >= 10
    assert not list(lab.folder.glob("sliceprof-demo-*"))
    xprof = XProf(lab, logdir)
    (hosts,) = [xprof.hosts(run) for run in xprof.runs()]
    assert [host.rpartition("-")[2] for host in hosts] == [f"rank{rank}" for rank in range(4)]
