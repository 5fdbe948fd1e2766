"""Logdirs on MinIO and on the GCS endpoint."""

import shlex

import pytest
from harness import Coordinator, Outcome, StandIn, wait_for
from harness.network import Proxy
from harness.services import S3, Gcs
from harness.viewer import XProf


@pytest.mark.parametrize("kind", [S3, Gcs])
def test_a_real_job_is_captured_into_a_bucket_fetched_and_opened_by_xprof(lab, jax_job, kind):
    bucket = kind(lab)
    coordinator = Coordinator(lab, "--logdir-root", f"{bucket.url}/team", env=bucket.env)
    coordinator.agents(jax_job.addresses, envs=[bucket.env | clock for clock in jax_job.envs])

    result = coordinator.capture("--logdir", f"{bucket.url}/team/run 1")
    fetched = coordinator.run("fetch", result.json["id"], "--logdir", lab.folder / "mine", "--json")

    assert (result.status, fetched.status) == (0, 0), (result, fetched)
    assert result.json["path"] == f"{bucket.url}/team/run 1/plugins/profile/{result.json['session']}"
    assert "through the coordinator" not in result.stdout
    xprof, session = XProf(lab, lab.folder / "mine"), result.json["session"]
    assert len(xprof.hosts(session)) == 4
    assert any(event.get("name") == "load_batch" for event in xprof.trace_events(session))


@pytest.mark.parametrize("kind", [S3, Gcs])
def test_a_large_trace_goes_in_parts_and_a_host_without_credentials_is_relayed(lab, kind):
    bucket = kind(lab)
    coordinator = Coordinator(lab, logdir=bucket.url, env=bucket.env)
    coordinator.agents(StandIn(lab, "--count", 2, "--bytes", 20 << 20).addresses, envs=[bucket.env, {}])

    result = coordinator.capture("--logdir", lab.folder / "mine")

    assert result.outcomes == ["captured"] * 2, result
    assert ["through the coordinator" in str(target) for target in result.json["targets"]] == [False, True]


def test_a_bucket_that_refuses_writes_is_found_before_the_window_and_no_secret_shows(lab, direct):
    bucket, profiler = S3(lab), StandIn(lab)
    wrong = bucket.env | {"AWS_SECRET_ACCESS_KEY": "a-wrong-secret", "AWS_SESSION_TOKEN": "a-session-token"}
    coordinator = Coordinator(lab, "--log-level", "debug", logdir=f"{bucket.url}/runs", env=wrong)
    coordinator.agents([profiler.address])

    served = coordinator.capture()
    alone = direct([profiler.address], "--logdir", "s3://no-such-bucket", env=bucket.env)

    assert (served.status, alone.status, profiler.calls()) == (1, 2, [])
    assert "the coordinator cannot write to s3://traces/runs" in served.json["message"]
    assert "this command cannot write to s3://no-such-bucket" in alone.stderr
    everything = served.stdout + served.stderr + coordinator.process.stderr
    assert "a-wrong-secret" not in everything and "a-session-token" not in everything


def test_when_the_bucket_stalls_mid_upload_the_job_is_free_and_the_trace_arrives_later(lab, direct):
    bucket, profiler = S3(lab), StandIn(lab, "--bytes", 30 << 20)
    proxy = Proxy([bucket.port], stall_after_bytes=12 << 20)
    env = bucket.env | {"AWS_ENDPOINT": f"http://{proxy.address}"}
    coordinator = Coordinator(lab, logdir=bucket.url, env=env)
    (agent,) = coordinator.agents([profiler.address], envs=[env])
    client = coordinator.start(
        "capture", "--job", "train", "--duration", "300ms", "--logdir", "mine", "--json"
    )

    assert proxy.stalled.wait(60)
    assert agent.spooled
    assert direct([profiler.address]).status == 0
    bucket.process.kill()
    proxy.heal()
    client.wait_to_say("waiting to be stored")
    bucket.process.start()

    assert Outcome(client).outcomes == ["captured"]
    wait_for(lambda: not agent.spooled, "the spool to empty")


def test_a_session_on_s3_prints_the_fetch_command_that_makes_it_viewable(lab, sliceprof):
    bucket, profiler = S3(lab), StandIn(lab)
    coordinator = Coordinator(lab, logdir=bucket.url, env=bucket.env)
    coordinator.agents([profiler.address], envs=[bucket.env])
    targets = [
        ["--service_addr", profiler.address, "--logdir", bucket.url],
        [*coordinator.reach, "--job", "train"],
    ]

    for flags in targets:
        printed = sliceprof("capture", *flags, "--duration", "500ms", env=bucket.env).stdout
        (command,) = (
            line.split("sliceprof ", 1)[1] for line in printed.splitlines() if line.startswith("fetch")
        )
        assert sliceprof(*shlex.split(command), env=bucket.env).status == 0

    assert len(list(lab.folder.glob("processes/logs/plugins/profile/*/*.xplane.pb"))) == 2
