"""The README's demo runs to its end. `tests/live/test_demo.py` holds its figures against the job's own."""

import re

from harness.demo import run_demo


def test_the_demo_captures_every_host_and_then_names_a_hang_and_cleans_up(lab):
    result = run_demo(lab, lab.folder / "demo-logs")

    assert result.status == 0, result
    assert re.search(
        r"job transformer hangs.*\(rank 1\) is in pause \(transformer\.py:\d+\)", result.stdout
    ), result
    assert not list(lab.folder.glob("sliceprof-demo-*"))
    traces = sorted(lab.folder.glob("demo-logs/plugins/profile/*/*.xplane.pb"))
    assert [trace.name.rpartition("-")[2] for trace in traces] == [f"rank{n}.xplane.pb" for n in range(4)]
