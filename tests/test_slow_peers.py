"""Hosts, agents and callers that are slow, or that send too much, cost the others nothing."""

import socket
import struct

import grpc
import pytest
from harness import Agent, Coordinator, Outcome, StandIn, wait_for
from harness.certificates import Authority
from harness.made_up import field
from harness.network import Proxy
from harness.product import target


def port(address):
    return int(address.split(":")[1])


def start_a_call_and_read_nothing(address, path, message):
    """HTTP/2 by hand: a gRPC library would go on reading."""

    def frame(kind, flags, stream, body):
        return len(body).to_bytes(3) + struct.pack(">BBI", kind, flags, stream) + body

    headers = {":method": "POST", ":scheme": "http", ":path": path, ":authority": address}
    headers |= {"content-type": "application/grpc", "te": "trailers"}
    block = b"".join(b"\0%c%b%c%b" % (len(k), k.encode(), len(v), v.encode()) for k, v in headers.items())
    connection = socket.create_connection(("127.0.0.1", port(address)))
    connection.sendall(
        b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
        + frame(4, 0, 0, b"")
        + frame(1, 4, 1, block)
        + frame(0, 1, 1, struct.pack(">BI", 0, len(message)) + message)
    )
    return connection


def test_an_agent_whose_every_handshake_is_slow_gets_through(lab):
    authority = Authority(lab.folder / "tls")
    certificate, key = authority.issue("coordinator")
    coordinator = Coordinator(lab, "--tls-cert", certificate, "--tls-key", key)
    slow = Proxy([port(coordinator.address)], opens_after_seconds=5)
    coordinator.reach = ["--coordinator", f"https://{slow.address}", "--tls-ca", authority.file]

    agent = Agent(coordinator, "worker-0", "--target", target(0, 1, StandIn(lab).address))

    agent.process.wait_to_say("attached")
    assert "deadline has elapsed" in agent.process.stderr


def test_hosts_whose_traces_trickle_in_do_not_hold_up_the_others(lab):
    slow, healthy = StandIn(lab, "--count", 32, "--bytes", 1), StandIn(lab, "--export-ms", 5000)
    dripping = [Proxy([port(address)], bytes_per_second=10_000).address for address in slow.addresses]
    hosts = ",".join([*dripping, healthy.address])

    flags = ["--duration", "300ms", "--export-timeout", "14s", "--json"]
    result = Outcome.of(lab, "capture", "--service_addr", hosts, "--logdir", "logs", *flags)

    assert result.outcomes == ["timed_out"] * 32 + ["captured"], result


def test_a_slow_export_needs_no_second_connection(lab):
    """A direct capture is sure of only one open file for each host."""
    host = Proxy([port(StandIn(lab, "--export-ms", 10_000).address)])

    flags = ["--service_addr", host.address, "--logdir", "logs", "--duration", "300ms", "--json"]
    result = Outcome.of(lab, "capture", *flags)

    assert (result.outcomes, host.connections) == (["captured"], 1), result


def test_a_trace_is_relayed_over_a_slow_link_at_the_first_try(lab):
    profiler, coordinator = StandIn(lab, "--bytes", 2_500_000), Coordinator(lab, "--delivery-timeout", "45s")
    coordinator.reach = [
        "--coordinator",
        Proxy([port(coordinator.address)], bytes_per_second=150_000).address,
    ]
    agent = Agent(coordinator, "worker-0", "--target", target(0, 1, profiler.address))
    coordinator.wait_for_agents(1)

    assert coordinator.capture().outcomes == ["captured"]
    assert "trying again" not in agent.process.stderr


@pytest.mark.parametrize("is_secured", [True, False])
def test_a_huge_hello_is_refused_without_being_decoded(lab, is_secured):
    (lab.folder / "token").write_text("secret-0123456789abcdef\n")
    (lab.folder / "access.toml").write_text('[[agent]]\nname = "*"\ntoken_file = "token"\njobs = ["*"]\n')
    coordinator = Coordinator(lab, *["--access-file", lab.folder / "access.toml"] * is_secured)
    coordinator.process.wait_to_say("ready")
    before = coordinator.process.memory_mib("VmHWM")

    hello = field(1, field(1, b"worker-0") + field(4, b"") * 4_000_000)
    with grpc.insecure_channel(coordinator.address, [("grpc.enable_http_proxy", 0)]) as channel:
        attach = channel.stream_stream("/sliceprof.link.v1.Link/Attach")
        with pytest.raises(grpc.RpcError):
            list(attach(iter([hello]), timeout=60))

    assert coordinator.process.memory_mib("VmHWM") - before < 30
    assert ("needs credentials" in coordinator.process.stderr) == is_secured


def test_stalled_downloads_hold_little_memory_and_nobody_else_up(lab):
    profiler, coordinator = StandIn(lab, "--bytes", 12 << 20), Coordinator(lab)
    coordinator.agents([profiler.address])
    capture = coordinator.capture().json["id"]
    before = coordinator.process.memory_mib("VmHWM")

    request = field(1, capture.encode()) + field(2, b"worker-0")
    path = "/sliceprof.v1.Coordinator/DownloadTrace"
    stalled = [start_a_call_and_read_nothing(coordinator.address, path, request) for _ in range(200)]
    wait_for(lambda: coordinator.process.stderr.count("download") >= 200, "the downloads to begin")
    fetched = coordinator.run("fetch", capture, "--logdir", lab.folder / "fetched", "--json")

    assert (fetched.outcomes, coordinator.process.memory_mib("VmHWM") - before < 150) == (["captured"], True)
    for connection in stalled:
        connection.close()
