"""The hook's record of short pauses, with its ticks put where a real job has them only by chance."""

import pytest

from sliceprof.hook import pauses, steps
from sliceprof.hook.steps import Loop


@pytest.mark.parametrize("ticks_before_the_next_step", [0, 1])
def test_a_collection_is_a_pause_whichever_thread_gets_the_gil_after_it(
    monkeypatch, ticks_before_the_next_step
):
    now = [1]
    for module in (pauses, steps):
        monkeypatch.setattr(module, "monotonic_ns", lambda: now[0])
    loop = Loop()
    loop.step_time_ns = 1_000_000
    monkeypatch.setattr(pauses, "loop", loop)
    record = pauses.Pauses()

    loop.marked("train", 1)
    record.collections.on_phase("start", {})
    now[0] += 400_000_000
    record.collections.on_phase("stop", {})
    reports = [record.tick() for _ in range(ticks_before_the_next_step)]
    loop.marked("train", 2)

    (pause,) = filter(None, [*reports, record.tick()])
    assert pause["place"].startswith("garbage collection") and pause["duration_ns"] == 400_000_000


@pytest.mark.parametrize("ticks_before_the_next_step", [0, 1])
def test_a_freeze_lengthens_a_pause_whichever_thread_runs_first_after_it(
    monkeypatch, ticks_before_the_next_step
):
    loop, now = Loop(), [0]
    loop.step_time_ns, loop.active_ns = 1_000_000, 0
    monkeypatch.setattr(pauses, "loop", loop)
    monkeypatch.setattr(pauses, "monotonic_ns", lambda: now[0])
    monkeypatch.setattr(pauses, "_sample", lambda: pauses.Sample("read (data.py:7)", True, now[0], 0))
    record = pauses.Pauses()

    now[0] = 500_000_000
    record.tick()
    now[0] += 4_000_000_000
    monkeypatch.setattr(pauses.link, "_frozen_ns", 4_000_000_000)
    reports = [record.tick() for _ in range(ticks_before_the_next_step)]
    loop.active_ns = now[0]

    (pause,) = filter(None, [*reports, record.tick()])
    assert (pause["place"], pause["duration_ns"]) == ("read (data.py:7)", pytest.approx(4.5e9, rel=0.01))
