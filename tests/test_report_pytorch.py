"""`report`, `compare` and `export` on traces in JSON: PyTorch's, and JAX's copy of an XSpace.

The answers for real traces are their owners', or sums over the files as Python's own parser reads them.
"""

import gzip
import json
import shutil
import sys
from collections import Counter

import pytest
from harness.exports import slices
from harness.kineto import job
from harness.tools import real_traces


@pytest.fixture
def report(sliceprof):
    def run(*paths, status=0):
        done = sliceprof("report", *paths, "--json")
        assert done.status == status, done.stderr
        return done.json

    return run


def blamed(report):
    return sorted(rank for finding in report["findings"] for rank in finding["ranks"])


def spans(path):
    return [
        event
        for event in json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]
        if event.get("ph") == "X"
    ]


def test_the_two_ranks_that_stall_in_megatrons_one_step_are_named(report):
    found = report(real_traces() / "kineto/megatron-tp8")

    assert [(finding["kind"], finding["ranks"]) for finding in found["findings"]] == [("slow_host", [0, 6])]
    assert [slow["cause_side"] for slow in found["stragglers"]] == ["host", "host"]
    assert all(131 <= host["compute_ms"] <= 135 for host in found["hosts"])


def test_a_rank_that_is_late_only_to_the_first_collective_is_noted_and_not_blamed(report):
    found = report(real_traces() / "kineto/dlrm-8")

    assert (found["verdict"], found["findings"]) == ("inconclusive", [])
    assert any(note.startswith("worker7_") and "profiler" in note for note in found["notes"])
    steps = [
        next(e for e in spans(path) if "ProfilerStep" in e["name"])["dur"] / 1e3
        for path in sorted((real_traces() / "kineto/dlrm-8").glob("*.gz"))
    ]
    assert [host["step_time_ms"] for host in found["hosts"]] == pytest.approx(steps)


def test_todays_fields_give_each_collective_its_group_and_size(report, sliceprof, tmp_path):
    trace = real_traces() / "kineto/newer-fields/nccl_data.json.gz"
    found, events = report(trace), spans(trace)

    stated = [event["args"] for event in events if event["name"].startswith("ncclKernel_AllReduce")]
    ours = [one for one in found["collectives"] if one["kind"] == "all-reduce"]
    assert {(one["group"], one["bytes"]) for one in ours} == {
        ("{0,1}", 4 * a["In msg nelems"]) for a in stated
    }
    assert (found["compared_steps"], found["chip"]["name"]) == ([4, 5, 6], "NVIDIA A100-PG509-200")
    assert found["top_ops"][0]["self_time_us"] == pytest.approx(
        sum(e["dur"] for e in events if e["name"].startswith("ncclKernel_AllReduce"))
    )


def test_one_rank_of_a_gloo_job_keeps_its_rank_and_its_wait(report):
    (host,) = report(real_traces() / "kineto/newer-fields/gloo-rank-34.json.gz")["hosts"]

    assert (host["rank"], host["step_time_ms"]) == (34, pytest.approx(210.109, abs=0.001))
    assert host["collective_wait_ms"] == pytest.approx(178.8, rel=0.005)


@pytest.mark.parametrize(
    ("name", "ops", "step_ms", "categories"),
    [
        ("first", 3454, 66.91, {"convolution fusion": 42309, "all-reduce": 3434}),
        ("second", 4682, 65.56, {"custom-call": 46048, "all-reduce": 3536, "all-to-all": 651}),
    ],
)
def test_one_pass_on_a_tpu_adds_up_to_the_sums_of_its_json(report, name, ops, step_ms, categories):
    found = report(real_traces() / "tpu-json" / name)
    program, ours = (
        found["first_device"]["programs"][0],
        {one["name"]: one for one in found["first_device"]["categories"]},
    )

    assert (program["name"], program["time_us"] / 1e3) == ("jit_step_fun", pytest.approx(step_ms, abs=0.01))
    assert {name: ours[name]["time_us"] for name in categories} == pytest.approx(categories, abs=1)
    assert (sum(one["count"] for one in ours.values()), ours["all-reduce"]["count"]) == (ops, 129)
    assert (found["device"], found["findings"]) == ("tpu", [])


@pytest.mark.parametrize(
    "trace",
    ["kineto/dlrm-8/worker0_step_12.1694128201545.pt.trace.json.gz", "tpu-json/first/worker-0.trace.json.gz"],
)
def test_an_export_holds_every_span_of_its_source_with_its_args(sliceprof, tmp_path, trace):
    source = [event for event in spans(real_traces() / trace) if event.get("cat") != "Trace"]

    assert sliceprof("export", real_traces() / trace, "-o", tmp_path / "out").status == 0
    ours = slices(tmp_path / "out")
    assert Counter(name for _, _, name, *_ in ours) == Counter(event["name"] for event in source)
    assert sum(end - start for *_, start, end, _ in ours) == pytest.approx(
        1e3 * sum(e["dur"] for e in source), rel=1e-5
    )
    assert {key for *_, args in ours for key in args} >= {key for e in source for key in e.get("args", {})}


@pytest.mark.parametrize("names_groups", [False, True])
@pytest.mark.parametrize("side", ["host", "device"])
def test_in_one_step_only_the_slow_rank_is_named_across_groups_and_wrong_clocks(
    report, tmp_path, names_groups, side
):
    slow = {side: lambda rank, _: 3 * (rank == 5)}
    found = report(
        job(tmp_path, group_size=4, names_groups=names_groups, clock_ms=lambda rank: 40 * rank, **slow)
    )

    (straggler,) = found["stragglers"]
    assert (blamed(found), straggler["cause_side"]) == ([5], side)
    assert straggler["cause"] == {"host": "tokenize", "device": "gemm"}[side]
    assert straggler["lost_ms_per_step"] == pytest.approx(40 * 3, rel=0.1)


