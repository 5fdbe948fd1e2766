"""Buckets and credentials as Google's behave: throttled, late with a token, short of a right, or keyless."""

import itertools
import json
import signal
from urllib.parse import parse_qs

import pytest
from harness import Coordinator, Outcome, StandIn, wait_for
from harness.cloud import Cloud, Mock
from harness.services import Gcs


@pytest.fixture
def bucket(lab):
    return Gcs(lab)


@pytest.fixture
def cloud(lab, bucket):
    """A metadata server, whose token the bucket then asks for."""
    with Cloud(lab) as cloud:
        bucket.set_faults(token=cloud.token)
        cloud.env |= bucket.endpoint
        yield cloud


def start_capture(coordinator):
    return coordinator.start("capture", "--job", "train", "--duration", "1s", "--json")


def assert_stored_directly(result):
    assert result.outcomes == ["captured"] and "through the coordinator" not in result.stdout, result


def test_a_throttled_agent_backs_off_as_asked_and_does_not_relay(lab, bucket):
    profiler, coordinator = (
        StandIn(lab, "--bytes", 20 << 20),
        Coordinator(lab, logdir=bucket.url, env=bucket.env),
    )
    coordinator.agents([profiler.address], envs=[bucket.env])
    bucket.set_faults(throttle="partNumber=1&", retry_after=2)
    client = start_capture(coordinator)

    client.wait_to_say("the bucket is overloaded (HTTP 429")
    wait_for(lambda: len(bucket.throttled()) >= 6, "more refusals than object_store itself sits out", 120)
    bucket.set_faults()

    assert_stored_directly(Outcome(client))
    assert min(later - earlier for earlier, later in itertools.pairwise(bucket.throttled())) >= 2


def test_throttling_before_the_window_delays_a_capture_and_does_not_fail_it(lab, bucket):
    coordinator = Coordinator(lab, logdir=bucket.url, env=bucket.env)
    coordinator.agents([StandIn(lab).address], envs=[bucket.env])
    bucket.set_faults(throttle=".sliceprof-")
    client = start_capture(coordinator)

    client.wait_to_say("the bucket is overloaded")
    bucket.set_faults()

    assert_stored_directly(Outcome(client))


@pytest.mark.parametrize(("status", "env"), [(503, {}), (404, {"KUBERNETES_SERVICE_HOST": "127.0.0.1"})])
def test_a_pods_first_token_errors_are_waited_out(lab, bucket, cloud, status, env):
    coordinator = Coordinator(
        lab, logdir=bucket.url, env=bucket.endpoint | {"GOOGLE_BEARER_TOKEN": cloud.token}
    )
    coordinator.agents([StandIn(lab).address], envs=[cloud.env | env])
    cloud.outage, cloud.outage_status = 1000, status
    client = start_capture(coordinator)

    client.wait_to_say("no token can be had")
    cloud.outage = 0

    assert_stored_directly(Outcome(client))


def test_an_agent_without_the_right_relays_at_once(lab, bucket, cloud):
    coordinator = Coordinator(lab, logdir=bucket.url, env=cloud.env)
    coordinator.agents([StandIn(lab).address], envs=[bucket.endpoint | {"GOOGLE_BEARER_TOKEN": "the-nodes"}])

    (target,) = coordinator.capture().json["targets"]

    assert target["outcome"] == "captured" and "403 Forbidden" in target["warnings"][-1]


def test_a_role_that_may_write_but_not_read_is_found_before_the_window(lab, bucket, direct):
    profiler = StandIn(lab)
    bucket.set_faults(deny="GET")

    result = direct([profiler.address], "--logdir", bucket.url, env=bucket.env)

    assert (result.status, profiler.calls()) == (2, []) and "cannot read from gs://traces" in result.stderr


def test_an_address_in_service_account_is_not_taken_for_a_key_file(lab, bucket, cloud, direct):
    env = cloud.env | {"SERVICE_ACCOUNT": "tpu@lab-project.iam.gserviceaccount.com"}

    assert direct([StandIn(lab).address], "--logdir", bucket.url, env=env).outcomes == ["captured"]


