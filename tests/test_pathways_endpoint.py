"""The coordinator's POST /profiling."""

import json
import urllib.error
import urllib.request

from harness import Coordinator, StandIn, free_port
from harness.oncall import ask
from harness.pathways import HTTP, collect_profile, read_object
from harness.services import Gcs

TOKENS = {name: f"lab-token-of-the-{name}" for name in ["owner", "stranger", "agent"]}


def post(coordinator, body, token=None, content_type="application/json"):
    headers = {"Content-Type": content_type} | ({"Authorization": f"Bearer {token}"} if token else {})
    request = urllib.request.Request(f"{coordinator.url}/profiling", json.dumps(body).encode(), headers)
    try:
        with HTTP.open(request, timeout=120) as reply:
            return reply.status, json.load(reply)
    except urllib.error.HTTPError as error:
        return error.code, json.load(error)


def guarded(lab, addresses, **options):
    """A coordinator with a Pathways endpoint for `train`, which only the owner may capture."""
    for name, token in TOKENS.items():
        (lab.folder / name).write_text(token)
    (lab.folder / "access.toml").write_text(
        'caller = [{name = "owner", token_file = "owner", jobs = ["train"]},'
        ' {name = "stranger", token_file = "stranger", jobs = ["other"]}]\n'
        'agent = [{name = "*", token_file = "agent", jobs = ["train"]}]\n'
    )
    flags = ["--pathways-endpoint-job", "train", "--access-file", lab.folder / "access.toml"]
    coordinator = Coordinator(lab, *flags, **options)
    # An agent's own --token-file comes later on its command line, and wins.
    coordinator.reach += ["--token-file", lab.folder / "owner"]
    coordinator.agents(addresses, "--token-file", lab.folder / "agent", "--relay")
    return coordinator


def test_pathwaysutils_own_client_captures_the_whole_slice(lab):
    gcs = Gcs(lab)
    coordinator = guarded(lab, StandIn(lab, "--count", 3).addresses, logdir=gcs.url, env=gcs.env)

    client = collect_profile(lab, coordinator.address, 300, f"{gcs.url}/run-7", TOKENS["owner"])

    assert client.wait() == 0 and "Failed" not in client.stderr
    session = coordinator.run("list", "--json").json["session"]
    manifest = json.loads(read_object(gcs, f"{gcs.url}/run-7/plugins/profile/{session}/manifest.json"))
    assert [target["outcome"] for target in manifest["targets"]] == ["captured"] * 3
    assert (manifest["requested_by"], manifest["window"]["duration_ms"]) == ("owner", 300)


def test_the_endpoint_keeps_the_usual_rules_and_touches_no_profiler_for_a_bad_request(lab):
    profiler = StandIn(lab)
    coordinator = guarded(lab, [profiler.address])
    good = {"duration_ms": 100, "repository_path": str(coordinator.logdir)}
    owner = TOKENS["owner"]

    for expected, cause, body, token in [
        (401, "PATHWAYS_PROFILING_AUTH_TOKEN", {}, None),
        (401, "not that of a caller", good, TOKENS["agent"]),
        (403, "no rights to job train", good, TOKENS["stranger"]),
        (403, "is not allowed", good | {"repository_path": str(lab.folder / "elsewhere")}, owner),
        (400, "the duration is 0", good | {"duration_ms": 0}, owner),
        (400, "the duration is", good | {"duration_ms": 2**64 - 1}, owner),
        (422, "duration_ms", good | {"duration_ms": -1}, owner),
        (422, "repository_path", {"duration_ms": 100}, owner),
        (422, "unknown field `job`", good | {"job": "other"}, owner),
    ]:
        status, reply = post(coordinator, body, token)
        assert status == expected and cause in reply["detail"], (status, reply)
    # A web page can post this type to loopback without asking first.
    assert post(coordinator, good, owner, "text/plain")[0] == 422
    assert profiler.calls() == []

    status, reply = post(coordinator, good, owner)
    assert (status, reply["response"]) == (200, "profiling completed")
    assert not [token for token in TOKENS.values() if token in coordinator.process.stderr]


def test_a_capture_that_lacks_a_host_is_not_called_complete(lab):
    coordinator = Coordinator(lab, "--pathways-endpoint-job", "train")
    coordinator.agents([StandIn(lab).address, f"127.0.0.1:{free_port()}"])

    status, reply = post(coordinator, {"duration_ms": 100, "repository_path": str(coordinator.logdir)})

    assert (status, reply["state"]) == (502, "partial")
    assert "worker-1 is unreachable" in reply["detail"]
    assert coordinator.show(reply["id"])["path"] == reply["path"]


def test_the_endpoint_is_off_unless_it_is_asked_for(lab):
    profiler, coordinator = StandIn(lab), Coordinator(lab)
    coordinator.agents([profiler.address])

    body = {"duration_ms": 100, "repository_path": str(coordinator.logdir)}
    status, _ = ask(coordinator.address, "/profiling", "POST", body)

    assert (status, profiler.calls()) == (404, [])
