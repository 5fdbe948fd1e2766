"""Recorded stacks of real jobs that hang, and of some that only seem to. Their source gives the answers."""

import pytest
from harness.stalls import by_rank

WAITING, OUTSIDE = "waiting_on_jax", "outside_jax"


@pytest.mark.parametrize(
    ("name", "culprit", "cause"),
    [
        ("sleep", 2, "{sleep}"),
        ("lock", 2, "{lock}"),
        ("pipe", 2, "{pipe}"),
        ("iterate", 2, "{iterate}"),
        ("device_barrier", 2, "{sleep}"),
        ("service_barrier", 2, "{sleep}"),
        ("run_ahead", 2, "{sleep}"),
        ("oldest_jax", 0, "{lock}"),
        ("newest_jax", 0, "{lock}"),
        ("reader", 2, "{read_batches} on thread prefetch, while next_batch"),
    ],
)
def test_a_rank_that_waits_outside_jax_is_named_with_its_line(replay, name, culprit, cause):
    truth, report = replay(f"stall-{name}")

    (finding,) = report["findings"]
    assert (report["verdict"], finding["kind"], finding["ranks"]) == ("stalled", "hang", [culprit])
    assert finding["cause"].startswith(cause.format_map(truth["places"]))
    activities = by_rank(report, "activity")
    assert activities == [OUTSIDE if rank == culprit else WAITING for rank in range(len(activities))]


@pytest.mark.parametrize(
    ("name", "culprit", "cause"),
    [
        ("keep_gil", 2, "keeping the GIL in {keep_gil}"),
        ("spin", 2, "inside the compiled program"),
        ("stopped", 2, "stopped by a signal"),
        # Its peers raise for want of it.
        ("killed", 2, "gone: killed"),
        # Its peer waits in NumPy for its device.
        ("numpy", 1, "{sleep}"),
        ("oldest_jax_raises", 1, "exiting, having raised KeyError in {main}"),
        ("newest_jax_raises", 1, "exiting, having raised KeyError in {main}"),
    ],
)
def test_a_rank_that_holds_the_others_up_in_another_way_is_named(replay, name, culprit, cause):
    truth, report = replay(f"stall-{name}")

    (finding,) = report["findings"]
    assert (report["verdict"], finding["kind"], finding["ranks"]) == ("stalled", "hang", [culprit])
    assert finding["cause"].startswith(cause.format_map(truth["places"]))


def test_a_rank_that_is_visibly_at_work_pauses_the_job(replay):
    _, report = replay("stall-compiling")

    assert (report["verdict"], report["findings"]) == ("inconclusive", [])
    assert "(rank 2) is compiling" in report["finding"]


def test_a_rank_that_is_stuck_in_its_program_differs_only_in_its_cpu_use(replay):
    assert by_rank(replay("stall-spin")[1], "activity") == [WAITING] * 4


def test_in_an_asynchronous_loop_the_rarest_stack_is_innocent(replay):
    _, report = replay("stall-run_ahead")

    assert [(group["ranks"], group["is_at_fault"]) for group in report["groups"]] == [
        ([2], True),
        ([0], False),
        ([1, 3], False),
    ]


def test_an_agent_that_has_died_is_no_reason_to_suspect_its_rank(replay):
    _, report = replay("stall-dead_agent")

    assert (report["findings"][0]["ranks"], len(report["absent"])) == ([2], 1)


@pytest.mark.parametrize(
    ("name", "activities", "words"),
    [
        ("all_compile", ["compiling"] * 4, "4 ranks are compiling"),
        ("all_write", [OUTSIDE] * 4, "4 ranks are in {write_out}"),
        ("orderly_end", [OUTSIDE, "exiting"], "{write_out}"),
    ],
)
def test_what_every_rank_does_is_no_hang_and_nor_is_a_slow_end(replay, name, activities, words):
    truth, report = replay(f"stall-{name}")

    assert (report["verdict"], report["findings"]) == ("inconclusive", [])
    assert by_rank(report, "activity") == activities
    assert words.format_map(truth["places"]) in report["finding"]


def test_a_job_that_steps_is_no_hang(replay):
    _, report = replay("stall-stepping")

    assert report["findings"] == [] and "the job is stepping" in report["finding"]