def test_an_agent_whose_pod_is_ending_stores_its_spooled_trace_first(lab, bucket):
    coordinator = Coordinator(lab, "--agent-grace", "1s", logdir=bucket.url, env=bucket.env)
    (agent,) = coordinator.agents([StandIn(lab).address], "--kubernetes", envs=[bucket.env])
    bucket.set_faults(throttle=".xplane.pb", retry_after=1)
    client = start_capture(coordinator)
    wait_for(bucket.throttled, "the upload to be held up")

    agent.process.signal(signal.SIGTERM)
    bucket.set_faults()

    assert_stored_directly(Outcome(client))
    assert agent.process.wait() == 0


def test_a_download_goes_on_while_bytes_come_and_fails_when_they_stop(lab, bucket, direct, sliceprof):
    session = direct([StandIn(lab).address], "--logdir", bucket.url, env=bucket.env).json["path"]

    def fetch(pause, timeout):
        bucket.set_faults(trickle=pause)
        env = bucket.env | {"GOOGLE_TIMEOUT": timeout}
        return sliceprof("fetch", session, "--logdir", lab.folder / timeout, "--json", env=env)

    assert fetch(0.3, "2s").outcomes == ["captured"]
    assert fetch(600, "100ms").status == 1


class TokenServices(Mock):
    """Google's OAuth, token exchange and impersonation endpoints."""

    def answer(self, path, headers, body):
        if path.endswith(":generateAccessToken") and headers["authorization"] == "Bearer the-users":
            return 200, {"accessToken": "the-accounts", "expireTime": "2999-01-01T00:00:00Z"}
        granted = {"access_token": "the-users", "token_type": "Bearer", "expires_in": 3600}
        if path == "/sts" and parse_qs(body.decode())["subject_token"] == ["from-another-cloud"]:
            return 200, granted | {"issued_token_type": "urn:ietf:params:oauth:token-type:access_token"}
        return (200, granted) if b"a-refresh-token" in body else (400, {"error": "invalid_grant"})


def keyless(kind, folder, url, secret="a-refresh-token"):
    """The files that gcloud writes, by AIP-4117 and `gcloud auth application-default login`."""
    (folder / "oidc-token").write_text("from-another-cloud")
    account = f"{url}/v1/projects/-/serviceAccounts/ml@lab.iam.gserviceaccount.com:generateAccessToken"
    user = {"client_id": "id", "client_secret": "hush", "refresh_token": secret}
    federation = {
        "type": "external_account",
        "audience": "//iam.googleapis.com/projects/1/locations/global/workloadIdentityPools/p/providers/q",
        "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
        "token_url": f"{url}/sts",
        "credential_source": {"file": str(folder / "oidc-token")},
    }
    source = user | {"type": "authorized_user", "token_uri": f"{url}/token"}
    impersonation = {"type": "impersonated_service_account", "source_credentials": source, "delegates": []}
    files = {
        "login": source,
        "federation": federation,
        "federation as an account": federation | {"service_account_impersonation_url": account},
        "impersonation": impersonation | {"service_account_impersonation_url": account},
    }
    (folder / "application_default_credentials.json").write_text(json.dumps(files[kind]))
    return folder / "application_default_credentials.json"


@pytest.mark.parametrize(
    ("kind", "token"),
    [
        ("login", "the-users"),
        ("federation", "the-users"),
        ("federation as an account", "the-accounts"),
        ("impersonation", "the-accounts"),
    ],
)
def test_keyless_credentials_reach_the_bucket(lab, bucket, direct, kind, token):
    bucket.set_faults(token=token)
    with TokenServices() as services:
        file = keyless(kind, lab.folder, f"http://{services.address}")
        place = {"CLOUDSDK_CONFIG": str(lab.folder)}
        env = bucket.endpoint | (
            place if kind == "impersonation" else {"GOOGLE_APPLICATION_CREDENTIALS": str(file)}
        )

        result = direct([StandIn(lab).address], "--logdir", bucket.url, env=env)

    assert result.status == 0, result


def test_a_revoked_login_names_its_file_and_shows_no_secret(lab, bucket, direct):
    with TokenServices() as services:
        file = keyless("impersonation", lab.folder, f"http://{services.address}", secret="revoked-secret")
        env = bucket.endpoint | {"GOOGLE_APPLICATION_CREDENTIALS": str(file)}

        result = direct([StandIn(lab).address], "--logdir", bucket.url, env=env)

    assert result.status == 2 and str(file) in result.stderr and "revoked-secret" not in result.stderr, result
