import re

import pytest
from harness.demo import run_demo


def test_the_demo_names_its_slow_host_and_gives_the_jobs_own_step_time(lab, sliceprof):
    result = run_demo(lab, lab.folder / "demo-logs")

    said = result.stdout + result.stderr
    assert re.search(r"rank2 holds the job up .*next_batch .* waiting for read_batches", said), result
    own_step_ms = int(re.search(r"a step every (\d+) ms", result.stderr)[1])
    report = sliceprof("report", lab.folder / "demo-logs", "--json").json
    assert report["step_time_ms"] == pytest.approx(own_step_ms, rel=0.1)
    assert len(report["compared_steps"]) >= 5
