"""Reports and exports of real traces, checked against XProf and JAX's own reader.

SLICEPROF_TRACES names a folder of public traces from real accelerators. They are not in the repository.
"""

import html
import json
import re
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
def test_ops_memory_and_peaks_agree_with_xprof(sliceprof, real, name):
    trace = real(name)
    report = sliceprof("report", trace, "--json").json
    ours = report["top_ops"]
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
    for op, row in zip(ours, theirs, strict=True):
        # XProf has no line for a fusion whose instructions alone have one, and no cost for a call of BLAS.
        if line := html.unescape(re.sub("<[^>]*>", "", row["source_info"])):
            assert op["source"] == line
        elif "fusion" not in op["name"]:
            assert op["source"] is None
        if row["bound_by"] != "Unknown":
            seconds = row["avg_time"] / 1e6
            figures = row["model_flop_rate"] * 1e9 * seconds, row["measured_memory_bw"] * 2**30 * seconds
            assert (op["flops"], op["bytes_accessed"]) == pytest.approx(figures, rel=0.02), op

    allocators = xprof("memory_profile", trace)["memoryProfilePerAllocator"].values()
    fullest = max(
        (one["profileSummary"] for one in allocators), key=lambda s: int(s["peakStats"]["peakBytesInUse"])
    )
    (host,), chip, peaks = report["hosts"], report["chip"], xprof("roofline_model", trace)[0]["p"]
    assert host["peak_memory_bytes"] == int(fullest["peakStats"]["peakBytesInUse"])
    assert host["memory_capacity_bytes"] == int(fullest["memoryCapacity"])
    assert (chip["peak_flops_per_second"], chip["peak_bytes_per_second"]) == pytest.approx(
        (float(peaks["peak_flop_rate"]) * 1e9, float(peaks["peak_hbm_bw"]) * 2**30), rel=0.001
    )


def real_report(sliceprof, name, *flags):
    return sliceprof("report", Path(real_traces(), f"{name}.xplane.pb"), "--json", *flags).json


def test_a_tpu_that_waits_for_copies_is_bound_by_them(sliceprof):
    report = real_report(sliceprof, "tpu-v6e-inference")

    assert "bound by copies (97% of a step), most of all in copy-done" in report["finding"]
    assert report["top_ops"][0]["resource"] == "copies"
    assert report["hosts"][0]["copy_ms"] == pytest.approx(0.97 * report["step_time_ms"], rel=0.01)


def test_a_tpus_collective_has_the_group_and_the_size_that_its_event_spells_out(sliceprof):
    # %all-reduce = f32[5,1024,1024,256] all-reduce(…), replica_groups=[4,2]<=[2,4]T(1,0), for about 121.7 ms
    found = real_report(sliceprof, "tpu-v6e-inference", "--step-name", "jit__psum")["collectives"][0]

    assert (found["kind"], found["group"], found["bytes"]) == ("all-reduce", "{0,4}", 4 * 5 * 2**28)
    assert found["bytes_per_second"] == pytest.approx(found["bytes"] / 0.1217, rel=0.01)


def test_devices_are_idle_for_their_share_of_the_step_that_is_given(sliceprof):
    report = real_report(sliceprof, "amd-mi300-conv")
    (idle,) = report["findings"]

    assert idle["lost_ms_per_step"] == pytest.approx(idle["share"] * report["step_time_ms"], rel=0.001)
    # The convolution's two kernels do its arithmetic once between them.
    mean_step = sum(report["step_periods_ms"]) / len(report["step_periods_ms"]) / 1e3
    flops = 2 * 5120 * 16 * 32 * 60 * 104
    assert report["chip"]["flops_per_second"] == pytest.approx(flops / mean_step, rel=0.02)


def test_eager_ops_have_no_steps_and_a_call_of_blas_has_the_flops_of_its_shapes(sliceprof):
    report = real_report(sliceprof, "amd-mi300-attention")

    assert (report["step_time_ms"], report["findings"]) == (None, [])
    assert report["top_ops"][0]["flops"] == 2 * 8192 * 1024 * 1024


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
