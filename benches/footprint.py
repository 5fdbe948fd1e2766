"""What sliceprof costs the job: when idle, during a capture, and after a thousand."""

import itertools
import time
from collections.abc import Callable, Iterator
from datetime import datetime
from pathlib import Path
from statistics import mean, median

from harness import Coordinator, JaxJob, Lab, Process, StandIn, wait_for
from measure import STEADY_HEAP, XPROF_DELAY_SECONDS, Row, cpu_seconds, timed, xprof_client

IDLE_SECONDS = 60
ROUNDS, SPAN_SECONDS = 7, 2
# Within this the job's own step time wanders from one span to the next.
NOISE = 0.02
WARM_UP, CAPTURES, HISTORY = 300, 1000, 100


def idle_agent(lab: Lab) -> Iterator[Row]:
    profiler = StandIn(lab)
    (agent,) = Coordinator(lab).agents([profiler.address])
    before = cpu_seconds(agent.process.child.pid)
    time.sleep(IDLE_SECONDS)
    share = (cpu_seconds(agent.process.child.pid) - before) / IDLE_SECONDS
    memory, calls = agent.process.memory_mib(), len(profiler.calls())
    yield Row(
        f"An idle agent, over {IDLE_SECONDS} s",
        "20 MiB; 0.1% of a core; no call",
        f"{memory:.1f} MiB; {share:.2%}; {calls} calls",
        "",
        memory <= 20 and share <= 0.001 and calls == 0,
    )


def step_time(lab: Lab) -> Iterator[Row]:
    """The job never sleeps, and its two processes fill both cores."""
    log = lab.folder / "steps"
    job = JaxJob(
        lab, 2, "--input-ms", 0, "--extra-compute", 8, rank_flags={0: ["--step-log", log]}, env=STEADY_HEAP
    )
    coordinator = Coordinator(lab)
    coordinator.agents(job.addresses)

    def steps_ms(began: float, ended: float) -> list[float]:
        ends = map(float, log.read_text().split("\n")[:-1])
        return [(end - start) * 1000 for start, end in itertools.pairwise(ends) if began <= end <= ended]

    def ours() -> float:
        flags = ["--job", "train", "--duration", f"{SPAN_SECONDS}s", "--json"]
        start = timed(coordinator.start("capture", *flags)).outcome.json["window"]["start"]
        return datetime.fromisoformat(start).timestamp() - time.time() + time.monotonic()

    def xprofs() -> float:
        window = SPAN_SECONDS * 1000
        return xprof_client(lab, job.service_addr, lab.folder / "peer", window)[0] + XPROF_DELAY_SECONDS

    # For each client: the mean step before, in and after a window, and the longest before and in export.
    figures: dict[Callable[[], float], list[list[float]]] = {ours: [], xprofs: []}
    for _, (capture, rounds) in itertools.product(range(ROUNDS), figures.items()):
        began = time.monotonic()
        time.sleep(SPAN_SECONDS)
        opened, ended = capture(), time.monotonic()
        time.sleep(SPAN_SECONDS)
        closed = opened + SPAN_SECONDS
        spans = [(began, began + SPAN_SECONDS), (opened, closed), (ended, ended + SPAN_SECONDS)]
        before, during, after = (steps_ms(*span) for span in spans)
        rounds.append(
            [mean(before), mean(during), mean(after), max(before), max(steps_ms(closed, ended + 0.1))]
        )
    mine, peer = ([median(column) for column in zip(*rounds, strict=True)] for rounds in figures.values())
    yield Row(
        "A busy job's mean step before, in and after a window",
        f"no change after, within {NOISE:.0%}",
        "{:.2f}, {:.2f}, {:.2f} ms".format(*mine),
        "xprof's client: {:.2f}, {:.2f}, {:.2f} ms".format(*peer),
        abs(mine[2] / mine[0] - 1) <= NOISE,
    )
    what, beside = "Its longest step during the export", "xprof's client: {4:.0f} ms; before: {3:.0f} ms"
    yield Row(
        what, "at most twice the peer's", f"{mine[4]:.0f} ms", beside.format(*peer), mine[4] <= 2 * peer[4]
    )


def soak(lab: Lab) -> Iterator[Row]:
    coordinator = Coordinator(lab, "--history", HISTORY)
    agents = coordinator.agents(StandIn(lab, "--count", 4, "--bytes", 200_000).addresses)

    def open_files(process: Process) -> int:
        return len(list(Path(f"/proc/{process.child.pid}/fd").iterdir()))

    def after(captures: int) -> list[float]:
        timed(
            coordinator.start("capture", "--job", "train", "--duration", "50ms", "--automatic", captures, 0)
        )
        wait_for(
            lambda: len(coordinator.run("list").stdout.splitlines()) <= HISTORY + 1,
            "the history limit",
            every=0.5,
        )
        services = [coordinator.process, agents[0].process]
        spooled = sum(len(list(agent.state_dir.glob("spool/*"))) for agent in agents)
        state_mib = (coordinator.state_dir / "state.redb").stat().st_size / 2**20
        return [
            *(service.memory_mib() for service in services),
            *map(open_files, services),
            spooled,
            state_mib,
        ]

    early, late = after(WARM_UP), after(CAPTURES)
    words = "coordinator and agent {:.0f} and {:.0f} MiB, {:.0f} and {:.0f} open files; "
    words += "{:.0f} spooled; state {:.1f} MiB"
    yield Row(
        f"{CAPTURES:,} captures in a row, with --history {HISTORY}",
        "flat (within 25%)",
        words.format(*late),
        f"before them, after {WARM_UP}: {words.format(*early)}",
        all(now <= 1.25 * then for then, now in zip(early, late, strict=True)),
    )
