"""A rolling upgrade: this checkout's coordinator, with agents and Python packages of either age.

`scripts/test-release` runs this, and says in the environment where the release is.
"""

import hashlib
import os
from pathlib import Path

import pytest
from harness import ROOT, Agent, Coordinator, JaxJob, Lab, Outcome, free_port, wait_for
from harness.injob import manifests, script
from harness.product import target
from harness.services import S3

PACKAGES = {"release": Path(os.environ["SLICEPROF_RELEASE"], "python"), "current": ROOT / "python"}
WORKERS = ["worker-0", "worker-1"]
AGENTS = ["release+release", "release+current", "current+current"]

JOB = """
    import sys, time
    import jax, numpy

    jax.profiler.start_server({port})
    print(sliceprof.__file__)
    train_step = jax.jit(lambda weights: weights @ weights)
    reporter = sliceprof.StepReporter()
    profiler = sliceprof.Profiler("xplane", all_processes=True, skip_first_steps=2, steps=4)
    for step in range(8):
        reporter.step(step)
        profiler.step(step)
        with jax.profiler.StepTraceAnnotation("train", step_num=step):
            time.sleep(0.03)
            train_step(numpy.eye(64)).block_until_ready()
    profiler.close()
    """


@pytest.fixture
def start_agents(lab):
    """Starts one agent of the given age for each address, and gives the endpoints that they listen on."""

    def start(coordinator, ages, addresses, env=None):
        endpoints = [f"127.0.0.1:{free_port()}" for _ in addresses]
        for rank, age in enumerate(ages.split("+")):
            flags = ["--target", target(rank, 2, addresses[rank]), "--listen", endpoints[rank]]
            agent = Agent(coordinator, WORKERS[rank], *flags, env=env, lab=old if age == "release" else lab)
            agent.process.wait_to_say("listening for the job")
        coordinator.wait_for_agents(2)
        return endpoints

    with Lab(lab.folder / "release", binaries=lab.folder / "release") as old:
        (old.binaries / "sliceprof").symlink_to(os.environ["SLICEPROF_RELEASE_BINARY"])
        yield start


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    with Lab(tmp_path_factory.mktemp("job")) as lab:
        yield JaxJob(lab, 2)


@pytest.fixture
def run_job(lab, start_agents):
    """Runs two processes that trace the same steps, to their end."""

    def run(coordinator, agents, package, env=None):
        ports = [free_port() for _ in WORKERS]
        endpoints = start_agents(coordinator, agents, [f"127.0.0.1:{port}" for port in ports], env)
        path = {"PYTHONPATH": str(PACKAGES[package])}
        ranks = [
            script(lab, JOB.format(port=port), path | {"RANK": str(rank), "SLICEPROF_AGENT": endpoints[rank]})
            for rank, port in enumerate(ports)
        ]
        for ended in map(Outcome, ranks):
            assert ended.status == 0 and str(PACKAGES[package]) in ended.stdout, ended
            assert "not delivered" not in ended.stderr and "not reported" not in ended.stderr, ended

    return run


def assert_is_whole(manifest, agents):
    assert manifest["state"] == "succeeded", manifest
    for name, age, entry in zip(WORKERS, agents.split("+"), manifest["targets"], strict=True):
        stored = Path(manifest["path"], entry["file"]).read_bytes()
        assert (len(stored), hashlib.sha256(stored).hexdigest()) == (entry["bytes"], entry["sha256"])
        assert entry["file"] == f"{name}.xplane.pb"
        formats = [artifact["format"] for artifact in entry.get("artifacts", [])]
        assert formats == (["xspace"] if age == "current" else [])


@pytest.mark.parametrize("agents", AGENTS[:2])
def test_the_releases_agents_record_a_window(lab, job, start_agents, agents):
    coordinator = Coordinator(lab)
    start_agents(coordinator, agents, job.addresses)

    result = coordinator.capture("--duration", "1s")

    assert result.status == 0, result
    assert_is_whole(result.json, agents)
    assert result.json["start_skew_us"] is not None


@pytest.mark.parametrize(
    ("agents", "package"), [*((agents, "release") for agents in AGENTS), (AGENTS[0], "current")]
)
def test_the_jobs_own_traces_make_one_listed_session(lab, run_job, agents, package):
    coordinator = Coordinator(lab)

    run_job(coordinator, agents, package)

    (session,) = manifests(coordinator.logdir)
    assert_is_whole(session, agents)
    assert [capture["id"] for capture in coordinator.run("list", "--json").lines] == [session["id"]]


def test_the_releases_agents_store_the_jobs_own_traces_in_a_bucket(lab, run_job):
    bucket = S3(lab)
    coordinator = Coordinator(lab, logdir=bucket.url, env=bucket.env)

    run_job(coordinator, AGENTS[0], "release", bucket.env)

    capture = coordinator.run("list", "--json").json["id"]
    wait_for(lambda: coordinator.show(capture)["state"] == "succeeded", "the session to end")
    fetched = coordinator.run("fetch", capture, "--logdir", lab.folder / "fetched")
    assert fetched.status == 0, fetched
    assert_is_whole(manifests(lab.folder / "fetched")[0], AGENTS[0])
