"""`sliceprof report` on raw TPU and GPU layouts, and on recorded jobs, whose answers are known."""

from pathlib import Path

import pytest
from corpus.layouts import LAYOUTS
from harness.tools import real_traces


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_raw_device_layout_gets_its_step_time_and_its_slow_host(sliceprof, tmp_path, name):
    truth = LAYOUTS[name].write(tmp_path / name)

    report = sliceprof("report", tmp_path / name, "--json").json

    assert report["step_time_ms"] == pytest.approx(truth.step_ms, rel=0.001)
    assert truth.steps - 5 <= len(report["compared_steps"]) <= truth.steps
    if truth.kind is None:
        assert (report["verdict"], report["findings"]) == ("healthy", []), report["finding"]
    else:
        (found,) = report["findings"]
        assert (found["kind"], found["hosts"]) == (truth.kind, truth.hosts)
        assert found["lost_ms_per_step"] == pytest.approx(truth.lost_ms_per_step, rel=0.02)
        assert found["share"] == pytest.approx(truth.share, rel=0.02)


@pytest.mark.parametrize(
    ("job", "kind", "hosts", "lost_ms"),
    [
        ("slow-rank", "slow_host", ["rank000"], 22_900),
        ("heavy-stage", "uneven_stages", ["rank006", "rank007"], 330),
    ],
)
def test_bytedances_jobs_get_their_authors_answers(sliceprof, job, kind, hosts, lost_ms):

    report = sliceprof("report", Path(real_traces(), "bytedance", job), "--json").json

    first = report["findings"][0]
    assert (first["kind"], first["hosts"]) == (kind, hosts)
    assert first["lost_ms_per_step"] == pytest.approx(lost_ms, rel=0.25)
    assert [slow["host"] for slow in report["stragglers"]] == (hosts if kind == "slow_host" else [])