@pytest.mark.parametrize("seed", range(3))
def test_ranks_that_stall_in_turn_in_one_step_are_not_named(report, tmp_path, seed):
    found = report(job(tmp_path, host=lambda rank, layer: 9 * ((5 * layer + seed) % 8 == rank), seed=seed))

    assert (found["verdict"], blamed(found)) == ("inconclusive", [])


def test_a_sample_of_the_ranks_shows_a_slow_one_among_them_and_is_never_healthy(report, tmp_path):
    folder = job(tmp_path, steps=range(5, 11), layers=8, host=lambda rank, _: 3 * (rank == 5))
    some = lambda *ranks: report(*(folder / f"w{rank}.5.pt.trace.json" for rank in ranks))  # noqa: E731

    assert blamed(some(1, 2, 5, 7)) == [5]
    without = some(1, 2, 3, 7)
    assert blamed(without) == [] and without["verdict"] != "healthy"
    assert "4 of the job's 8 devices" in " ".join([without["finding"], *without["notes"]])


def test_several_steps_meet_the_usual_detectors_and_compare_and_the_page(report, sliceprof, tmp_path):
    shape = {"ranks": 4, "group_size": 4, "steps": range(5, 17), "layers": 8}
    healthy = job(tmp_path / "healthy", **shape)
    slow = job(tmp_path / "slow", host=lambda rank, layer: 20 * (rank == 2 and layer == 0), **shape)

    assert report(healthy)["verdict"] == "healthy"
    (finding,) = report(slow, "--html", tmp_path / "page.html")["findings"]
    assert (finding["kind"], finding["ranks"], finding["cause"]) == ("slow_host", [2], "tokenize")
    assert finding["lost_ms_per_step"] == pytest.approx(20, rel=0.05)
    assert "ncclDevKernel_AllReduce" in (tmp_path / "page.html").read_text()
    assert [sliceprof("compare", healthy, other).status for other in (healthy, slow)] == [0, 4]


def test_of_two_captures_in_a_folder_the_newest_is_read_and_the_other_named(report, sliceprof, tmp_path):
    job(tmp_path, ranks=2, group_size=2, steps=range(5, 8), layers=4)
    job(tmp_path, ranks=2, group_size=2, steps=range(15, 18), layers=4, clock_ms=lambda _: 500)
    found = report(tmp_path, status=3)

    assert (found["compared_steps"], [file["host"] for file in found["unreadable"]]) == (
        [15, 16, 17],
        ["w0.5", "w1.5"],
    )
    assert found["top_ops"][0]["occurrences"] == 2 * 3 * 4
    assert sliceprof("export", tmp_path, "-o", tmp_path / "out").status == 3
    assert {process.split()[0] for process, *_ in slices(tmp_path / "out")} == {"w0.15", "w1.15"}


def test_a_rank_twice_is_read_once(report, tmp_path):
    job(tmp_path, ranks=2, group_size=2, layers=4)
    shutil.copy(tmp_path / "w1.5.pt.trace.json", tmp_path / "w1.5 copy.json")
    found = report(tmp_path, status=3)

    assert [host["rank"] for host in found["hosts"]] == [0, 1]
    assert "second trace of rank 1" in found["unreadable"][0]["error"]


@pytest.mark.parametrize(
    "cut", [lambda _: b"", lambda text: text[:-9], lambda text: gzip.compress(text)[:-99]]
)
def test_a_file_that_is_cut_short_is_named_whatever_the_job_called_it(report, tmp_path, cut):
    for rank, path in enumerate(sorted(job(tmp_path, ranks=3, group_size=3, layers=4).glob("*.json"))):
        (tmp_path / f"rank{rank}_trace.json").write_bytes(
            path.read_bytes() if rank else cut(path.read_bytes())
        )
        path.unlink()
    (tmp_path / "config.json").write_text('{"layers": 4}')
    found = report(tmp_path, status=3)

    assert ([file["host"] for file in found["unreadable"]], len(found["hosts"])) == (["rank0_trace"], 2)


JAX_LOOP = """
import sys, jax
step = jax.jit(lambda x: jax.numpy.tanh(x @ x))
x = step(jax.numpy.ones((400, 400))).block_until_ready()
with jax.profiler.trace(sys.argv[1], create_perfetto_trace=True):
    for number in range(20):
        with jax.profiler.StepTraceAnnotation("train", step_num=number):
            x = step(x).block_until_ready()
"""


def test_jaxs_json_gives_the_steps_and_the_ops_of_the_xspace_beside_it(lab, report, tmp_path):
    assert lab.spawn("jax", sys.executable, "-c", JAX_LOOP, tmp_path / "logs").child.wait() == 0
    whole = report(tmp_path / "logs")
    next(tmp_path.glob("logs/**/*.xplane.pb")).unlink()
    copy = report(tmp_path / "logs")

    assert (len(copy["hosts"]), copy["step_name"], copy["compared_steps"]) == (
        1,
        "train",
        whole["compared_steps"],
    )
    assert copy["step_periods_ms"] == pytest.approx(whole["step_periods_ms"], abs=1e-5)
    ours, theirs = ({op["name"]: op["self_time_us"] for op in one["top_ops"]} for one in (copy, whole))
    assert ours == pytest.approx(theirs, abs=0.05)
    assert whole["scopes"] and not copy["scopes"]
