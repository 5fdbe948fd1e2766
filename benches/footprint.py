"""What sliceprof costs the job: when idle, during a capture, and after a thousand."""

import itertools
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median

from harness import Coordinator, JaxJob, Lab, Process, StandIn, wait_for
from measure import Row, cpu_seconds, timed, xprof_client

IDLE_SECONDS = 60
ROUNDS, SPAN_SECONDS = 5, 2
# Within this the job's own step time wanders from one span to the next.
NOISE = 0.02
WARM_UP, CAPTURES, HISTORY = 300, 1000, 100


def idle_agent(lab: Lab) -> Iterator[Row]:
    profiler = StandIn(lab)
    (agent,) = Coordinator(lab).agents([profiler.address])
    before = cpu_seconds(agent.process)
    time.sleep(IDLE_SECONDS)
    share = (cpu_seconds(agent.process) - before) / IDLE_SECONDS
    memory, calls = agent.process.memory_mib(), len(profiler.calls())
    yield Row(
        f"An idle agent, over {IDLE_SECONDS} s",
        "20 MiB; 0.1% of a core; no call",
        f"{memory:.1f} MiB; {share:.2%}; {calls} calls",
        "",
        memory <= 20 and share <= 0.001 and calls == 0,
    )


def step_time(lab: Lab) -> Iterator[Row]:
    log = lab.folder / "steps"
    job, coordinator = JaxJob(lab, 4, rank_flags={0: ["--step-log", log]}), Coordinator(lab)
    coordinator.agents(job.addresses)

    def steps_ms(began: float) -> list[float]:
        ends = [
            end
            for end in map(float, log.read_text().split("\n")[:-1])
            if began <= end <= began + SPAN_SECONDS
        ]
        return [(later - earlier) * 1000 for earlier, later in itertools.pairwise(ends)]

    def around(capture: Callable[[], float]) -> list[float]:
        spans: list[list[float]] = [[], [], []]
        for _ in range(ROUNDS):
            before = time.monotonic()
            time.sleep(SPAN_SECONDS)
            # Both clients return soon after their window ends.
            after = capture()
            time.sleep(SPAN_SECONDS)
            for span, began in zip(spans, [before, after - SPAN_SECONDS, after], strict=True):
                span += steps_ms(began)
        return [median(span) for span in spans]

    def our_capture() -> float:
        timed(coordinator.start("capture", "--job", "train", "--duration", f"{SPAN_SECONDS}s"))
        return time.monotonic()

    ours = around(our_capture)
    peer = around(lambda: xprof_client(lab, job.service_addr, lab.folder / "peer", SPAN_SECONDS * 1000)[1])
    yield Row(
        "The job's median step before, during and after a capture",
        f"no change after (within {NOISE:.0%})",
        "{:.2f}, {:.2f}, {:.2f} ms".format(*ours),
        "xprof's client: {:.2f}, {:.2f}, {:.2f} ms".format(*peer),
        abs(ours[2] / ours[0] - 1) <= NOISE,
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
