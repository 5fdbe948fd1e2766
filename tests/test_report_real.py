"""Reports and exports of real traces, checked against XProf and JAX's own reader.

SLICEPROF_TRACES names a folder of public traces from real accelerators. They are not in the repository.
"""

import json
import shutil
from pathlib import Path

import pytest
from harness.exports import assert_same_events
from harness.tools import real_traces
from xprof.convert.raw_to_tool_data import xspace_to_tool_data

READABLE = ["tpu-v6e-inference", "amd-mi300-conv", "amd-mi300-attention", "nvidia-gpu-tf-one-step"]


@pytest.fixture
def real(tmp_path):
    """Copies a trace, because XProf writes caches beside what it reads."""
    return lambda name: Path(shutil.copy(Path(real_traces(), f"{name}.xplane.pb"), tmp_path))


def xprof(tool, trace):
    return json.loads(xspace_to_tool_data([str(trace)], tool, {})[0])


def xprof_step_time(trace):
    analysis = next(
        table["p"] for table in xprof("overview_page", trace) if "steptime_ms_average" in table.get("p", {})
    )
    return float(analysis["steptime_ms_average"])


@pytest.mark.parametrize("name", READABLE[:3])
def test_top_ops_agree_with_xprof(sliceprof, real, name):
    trace = real(name)
    ours = sliceprof("report", trace, "--json").json["top_ops"]
    table = xprof("hlo_stats", trace)
    rows = [
        {column["id"]: cell["v"] for column, cell in zip(table["cols"], row["c"], strict=True)}
        for row in table["rows"]
    ]
    theirs = sorted(
        (row for row in rows if row["hlo_op_name"] != "IDLE"), key=lambda row: -row["total_self_time"]
    )

    assert [(op["name"], op["occurrences"]) for op in ours[:10]] == [
        (op["hlo_op_name"], op["occurrences"]) for op in theirs[:10]
    ]
    assert [op["self_time_us"] for op in ours] == pytest.approx(
        [op["total_self_time"] for op in theirs], rel=0.01, abs=0.001
    )


def test_step_time_agrees_with_xprof(sliceprof, real):
    trace = real("nvidia-gpu-tf-one-step")
    ours = sliceprof("report", trace, "--json").json

    assert ours["step_time_ms"] == pytest.approx(xprof_step_time(trace), rel=0.01)


@pytest.mark.parametrize("name", READABLE)
def test_an_export_holds_every_event_of_its_source(sliceprof, real, name, tmp_path):
    trace = real(name)

    assert sliceprof("export", trace, "-o", tmp_path / "out.pftrace").status == 0
    assert_same_events(tmp_path / "out.pftrace", [trace])


def test_a_trace_mangled_by_a_text_codec_is_named(sliceprof, real, tmp_path):
    real("tpu-v6e-corrupt-utf8")
    assert sliceprof("report", tmp_path).status == 1
    real("tpu-v6e-inference")
    done = sliceprof("report", tmp_path)

    assert done.status == 3
    assert "tpu-v6e-corrupt-utf8.xplane.pb" in done.stdout and "copy-done.4" in done.stdout
