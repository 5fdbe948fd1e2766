"""Real jobs with the causes of public bug reports. Each case's docstring in incidents.py is its right
answer."""

import signal
import sys
import time

import pytest
from harness import ROOT, Coordinator, free_port
from harness.run import run, status, wait_for_status

INCIDENTS = ROOT / "tests/lab/jobs/incidents.py"
pytestmark = pytest.mark.live


@pytest.fixture
def coordinator(lab):
    return Coordinator(lab, "--stall-after", "5s")


def start(coordinator, case, size=2, started=None, until="ready"):
    port = free_port()
    command = lambda rank: [sys.executable, INCIDENTS, case, str(rank), str(size), str(port)]  # noqa: E731
    ranks = [run(coordinator.lab, *command(rank), coordinator=coordinator) for rank in range(started or size)]
    ranks[0].wait_to_say(until, 300)
    return ranks


def of_kind(now, kind):
    return [incident for incident in now["incidents"] if incident["kind"] == kind]


def first(coordinator, kind):
    return of_kind(
        wait_for_status(coordinator, lambda now: of_kind(now, kind), f"a {kind}", seconds=60), kind
    )[0]


@pytest.mark.parametrize(
    ("case", "size", "ranks", "words"),
    [
        ("restore_stall", 3, [2], ["read_shard"]),
        ("rank0_gather", 2, [0], ["log_statistics"]),
        ("best_save", 3, [], ["save_best_model", "train ("]),
        ("uneven_exit", 2, [1], ["end of its program"]),
        ("loader_worker", 2, [1], ["decode_image", "next_batch"]),
    ],
)
def test_a_hang_has_its_rank_and_line(coordinator, case, size, ranks, words):
    start(coordinator, case, size, until="fault")

    hang = first(coordinator, "hang")

    assert hang["ranks"] == ranks and all(word in hang["cause"] for word in words), hang


def test_a_host_that_never_starts_is_named(coordinator):
    start(coordinator, "absent_host", 3, started=2, until="fault")

    hang = first(coordinator, "hang")

    assert (hang["ranks"], "jax.distributed.initialize" in hang["cause"]) == ([2], True), hang


def test_a_rank_that_is_killed_is_named_for_each_attempt(coordinator):
    for _ in range(2):
        ranks = start(coordinator, "oom_loop", 3, until="fault")
        ranks[2].wait()
        time.sleep(2)
        for rank in ranks:
            rank.kill()

    now = wait_for_status(coordinator, lambda now: now["state"] == "gone", "the end")

    crashes = [(crash["ranks"], crash["cause"]) for crash in of_kind(now, "crash")]
    assert crashes == [([2], "was killed by SIGKILL")] * 2, now
    assert [(attempt["phase"], attempt["last_step"] >= 129) for attempt in now["attempts"]] == [
        ("failed", True)
    ] * 2
    assert now["goodput"]["seconds"]["redone"] > 2


@pytest.mark.parametrize("case", ["preempt_save", "preempt_kill"])
def test_a_preemption_is_nobodys_fault(coordinator, case):
    ranks = start(coordinator, case)
    time.sleep(3)
    ranks[1].signal(signal.SIGTERM)
    if case == "preempt_kill":
        time.sleep(3)
        for rank in ranks:
            rank.signal(signal.SIGKILL)

    now = wait_for_status(coordinator, lambda now: now["attempts"][-1]["ended"], "the end")

    assert (now["phase"], of_kind(now, "hang"), of_kind(now, "crash")) == ("stopped", [], []), now


@pytest.mark.parametrize(
    ("case", "place"), [("idle_server", "next_request"), ("rank0_save", "save_checkpoint")]
)
def test_a_stall_that_ends_was_a_pause(coordinator, case, place):
    start(coordinator, case, until="resumed")
    time.sleep(2)

    now = status(coordinator)

    (pause,) = [incident for incident in now["incidents"] if incident["duration_ms"] > 5000]
    assert (pause["kind"], pause["ranks"], pause["ongoing"]) == ("pause", [0], False), now
    assert place in pause["cause"] and pause["duration_ms"] == pytest.approx(15_000, rel=0.1)


def test_steps_that_creep_up_are_a_slowdown(coordinator):
    start(coordinator, "creep")

    slowdown = first(coordinator, "slowdown")

    assert (slowdown["ranks"], slowdown["ongoing"], "log_means" in slowdown["cause"]) == ([], True, True), (
        slowdown
    )


@pytest.mark.parametrize(
    ("case", "kind", "ranks", "place", "share"),
    [
        ("sync_all", "host_bound", [], "load_batch", 0.37),
        ("rl", "slow_host", [1], "score_answers", 0.28),
        ("rl_marked", "slow_host", [1], "score_answers", 0.28),
        ("rejit", "host_bound", [], "compiling", None),
        ("relower", "host_bound", [], "run_step", None),
    ],
)
def test_a_slow_job_has_its_finding_and_its_step_time(coordinator, case, kind, ranks, place, share):
    job = start(coordinator, case)
    time.sleep(20)

    now, ticks = (
        status(coordinator),
        [float(line[5:]) for line in job[0].stdout.splitlines() if line[:4] == "tick"],
    )

    finding, recent = now["findings"][0], [tick for tick in ticks if tick > ticks[-1] - 8]
    assert (finding["kind"], finding["ranks"], place in finding["cause"]) == (kind, ranks, True), now
    assert share is None or finding["share"] == pytest.approx(share, abs=0.05)
    own_ms = 1000 * (recent[-1] - recent[0]) / (len(recent) - 1)
    assert now["ranks"][0]["step_time_ms"] == pytest.approx(own_ms, rel=0.03 if share else 0.15)


def test_a_long_step_is_no_hang_and_needs_no_probe(coordinator):
    start(coordinator, "long_scan", until="tick")

    now = wait_for_status(coordinator, lambda now: now["ranks"][0]["step_time_ms"], "the pace")
    capture = coordinator.run("capture", "--job", "train", "--steps", "1")

    assert (now["ranks"][0]["step_time_ms"], of_kind(now, "hang")) == (pytest.approx(6550, rel=0.03), [])
    assert capture.status == 0 and "probing" not in capture.stdout + capture.stderr
