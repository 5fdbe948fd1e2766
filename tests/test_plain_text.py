"""No token crosses a network in plain text without `--insecure`."""

import sys

import pytest
from harness import Coordinator, Outcome, free_port
from harness.namespaces import Namespace
from harness.run import run
from harness.services import Gcs
from harness.tools import need_root

# The resolver reads this as 127.0.0.1. To sliceprof it is a name, which could be any host's.
ELSEWHERE = "127.1"


@pytest.fixture
def secured(lab):
    """The flags of a coordinator that wants a token, and of a client that has it."""
    (lab.folder / "token").write_text("a-secret-0123456789")
    (lab.folder / "access.toml").write_text('[[caller]]\nname = "me"\ntoken_file = "token"\njobs = ["*"]\n')
    return ["--access-file", lab.folder / "access.toml"], ["--token-file", lab.folder / "token"]


def test_a_client_sends_its_token_to_loopback_and_elsewhere_only_when_told_to(lab, sliceprof, secured):
    access, token = secured
    port = Coordinator(lab, *access).address.split(":")[1]

    def jobs(hosts, *flags, **options):
        return sliceprof(
            "jobs", "--coordinator", ",".join(f"{host}:{port}" for host in hosts), *token, *flags, **options
        )

    for refused in [jobs([ELSEWHERE]), jobs(["localhost", f"http://{ELSEWHERE}"])]:
        assert refused.status == 2 and "--insecure" in refused.stderr, refused
    assert jobs(["localhost"]).status == 0
    assert jobs([ELSEWHERE], "--insecure").status == 0
    assert jobs([ELSEWHERE], env={"SLICEPROF_INSECURE": "1"}).status == 0


def test_an_agent_does_not_start_and_a_job_under_run_runs_on(lab, secured):
    reach = ["--coordinator", f"{ELSEWHERE}:{free_port()}", *secured[1]]

    agent = Outcome(lab.start("agent", "--state-dir", "state", *reach), 20)
    job = Outcome(run(lab, "sh", "-c", "echo trained; exit 7", flags=reach))

    assert agent.status == 2 and "--insecure" in agent.stderr, agent
    assert (job.status, job.stdout) == (7, "trained\n")
    (line,) = job.stderr.splitlines()
    assert line.startswith("sliceprof:") and "--insecure" in line


def test_a_coordinator_takes_tokens_without_tls_only_when_told_to_and_still_checks_them(
    lab, sliceprof, secured
):
    access, token = secured

    refused = Outcome(Coordinator(lab, *access, host="0.0.0.0", wait=False).process, 20)
    coordinator = Coordinator(lab, *access, "--insecure", host="0.0.0.0")

    assert refused.status == 2 and "--tls-cert" in refused.stderr and "--insecure" in refused.stderr, refused
    assert (coordinator.run("jobs").status, coordinator.run("jobs", *token).status) == (2, 0)


def test_etcds_password_is_a_token_too(lab):
    etcd = [
        "--etcd",
        f"http://{ELSEWHERE}:{free_port()}",
        "--etcd-user",
        "me",
        "--etcd-password-file",
        "/dev/null",
    ]

    refused = Outcome(Coordinator(lab, *etcd, wait=False).process, 20)

    assert refused.status == 2 and "--insecure" in refused.stderr, refused


WANTS_A_TOKEN = """
from http.server import BaseHTTPRequestHandler, HTTPServer

class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        print(self.headers["Authorization"], flush=True)
        self.send_error(422 if self.headers["Authorization"] else 401)

server = HTTPServer(("", 9012), Handler)
print("listening", flush=True)
server.serve_forever()
"""


def test_a_pathways_token_goes_to_another_host_only_when_told_to(lab):
    need_root("network namespaces")
    with Namespace(lab, "near", "10.98.0") as near, Namespace(lab, "far", "10.98.0") as far:
        near.ip(f"link add near type veth peer name far netns {far.name}")
        for host, device, address in [(near, "near", far.gateway), (far, "far", far.address)]:
            host.ip(f"address add {address}/24 dev {device}")
            host.ip(f"link set {device} up")
        server = far.spawn("pathways", sys.executable, "-c", WANTS_A_TOKEN)
        server.wait_to_say("listening")
        bucket = Gcs(near)
        doctor = ["doctor", "--backend=pathways", f"--service_addr={far.address}:9012", "--json"]
        doctor += ["--logdir", bucket.url]
        env = bucket.env | {"PATHWAYS_PROFILING_AUTH_TOKEN": "a-secret"}

        refused, allowed = (
            Outcome.of(near, *doctor, env=env),
            Outcome.of(near, *doctor, "--insecure", env=env),
        )

    assert "--insecure" in refused.json["targets"][0]["message"] and allowed.outcomes == ["ready"], refused
    assert server.stdout.splitlines() == ["listening", "None", "Bearer a-secret"]
