"""From a real JAX job with a slow rank and wrong clocks to a finding, an export and a CI gate."""

import json
import os
import statistics
from collections import defaultdict
from pathlib import Path

import pytest
from harness import ROOT, Coordinator, JaxJob, Lab, need
from harness.exports import slices
from harness.services import S3, Gcs


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    with Lab(tmp_path_factory.mktemp("slow")) as lab:
        yield JaxJob(lab, 3, rank_flags={1: ["--input-ms", 80]}, clock_errors_ms=[0, 40, -25])


def test_a_capture_and_its_report_name_the_slow_rank_alike(job, direct, sliceprof):
    capture = direct(job.addresses, "--duration", "3s")
    report = sliceprof("report", capture.session, "--json").json

    assert report["straggler"]["host"] == capture.json["targets"][1]["name"]
    assert report["straggler"]["cause"] == "load_batch"
    assert report["straggler"]["lost_ms_per_step"] == pytest.approx(60, rel=0.2)
    assert report["compared_steps"] == capture.json["common_steps"]
    assert report["finding"] == capture.json["finding"]


def test_in_an_export_steps_end_together_though_clocks_are_65_ms_apart(job, direct, tmp_path):
    capture = direct(job.addresses, "--duration", "2s", "--export", tmp_path / "job.pftrace")
    runs = defaultdict(dict)
    for host, _, name, _, end, values in slices(tmp_path / "job.pftrace"):
        if name.startswith("psum"):
            runs[values["run_id"]][host] = end
    ends = [list(run.values()) for run in runs.values() if len(run) == 3]

    assert capture.status == 0
    assert len(ends) >= len(capture.json["common_steps"]) > 0
    assert statistics.median(max(step) - min(step) for step in ends) < 15e6


def test_the_ci_example_captures_over_grpc_and_gates(job, lab):
    coordinator = Coordinator(lab)
    coordinator.agents(job.addresses, envs=job.envs)
    path = [lab.binaries, Path(need("grpcurl")).parent, Path(need("jq")).parent, os.environ["PATH"]]
    env = {
        "PATH": ":".join(map(str, path)),
        "COORDINATOR": coordinator.address,
        "JOB": "train",
        "DURATION": "2s",
    }
    baseline, out = lab.folder / "baseline.json", lab.folder / "profile"

    def gate(build, *flags):
        settings = env | {"BUILD_ID": build, "OUT": str(out), "MAX_REGRESSION": "50%"}
        return lab.spawn("gate", ROOT / "examples/ci/gate.sh", *flags, baseline, env=settings).wait()

    assert gate("1", "--record") == 0
    assert gate("2") == 0
    saved = json.loads(baseline.read_text())
    baseline.write_text(json.dumps(saved | {"step_periods_ms": [ms / 4 for ms in saved["step_periods_ms"]]}))
    assert gate("2") == 4
    assert (out / "comparison.md").read_text().startswith("**Regression:**")
    assert len(coordinator.run("list", "--json").lines) == 2


@pytest.mark.parametrize("store", [S3, Gcs])
def test_a_session_in_a_bucket_reads_as_it_does_on_disk(job, lab, direct, sliceprof, store):
    bucket = store(lab)
    capture = direct(job.addresses, "--duration", "1s", "--logdir", f"{bucket.url}/run", env=bucket.env)
    sliceprof("fetch", capture.json["path"], "--logdir", lab.folder / "copy", env=bucket.env)
    answers = []
    for logdir in [f"{bucket.url}/run", lab.folder / "copy"]:
        report = sliceprof(
            "report", logdir, "--json", "--html", lab.folder / "page.html", env=bucket.env
        ).json
        assert sliceprof("export", logdir, "-o", lab.folder / "out.pftrace", env=bucket.env).status == 0
        answers.append((report | {"session": ""}, (lab.folder / "out.pftrace").read_bytes()))

    assert len(answers[0][0]["hosts"]) == 3
    assert answers[0] == answers[1]
