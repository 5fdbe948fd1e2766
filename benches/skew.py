"""True start skew and wall time on real JAX processes. The truth is known: we set the clocks wrong."""

import shutil
from collections.abc import Iterator, Sequence
from datetime import datetime
from pathlib import Path
from statistics import median

from harness import Agent, Coordinator, JaxJob, Lab
from harness.namespaces import SlowNetwork
from harness.product import target
from jax.profiler import ProfileData
from measure import Row, Timed, timed, xprof_client

CLOCK_ERRORS_MS = [0, 40, -25, 100]
RUNS = 20
WINDOW_MS = 300


def true_skew_ms(files: Sequence[Path], errors_ms: Sequence[int]) -> float:
    """`files` are in rank order."""
    starts = []
    for file, error_ms in zip(files, errors_ms, strict=True):
        (plane,) = (
            plane for plane in ProfileData.from_file(str(file)).planes if plane.name == "Task Environment"
        )
        # Lazily: a later stat holds bytes, which ProfileData cannot turn into text.
        start = next(int(value) for name, value in plane.stats if name == "profile_start_time")
        starts.append(start - error_ms * 1_000_000)
    return (max(starts) - min(starts)) / 1e6


def skew_of(run: Timed, errors_ms: Sequence[int]) -> float:
    return true_skew_ms([run.outcome.session / one["file"] for one in run.outcome.json["targets"]], errors_ms)


def captures(coordinator: Coordinator, addresses: str) -> Iterator[tuple[str, list[Timed]]]:
    lab, shared = coordinator.lab, ["capture", "--duration_ms", str(WINDOW_MS), "--json"]
    direct = ["--service_addr", addresses, "--logdir", "logs"]
    yield "direct", [timed(lab.start(*shared, *direct)) for _ in range(RUNS)]
    yield "through agents", [timed(coordinator.start(*shared, "--job", "train")) for _ in range(RUNS)]


def on_loopback(parent: Lab) -> Iterator[Row]:
    for clocks, errors_ms in [("equal clocks", [0] * 4), ("clocks wrong by up to 100 ms", CLOCK_ERRORS_MS)]:
        with Lab(parent.folder / str(max(errors_ms)), parent.binaries) as lab:
            job, coordinator = JaxJob(lab, 4, clock_errors_ms=errors_ms), Coordinator(lab)
            coordinator.agents(job.addresses, envs=job.envs)
            # Its skew on wrong clocks is the same every time.
            peer = by_xprof(lab, job.addresses, errors_ms, 1 if any(errors_ms) else RUNS)
            alone = by_xprof(lab, job.addresses[:1], errors_ms[:1], 5)
            for mode, runs in captures(coordinator, job.service_addr):
                skews, theirs = [skew_of(run, errors_ms) for run in runs], [skew for _, skew in peer]
                yield Row(
                    f"True start skew of 4 JAX processes, {clocks}, {mode}",
                    f"median 0.25 ms, worst of {RUNS} 1 ms",
                    f"median {median(skews):.2f} ms, worst {max(skews):.2f} ms",
                    f"xprof's client: median {median(theirs):.2f} ms, "
                    f"worst of {len(theirs)} {max(theirs):.2f} ms",
                    median(skews) <= 0.25 and max(skews) <= 1,
                )
                if not any(errors_ms):
                    wall = median(run.seconds for run in runs) * 1000 - WINDOW_MS
                    best, usual = (median(beyond for beyond, _ in calls) for calls in (alone, peer))
                    yield Row(
                        f"The whole command's time beyond a {WINDOW_MS} ms window, {mode}",
                        "50 ms",
                        f"{wall:.0f} ms: {parts_beyond_window(runs)}",
                        f"xprof's call: {best:.0f} ms for one host; {usual:.0f} ms for four",
                        wall <= 50,
                    )


def parts_beyond_window(runs: Sequence[Timed]) -> str:
    def parts(run: Timed) -> tuple[float, float, float]:
        manifest = run.outcome.json
        asked, opened = map(datetime.fromisoformat, (manifest["created"], manifest["window"]["start"]))
        before = (opened - asked).total_seconds() * 1000
        export = max(target["export_ms"] for target in manifest["targets"])
        return before, export, run.seconds * 1000 - WINDOW_MS - before - export

    before, export, rest = map(median, zip(*map(parts, runs), strict=True))
    return f"preparing and the lead {before:.0f}, the export {export:.0f}, starting and storing {rest:.0f}"


def by_xprof(
    lab: Lab, addresses: Sequence[str], errors_ms: Sequence[int], count: int
) -> list[tuple[float, float]]:
    """For each run, the time beyond the window and the true skew, in ms."""
    runs = []
    for _ in range(count):
        began, ended = xprof_client(lab, ",".join(addresses), lab.folder / "peer", WINDOW_MS)
        files = [next(lab.folder.glob(f"peer/**/*{one.split(':')[1]}.xplane.pb")) for one in addresses]
        runs.append(((ended - began) * 1000 - WINDOW_MS, true_skew_ms(files, errors_ms)))
        shutil.rmtree(lab.folder / "peer")
    return runs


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
            true = [skew_of(run, CLOCK_ERRORS_MS) for run in runs]
            stated = [run.outcome.json["start_skew_us"] / 1000 for run in runs]
            margins = [run.outcome.json["start_skew_uncertainty_us"] / 1000 for run in runs]
            within = sum(abs(a - b) <= margin for a, b, margin in zip(true, stated, margins, strict=True))
            yield Row(
                f"True start skew over links of 2 ± 1 ms, {mode}",
                f"within the stated uncertainty in 19 of {RUNS}",
                f"{within} of {RUNS}; median true skew {median(true):.2f} ms",
                f"stated: {median(stated):.2f} ± {median(margins):.1f} ms",
                within >= 19,
            )
