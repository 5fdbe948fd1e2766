import sys

from harness import ROOT, Outcome
from harness.viewer import XProf


def test_the_demo_captures_four_hosts_names_the_slow_one_and_cleans_up(lab):
    logdir = lab.folder / "demo-logs"
    env = {"SLICEPROF_BINARIES": str(lab.binaries), "PYTHONPATH": str(ROOT / "lab")}

    result = Outcome(lab.spawn("demo", sys.executable, ROOT / "examples/demo.py", logdir, env=env), 300)

    assert result.status == 0, result
    finding = result.stdout.splitlines()[-1]
    assert finding.startswith("worker-2 holds the job up") and "load_batch" in finding
    assert not list(lab.folder.glob("sliceprof-demo-*"))
    xprof = XProf(lab, logdir)
    assert [xprof.hosts(run) for run in xprof.runs()] == [[f"worker-{rank}" for rank in range(4)]]
