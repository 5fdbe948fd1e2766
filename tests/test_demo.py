import re
import sys

import pytest
from harness import ROOT, Outcome
from harness.viewer import XProf


def test_the_demo_captures_four_hosts_names_the_slow_one_and_cleans_up(lab, sliceprof):
    logdir = lab.folder / "demo-logs"
    env = {"SLICEPROF_BINARIES": str(lab.binaries), "PYTHONPATH": str(ROOT / "lab")}

    result = Outcome(lab.spawn("demo", sys.executable, ROOT / "examples/demo.py", logdir, env=env), 300)

    assert result.status == 0, result
    finding = result.stdout.splitlines()[-1]
    assert finding.startswith("worker-2 holds the job up") and "_batch" in finding
    own_step_ms = int(re.search(r"a step every (\d+) ms", result.stderr)[1])
    report = sliceprof("report", logdir, "--json").json
    assert report["step_time_ms"] == pytest.approx(own_step_ms, rel=0.1)
    assert len(report["compared_steps"]) >= 10
    assert not list(lab.folder.glob("sliceprof-demo-*"))
    xprof = XProf(lab, logdir)
    assert [xprof.hosts(run) for run in xprof.runs()] == [[f"worker-{rank}" for rank in range(4)]]
