"""From a real JAX job with a slow rank, or a recording of one, to a finding, an export and a CI gate."""

import json
import os
import statistics
from collections import defaultdict
from pathlib import Path

import pytest
from harness import ROOT, Coordinator, JaxJob, Lab, StandIn, free_port, need
from harness.exports import slices
from harness.injob import listening_agents
from harness.run import wait_for_status
from harness.services import S3, Gcs

from sliceprof import _agent


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    with Lab(tmp_path_factory.mktemp("slow")) as lab:
        yield JaxJob(lab, 3, rank_flags={1: ["--input-ms", 100]})


def test_the_slow_rank_is_named_with_its_cause_and_its_cost(replay):
    truth, report = replay("wrong_clocks")

    first = report["findings"][0]
    assert (first["kind"], first["ranks"], first["cause"]) == ("slow_host", truth["ranks"], "load_batch")
    assert first["lost_ms_per_step"] == pytest.approx(truth["lost_ms_per_step"], rel=0.1)


def test_in_an_export_steps_end_together_though_clocks_are_65_ms_apart(recording, sliceprof, tmp_path):
    recorded = recording("wrong_clocks")
    assert sliceprof("export", recorded.session, "-o", tmp_path / "job.pftrace").status == 0
    runs = defaultdict(dict)
    for host, _, name, _, end, values in slices(tmp_path / "job.pftrace"):
        if name.startswith("psum"):
            runs[values["run_id"]][host] = end
    ends = [list(run.values()) for run in runs.values() if len(run) == 3]

    assert len(ends) >= len(recorded.read("session/manifest.json")["common_steps"]) > 0
    assert statistics.median(max(step) - min(step) for step in ends) < 15e6


def test_a_capture_and_its_report_and_its_export_agree(job, lab, sliceprof):
    coordinator, export = Coordinator(lab), lab.folder / "job.pftrace"
    coordinator.agents(job.addresses)

    capture = job.capture_steps(coordinator, 12, "--logdir", lab.folder / "logs", "--export", export)

    report = sliceprof("report", capture.session, "--json").json
    assert report["compared_steps"] == capture.json["common_steps"] != []
    assert report["finding"] == capture.json["finding"]
    assert len({host for host, _, name, *_ in slices(export) if name.startswith("psum")}) == 3


def test_a_slowdown_is_on_record_with_its_capture_and_what_that_found(job, lab, sliceprof, monkeypatch):
    coordinator, endpoints = Coordinator(lab), [f"127.0.0.1:{free_port()}" for _ in job.addresses]
    listening_agents(coordinator, job.addresses, endpoints)
    monkeypatch.setenv("SLICEPROF_AGENT", endpoints[0])
    monkeypatch.setenv("SLICEPROF_PORT", job.addresses[0].rpartition(":")[2])
    rule = {"factor": 2, "sustain": 3, "cooldown_ns": 0, "budget": 1, "window_ns": 2 * 10**9}
    steps = list(enumerate([10**9] * 30 + [3 * 10**9] * 3))

    _agent.ask("POST", "/v1/steps", {"steps": steps, "slow_steps": rule})

    def is_diagnosed(status):
        return any(not incident["cause"].startswith("slow steps") for incident in status["incidents"])

    (slowdown,) = wait_for_status(coordinator, is_diagnosed, "the capture's finding")["incidents"]
    findings = sliceprof("report", coordinator.show(slowdown["capture_id"])["path"], "--json").json[
        "findings"
    ]
    blamed = [rank for first in findings[:1] for rank in first["ranks"]]
    assert (slowdown["kind"], slowdown["ranks"]) == ("slowdown", blamed)


def test_the_ci_example_captures_over_grpc_and_gates(lab):
    """A stand-in's steps all take the same time."""
    coordinator = Coordinator(lab)
    coordinator.agents(StandIn(lab, "--count", 2).addresses)
    path = [lab.binaries, Path(need("grpcurl")).parent, Path(need("jq")).parent, os.environ["PATH"]]
    env = {
        "PATH": ":".join(map(str, path)),
        "COORDINATOR": coordinator.address,
        "JOB": "train",
        "DURATION": "1s",
    }
    baseline, out = lab.folder / "baseline.json", lab.folder / "profile"

    def gate(build, *flags):
        settings = env | {"BUILD_ID": build, "OUT": str(out)}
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
