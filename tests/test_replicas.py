"""Several coordinators on a real etcd."""

import signal
import subprocess

from harness import Coordinator, Outcome, StandIn, need, wait_for
from harness.certificates import Authority
from harness.network import Proxy
from harness.oncall import ask
from harness.services import Etcd


def leads(coordinator):
    return "sliceprof_leader 1" in ask(coordinator.metrics, "/metrics")[1]


def two_replicas(lab):
    etcd = Etcd(lab)
    leader = Coordinator(lab, "--etcd", etcd.url)
    leader.process.wait_to_say("ready")
    return etcd, leader, Coordinator(lab, "--etcd", etcd.url)


def etcdctl(url, *args):
    line = [need("etcdctl"), "--endpoints", url, *map(str, args)]
    return subprocess.run(line, check=True, capture_output=True, text=True, timeout=30).stdout


def test_killing_the_leader_mid_window_still_completes_the_capture(lab):
    _, leader, follower = two_replicas(lab)
    profilers = StandIn(lab, "--count", 3)
    follower.reach = ["--coordinator", f"{leader.url},{follower.url}"]
    follower.agents(profilers.addresses)
    client = follower.start("capture", "--job", "train", "--duration", "2s", "--json")
    wait_for(lambda: len(profilers.calls("window")) == 3, "the window")

    leader.process.kill()

    assert (Outcome(client).outcomes, len(profilers.calls("window"))) == (["captured"] * 3, 3)
    assert leads(follower)


def test_one_address_that_balances_over_all_replicas_finds_the_leader(lab):
    _, leader, follower = two_replicas(lab)
    balancer = Proxy([int(replica.address.split(":")[1]) for replica in (follower, leader)])
    leader.reach = ["--coordinator", balancer.address]
    leader.agents(StandIn(lab, "--count", 2).addresses)

    assert [leader.capture().status for _ in range(2)] == [0, 0]
    leader.process.signal(signal.SIGTERM)
    assert leader.process.wait() == 0
    assert (leader.capture().status, len(leader.run("list", "--json").lines)) == (0, 3)


def test_a_leader_that_was_paused_and_wakes_up_writes_nothing(lab):
    etcd, leader, follower = two_replicas(lab)
    profiler = StandIn(lab)
    follower.reach = ["--coordinator", f"{leader.url},{follower.url}"]
    follower.agents([profiler.address])
    client = follower.start("capture", "--job", "train", "--duration", "2s", "--json")
    profiler.wait_until_armed()

    leader.process.signal(signal.SIGSTOP)
    result = Outcome(client)
    state = etcdctl(etcd.url, "get", "--prefix", "/sliceprof/state/")
    leader.process.signal(signal.SIGCONT)
    wait_for(lambda: not leads(leader), "the old leader to step down")

    assert result.outcomes == ["captured"], result
    assert leader.show(result.json["id"]) == result.json
    assert (etcdctl(etcd.url, "get", "--prefix", "/sliceprof/state/"), len(profiler.calls("window"))) == (
        state,
        1,
    )


def test_a_coordinator_waits_for_etcd_and_outlasts_its_restart(lab):
    etcd = Etcd(lab)
    etcd.process.kill()
    coordinator = Coordinator(lab, "--etcd", etcd.url)
    coordinator.process.wait_to_say("trying again")
    etcd.process.start()
    coordinator.process.wait_to_say("ready")
    profiler = StandIn(lab)
    coordinator.agents([profiler.address])
    client = coordinator.start("capture", "--job", "train", "--duration", "1s", "--json")
    profiler.wait_until_armed()

    etcd.process.kill()
    wait_for(lambda: not leads(coordinator), "the term to end")
    etcd.process.start()

    assert Outcome(client).outcomes == ["captured"]


def test_a_commit_that_times_out_but_lands_makes_one_capture(lab):
    etcd = Etcd(lab)
    path = Proxy([int(etcd.url.rsplit(":", 1)[1])])
    profiler, coordinator = (
        StandIn(lab),
        Coordinator(lab, "--etcd", f"http://{path.address}", "--etcd-lease", "60s"),
    )
    coordinator.agents([profiler.address])

    def stored():
        return etcdctl(etcd.url, "get", "--prefix", "--keys-only", "/sliceprof/state/captures/").split()

    path.answering.clear()
    client = coordinator.start("capture", "--job", "train", "--duration", "300ms", "--json")
    wait_for(stored, "the commit to land")
    wait_for(lambda: not leads(coordinator), "the commit to time out")
    path.answering.set()

    assert (Outcome(client).outcomes, len(stored()), len(profiler.calls("window"))) == (["captured"], 1, 1)


def test_etcd_with_mutual_tls_and_a_password(lab):
    authority = Authority(lab.folder / "pki")
    (certificate, key), (our_certificate, our_key) = authority.issue("etcd"), authority.issue("root")
    tls = [
        "--cert-file",
        certificate,
        "--key-file",
        key,
        "--trusted-ca-file",
        authority.file,
        "--client-cert-auth",
    ]
    etcd = Etcd(lab, *tls, scheme="https")
    admin = [etcd.url, "--cacert", authority.file, "--cert", our_certificate, "--key", our_key]
    etcdctl(*admin, "user", "add", "root:the-right-password")
    etcdctl(*admin, "auth", "enable")
    password = lab.folder / "password"
    flags = [
        "--etcd",
        etcd.url,
        "--etcd-ca",
        authority.file,
        "--etcd-cert",
        our_certificate,
        "--etcd-key",
        our_key,
    ]
    flags += ["--etcd-user", "root", "--etcd-password-file", password]

    password.write_text("a-wrong-password\n")
    refused = Outcome(Coordinator(lab, *flags, wait=False).process)
    password.write_text("the-right-password\n")
    coordinator = Coordinator(lab, *flags)
    coordinator.agents([StandIn(lab).address])

    assert (refused.status, "etcd refused us" in refused.stderr, "a-wrong" in refused.stderr) == (
        1,
        True,
        False,
    ), refused
    assert coordinator.capture().status == 0


def test_state_of_a_newer_release_stops_the_coordinator_and_is_left_alone(lab):
    etcd = Etcd(lab)
    etcdctl(etcd.url, "put", "/sliceprof/state/format", "999")

    result = Outcome(Coordinator(lab, "--etcd", etcd.url, wait=False).process)

    assert (result.status, "newer sliceprof" in result.stderr) == (1, True), result
    assert etcdctl(etcd.url, "get", "--prefix", "/sliceprof/").split() == ["/sliceprof/state/format", "999"]
