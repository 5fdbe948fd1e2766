"""Nobody profiles, reads or writes what they were not allowed to."""

import json
import shutil

import pytest
from harness import Agent, Coordinator, Outcome, StandIn, free_port, need
from harness.certificates import Authority
from harness.product import target

RULES = """
[[caller]]
name = "ci"
token_file = "ci.token"
jobs = ["train"]

[[caller]]
name = "other-team"
token_file = "other.token"
jobs = ["eval-*"]

[[caller]]
name = "laptop"
certificate = "laptop.example"
jobs = ["*"]

[[agent]]
name = "worker-0"
token_file = "agent.token"
jobs = ["train"]

[[agent]]
name = "tpu-*"
certificate = "{name}.example"
jobs = ["*"]
"""


class Secured:
    def __init__(self, lab):
        self.lab, self.authority, self.profiler = lab, Authority(lab.folder / "pki"), StandIn(lab)
        for name in ("ci", "other", "agent", "wrong"):
            (lab.folder / f"{name}.token").write_text(f"secret-of-{name}-0123456789\n")
        (lab.folder / "access.toml").write_text(RULES)
        self.files = self.authority.issue("coordinator")
        tls = [
            "--tls-cert",
            self.files[0],
            "--tls-key",
            self.files[1],
            "--tls-client-ca",
            self.authority.file,
        ]
        self.coordinator = Coordinator(
            lab, "--access-file", lab.folder / "access.toml", *tls, "--log-level=debug"
        )
        self.coordinator.reach += ["--tls-ca", self.authority.file]

    def token(self, name):
        return ["--token-file", self.lab.folder / f"{name}.token"]

    def certificate(self, name, authority=None):
        certificate, key = (authority or self.authority).issue(name)
        return ["--tls-cert", certificate, "--tls-key", key]

    def agent(self, name, credentials, job="train"):
        return Agent(
            self.coordinator, name, "--target", target(0, 1, self.profiler.address, job), *credentials
        ).process


@pytest.fixture
def secured(lab):
    yield Secured(lab)
    # Agents may still be emptying their spools, and no file may vanish under the search.
    for process in lab.processes:
        process.kill()
    written = [path for path in lab.folder.rglob("*") if path.suffix in (".out", ".err", ".json", ".redb")]
    assert not [path for path in written if b"secret-of-" in path.read_bytes()]


def test_callers_reach_only_their_own_jobs_reads_included(secured):
    coordinator = secured.coordinator
    secured.agent("worker-0", secured.token("agent")).wait_to_say("attached")
    made = coordinator.capture(*secured.token("ci"), "--request-id", "same")
    assert (made.status, made.json["requested_by"]) == (0, "ci"), made
    capture, touched = made.json["id"], len(secured.profiler.calls())

    commands = [
        ["capture", "--job", "train"],
        ["capture", "--job", "train", "--backend", "stacks"],
        ["status", "--job", "train"],
        ["doctor", "--job", "train"],
        ["fetch", capture, "--logdir", "x"],
    ]
    commands += [[verb, capture] for verb in ("show", "wait", "stop", "cancel")]
    for command in [*commands, ["schedule", "create", "--job", "train", "--every", "1h"]]:
        result = coordinator.run(*command, *secured.token("other"))
        assert (result.status, "other-team has no rights to job train" in result.stderr) == (2, True), result
    assert [coordinator.run(verb, "--json", *secured.token("other")).lines for verb in ("jobs", "list")] == [
        [],
        [],
    ]
    assert len(secured.profiler.calls()) == touched

    # A request id is its caller's own.
    assert (
        coordinator.capture(*secured.certificate("laptop.example"), "--request-id", "same").json["id"]
        != capture
    )


def test_wrong_or_missing_credentials_are_named(lab, secured):
    stranger = Authority(lab.folder / "stranger")
    cases = [
        ([], "none were sent"),
        (secured.token("wrong"), "not that of a caller"),
        (secured.token("agent"), "not that of a caller"),
        (secured.token("absent"), "absent.token"),
        (secured.certificate("nobody.example"), "nobody.example"),
        (secured.certificate("laptop.example", stranger), "TLS"),
    ]

    for credentials, cause in cases:
        result = secured.coordinator.run("jobs", *credentials)
        assert (result.status != 0, cause in result.stderr) == (True, True), result


def test_an_agent_speaks_for_its_own_targets_only(secured):
    cases = [
        ("worker-0", secured.token("ci"), "train", "not that of an agent"),
        ("worker-1", secured.token("agent"), "train", "another agent's"),
        ("worker-0", secured.token("agent"), "eval", "no rights to job eval"),
        ("tpu-2", secured.certificate("tpu-1.example"), "train", "another agent's"),
    ]
    for name, credentials, job, cause in cases:
        result = Outcome(secured.agent(name, credentials, job))
        assert (result.status, cause in result.stderr) == (1, True), result
    assert secured.coordinator.run("jobs", "--json", *secured.certificate("laptop.example")).lines == []

    secured.agent("tpu-1", secured.certificate("tpu-1.example")).wait_to_say("attached")
    secured.agent("worker-0", secured.token("agent")).wait_to_say("tpu-1 already stands for rank 0")
    assert secured.coordinator.capture(*secured.token("ci")).json["targets"][0]["name"] == "tpu-1"


