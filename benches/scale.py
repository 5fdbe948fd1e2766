"""A whole slice: the real coordinator and agents, on stand-in profilers."""

import time
from collections.abc import Iterator
from typing import NamedTuple

from harness import Coordinator, Lab, Outcome, StandIn, wait_for
from harness.services import Etcd
from measure import Row, cpu_seconds, timed

SLICE = 2304
TRACE_BYTES = 200_000


class Figures(NamedTuple):
    armed_seconds: float
    captured: int
    coordinator_mib: float
    coordinator_cpu: float
    reconnect_seconds: float


def with_agents(parent: Lab, size: int, store: str) -> Figures:
    with Lab(parent.folder / f"{store}-{size}", parent.binaries) as lab:
        profilers = StandIn(lab, "--count", size, "--bytes", TRACE_BYTES)
        coordinator = Coordinator(lab, *(["--etcd", Etcd(lab).url] if store == "etcd" else []))
        swarm = [
            "swarm",
            "--coordinator",
            coordinator.url,
            "--job",
            "train",
            "--addresses",
            profilers.address,
        ]
        lab.spawn("swarm", lab.standin, *swarm, "--state-dir", lab.folder / "agents")
        coordinator.wait_for_agents(size)

        cpu, asked = cpu_seconds(coordinator.process), time.time_ns()
        result = coordinator.capture("--duration", "2s")
        armed = (max(call["at_ns"] for call in profilers.calls("window")) - asked) / 1e9
        cpu, peak = cpu_seconds(coordinator.process) - cpu, coordinator.process.memory_mib("VmHWM")

        coordinator.process.kill()
        coordinator.process.start()
        coordinator.wait_for_agents(size)
        back = time.monotonic() - coordinator.process.started
        return Figures(armed, result.outcomes.count("captured"), peak, cpu, back)


def agents(lab: Lab) -> Iterator[Row]:
    for store in ("redb", "etcd"):
        tenth, whole = with_agents(lab, SLICE // 10, store), with_agents(lab, SLICE, store)
        growth = whole.coordinator_cpu / tenth.coordinator_cpu
        yield Row(
            f"{SLICE:,} agents, on {store}",
            "all armed in 2 s; all delivered; 256 MiB; linear",
            f"armed in {whole.armed_seconds:.2f} s; {whole.captured:,} delivered; "
            f"{whole.coordinator_mib:.0f} MiB; "
            f"{whole.coordinator_cpu:.1f} s of coordinator CPU ({growth:.1f}×)",
            f"{SLICE // 10} agents: {tenth.armed_seconds:.2f} s; "
            f"{tenth.coordinator_mib:.0f} MiB; {tenth.coordinator_cpu:.2f} s",
            whole.armed_seconds <= 2
            and whole.captured == SLICE
            and whole.coordinator_mib < 256
            and growth <= 10,
        )
        yield Row(
            f"All {SLICE:,} agents back after kill -9 of the coordinator, on {store}",
            "10 s",
            f"{whole.reconnect_seconds:.1f} s",
            f"{SLICE // 10} agents: {tenth.reconnect_seconds:.1f} s",
            whole.reconnect_seconds <= 10,
        )


def direct(lab: Lab) -> Iterator[Row]:
    profilers = StandIn(lab, "--count", SLICE, "--bytes", TRACE_BYTES)
    flags = ["--service_addr", profilers.address, "--logdir", "logs", "--duration", "2s", "--json"]
    run = timed(lab.start("capture", *flags), watch_memory=True)
    captured = run.outcome.outcomes.count("captured")
    measured = f"{captured:,} captured in {run.seconds:.1f} s with a 2 s window; {run.peak_mib:.0f} MiB"
    yield Row(f"{SLICE:,} addresses in direct mode", "all captured", measured, "", captured == SLICE)


def machine(lab: Lab) -> Iterator[Row]:
    def seconds(targets: int) -> float:
        line = [lab.standin, "machine", str(targets)]
        return min(float(timed(lab.spawn("machine", *map(str, line))).outcome.stdout) for _ in range(5))

    small, large = seconds(SLICE), seconds(SLICE * 10)
    yield Row(
        f"{SLICE * 10:,} targets in the state machine alone",
        "linear: under 20× for 10× the targets (quadratic is 100×)",
        f"{large * 1000:.0f} ms, {large / small:.1f}×",
        f"{SLICE:,} targets: {small * 1000:.1f} ms",
        large / small < 20,
    )


def failover(lab: Lab) -> Iterator[Row]:
    etcd, profilers = Etcd(lab), StandIn(lab, "--count", 4)
    leader = Coordinator(lab, "--etcd", etcd.url)
    leader.process.wait_to_say("ready")
    leader.reach = ["--coordinator", f"{leader.url},{Coordinator(lab, '--etcd', etcd.url).url}"]
    leader.agents(profilers.addresses)
    client = leader.start("capture", "--job", "train", "--duration", "2s")
    wait_for(lambda: len(profilers.calls("window")) == 4, "the window")
    time.sleep(1)

    killed = time.monotonic()
    leader.process.kill()
    status, seconds = Outcome(client).status, time.monotonic() - killed
    what = "From kill -9 of the leader mid-window to the capture's result"
    yield Row(
        what, "15 s", f"{seconds:.1f} s, exit {status}", "the lease is 5 s", status == 0 and seconds <= 15
    )
