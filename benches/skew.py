"""True start skew and wall time on real JAX processes. The truth is known: we set the clocks wrong."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import median

from harness import Agent, Coordinator, JaxJob, Lab
from harness.namespaces import SlowNetwork
from harness.product import target
from jax.profiler import ProfileData
from measure import Row, Timed, timed, xprof_client

CLOCK_ERRORS_MS = [0, 40, -25, 100]
RUNS, PEER_RUNS = 20, 3
WINDOW_MS = 300


def true_skew_ms(files: Sequence[Path]) -> float:
    """`files` are in rank order."""
    starts = []
    for file, error_ms in zip(files, CLOCK_ERRORS_MS, strict=True):
        (plane,) = (
            plane for plane in ProfileData.from_file(str(file)).planes if plane.name == "Task Environment"
        )
        # Lazily: a later stat holds bytes, which ProfileData cannot turn into text.
        start = next(int(value) for name, value in plane.stats if name == "profile_start_time")
        starts.append(start - error_ms * 1_000_000)
    return (max(starts) - min(starts)) / 1e6


def skew_of(run: Timed) -> float:
    return true_skew_ms([run.outcome.session / target["file"] for target in run.outcome.json["targets"]])


def captures(coordinator: Coordinator, addresses: str) -> Iterator[tuple[str, list[Timed]]]:
    lab, shared = coordinator.lab, ["capture", "--duration_ms", str(WINDOW_MS), "--json"]
    direct = ["--service_addr", addresses, "--logdir", "logs"]
    yield "direct", [timed(lab.start(*shared, *direct)) for _ in range(RUNS)]
    yield "through agents", [timed(coordinator.start(*shared, "--job", "train")) for _ in range(RUNS)]


def on_loopback(lab: Lab) -> Iterator[Row]:
    job, coordinator = JaxJob(lab, 4, clock_errors_ms=CLOCK_ERRORS_MS), Coordinator(lab)
    coordinator.agents(job.addresses, envs=job.envs)
    peer_walls, peer_skews = [], []
    for run in range(PEER_RUNS):
        logdir = lab.folder / f"peer-{run}"
        began, ended = xprof_client(lab, job.service_addr, logdir, WINDOW_MS)
        peer_walls.append(ended - began - WINDOW_MS / 1000)
        ports = [address.split(":")[1] for address in job.addresses]
        peer_skews.append(true_skew_ms([next(logdir.rglob(f"*{port}.xplane.pb")) for port in ports]))

    for mode, runs in captures(coordinator, job.service_addr):
        skews = [skew_of(run) for run in runs]
        yield Row(
            f"True start skew, 4 JAX processes, clocks wrong by up to 100 ms, {mode}",
            f"median 0.25 ms, worst of {RUNS} 1 ms",
            f"median {median(skews):.2f} ms, worst {max(skews):.2f} ms",
            f"xprof's client: {median(peer_skews):.0f} ms",
            median(skews) <= 0.25 and max(skews) <= 1,
        )
        wall, peer = median(run.seconds for run in runs) - WINDOW_MS / 1000, median(peer_walls)
        yield Row(
            f"Wall time beyond a {WINDOW_MS} ms window, 4 hosts, {mode}",
            "1/20 of the peer's",
            f"{wall * 1000:.0f} ms, 1/{peer / wall:.0f}",
            f"xprof's client: {peer:.2f} s",
            wall <= peer / 20,
        )


def over_slow_links(lab: Lab) -> Iterator[Row]:
    with SlowNetwork(lab, hosts=4, delay_ms=2, jitter_ms=1) as network:
        coordinator, addresses = Coordinator(network.hub, "--insecure", host="0.0.0.0"), []
        local = coordinator.address.replace("0.0.0.0", "127.0.0.1")
        for rank, (host, error_ms) in enumerate(zip(network.hosts, CLOCK_ERRORS_MS, strict=True)):
            job = JaxJob(host, 1, clock_errors_ms=[error_ms])
            addresses.append(job.service_addr.replace("127.0.0.1", host.address))
            coordinator.reach = ["--coordinator", local.replace("127.0.0.1", host.gateway)]
            Agent(
                coordinator,
                f"worker-{rank}",
                "--target",
                target(rank, 4, job.service_addr),
                env=job.envs[0],
                lab=host,
            )
        coordinator.reach = ["--coordinator", local]
        coordinator.wait_for_agents(4)

        for mode, runs in captures(coordinator, ",".join(addresses)):
            true = [skew_of(run) for run in runs]
            stated = [run.outcome.json["start_skew_us"] / 1000 for run in runs]
            margins = [run.outcome.json["start_skew_uncertainty_us"] / 1000 for run in runs]
            within = sum(abs(a - b) <= margin for a, b, margin in zip(true, stated, margins, strict=True))
            yield Row(
                f"The same over links with 2 ms delay and 1 ms jitter, {mode}",
                f"within the stated uncertainty in 19 of {RUNS}",
                f"{within} of {RUNS}; median true skew {median(true):.2f} ms",
                f"stated: {median(stated):.2f} ± {median(margins):.1f} ms",
                within >= 19,
            )