def test_certificates_and_tokens_are_read_again_when_they_change(lab, secured):
    coordinator, renewed = secured.coordinator, Authority(lab.folder / "renewed")
    shutil.copy(lab.folder / "ci.token", lab.folder / "old.token")
    (lab.folder / "ci.token").write_text("secret-of-ci-after-rotation")
    assert [coordinator.run("jobs", *secured.token(name)).status for name in ("ci", "old")] == [0, 2]

    (lab.folder / "access.toml").write_text("not = [toml")
    for new, old in zip(renewed.issue("coordinator"), secured.files, strict=True):
        shutil.copy(new, old)
    assert "certificate" in coordinator.run("jobs", *secured.token("ci")).stderr
    coordinator.reach[-1] = renewed.file
    assert coordinator.run("jobs", *secured.token("ci")).status == 0
    assert "keeping the earlier settings" in coordinator.process.stderr


def test_beyond_loopback_the_coordinator_needs_authentication_or_insecure(sliceprof):
    result = sliceprof(
        "coordinator", "--listen", f"0.0.0.0:{free_port()}", "--logdir", "logs", "--state-dir", "state"
    )

    assert (result.status, "--insecure" in result.stderr) == (2, True), result


def test_a_logdir_cannot_leave_the_roots(lab):
    root, outside = lab.folder / "root", lab.folder / "root-outside"
    root.mkdir()
    outside.mkdir()
    (root / "link").symlink_to(outside)
    coordinator = Coordinator(lab, "--logdir-root", root)
    coordinator.agents([StandIn(lab).address])

    def create(logdir):
        body = json.dumps({"spec": {"job": "train", "duration": "0.1s", "logdir": str(logdir)}})
        line = [
            need("grpcurl"),
            "-plaintext",
            "-d",
            body,
            coordinator.address,
            "sliceprof.v1.Coordinator/CreateCapture",
        ]
        return Outcome(lab.spawn("grpcurl", *line))

    for logdir in (outside, root / "../root-outside", root / "link/x", "relative", "s3://elsewhere"):
        assert "PermissionDenied" in create(logdir).stderr, logdir
    assert coordinator.run("wait", json.loads(create(root / "mine").stdout)["id"]).status == 0
    assert (list(outside.iterdir()), len(list(root.glob("mine/plugins/profile/*/*.pb")))) == ([], 1)


def test_removing_a_token_file_or_the_access_file_takes_its_rights_away(lab, secured):
    def admitted():
        shutil.copy(lab.folder / "other.token", lab.folder / "other-copy.token")
        return [
            secured.coordinator.run("jobs", *secured.token(name)).status == 0
            for name in ("ci-copy", "other-copy")
        ]

    shutil.copy(lab.folder / "ci.token", lab.folder / "ci-copy.token")
    assert admitted() == [True, True]
    (lab.folder / "ci.token").unlink()
    assert admitted() == [False, True]
    shutil.copy(lab.folder / "ci-copy.token", lab.folder / "ci.token")
    assert admitted() == [True, True]
    (lab.folder / "access.toml").unlink()
    assert admitted() == [False, False]


@pytest.mark.parametrize(
    "rule",
    [
        'name = "ci"\ntoken_file = "ci.token"\njobs = "TOKEN"',
        'name = "TOKEN"\ntoken_file = "ci"\njobs = []',
        'name = "TOKEN"\njobs = []',
        'name = "TOKEN"\ntoken_file = "ci.token"\njobs = []',
        'name = "ci"\ntoken_file = "TOKEN"\njobs = []',
        'name = "ci"\nTOKEN = "ci.token"\njobs = []',
        'name = "ci"\ntoken = TOKEN',
        "TOKEN = 1\nTOKEN = 2",
    ],
)
def test_a_token_in_the_wrong_field_is_not_printed(lab, rule):
    token = "secret-of-ci-0123456789"
    (lab.folder / "ci.token").write_text(token)
    (lab.folder / "access.toml").write_text("[[caller]]\n" + rule.replace("TOKEN", token))

    ended = Outcome(Coordinator(lab, "--access-file", lab.folder / "access.toml", wait=False).process, 20)

    assert (ended.status, "access.toml" in ended.stderr, token in ended.stderr) == (1, True, False), ended


@pytest.mark.parametrize("command", [["capture"], ["doctor"], ["schedule", "create", "--every", "1h"]])
def test_a_refused_logdir_is_audited(secured, command):
    coordinator = secured.coordinator

    result = coordinator.run(*command, "--job", "train", "--logdir", "s3://elsewhere/x", *secured.token("ci"))

    assert result.status == 2, result
    [line] = [line for line in coordinator.process.stderr.splitlines() if "s3://elsewhere/x" in line]
    assert all(word in line for word in ("audit", "denied", '"ci"')), line
