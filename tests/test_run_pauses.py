"""The hook's record of short pauses, with its ticks put where a real job has them only by chance."""

import time

import pytest

from sliceprof.hook import pauses
from sliceprof.hook.steps import Loop


@pytest.mark.parametrize("ticks_before_the_next_step", [0, 1])
def test_a_collection_is_a_pause_whichever_thread_gets_the_gil_after_it(
    monkeypatch, ticks_before_the_next_step
):
    loop = Loop()
    loop.step_time_ns = 1_000_000
    monkeypatch.setattr(pauses, "loop", loop)
    record = pauses.Pauses()

    loop.marked("train", 1)
    record.collections.on_phase("start", {})
    time.sleep(0.4)
    record.collections.on_phase("stop", {})
    reports = [record.tick() for _ in range(ticks_before_the_next_step)]
    loop.marked("train", 2)

    (pause,) = filter(None, [*reports, record.tick()])
    assert pause["place"].startswith("garbage collection") and pause["duration_ns"] >= 400_000_000
