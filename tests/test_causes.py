"""Causes with names, in recordings of a real job with no annotation under `sliceprof run`."""

import pytest

STARVED = "{next_batch} waiting for {read_batches}"


def answer(report):
    first = report["findings"][0]
    return first["kind"], first["ranks"], first["cause"]


@pytest.mark.parametrize(
    ("name", "kind", "ranks", "cause"),
    [
        ("starved", "host_bound", [], STARVED),
        ("slow_input", "slow_host", [2], STARVED),
        ("annotated", "slow_host", [2], "next_batch"),
        ("gc", "pause", [2], "garbage collection at {gc}"),
        ("checkpoint", "pause", [2], "{save_checkpoint}"),
        ("recompile", "slow_host", [2], "compilation of length_stats at {recompile}"),
    ],
)
def test_a_cause_is_an_annotation_or_else_a_function_and_its_line(replay, name, kind, ranks, cause):
    truth, report = replay(f"cause-{name}")

    assert answer(report) == (kind, ranks, cause.format_map(truth["places"])), report["finding"]


def test_a_cause_has_the_time_that_the_job_measured_and_no_blame_on_the_cpu(replay):
    truth, report = replay("cause-slow_input")

    assert report["straggler"]["cause_ms"] == pytest.approx(truth["input_wait_ms"], rel=0.2)
    assert report["straggler"]["cpu_delay"] is None


def test_a_rank_at_its_cpu_limit_is_said_to_be_throttled(replay):
    _, report = replay("cause-cpu_limit")

    delay = report["straggler"]["cpu_delay"]
    assert (answer(report)[:2], delay["kind"]) == (("slow_host", [2]), "throttling"), report["finding"]
    assert delay["ms_per_step"] > 3 * delay["peer_ms_per_step"]
    assert "CPU limit" in report["finding"] and "CPU limit" in report["findings"][0]["advice"]


def test_a_rank_beside_busy_processes_is_said_to_wait_for_a_cpu(replay):
    _, report = replay("cause-busy_neighbours")

    assert answer(report)[:2] == ("slow_host", [2]), report["finding"]
    assert report["straggler"]["cpu_delay"]["kind"] == "run_queue", report["finding"]
