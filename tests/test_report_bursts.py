"""A loop that waits long for its host runs its programs in bursts. The pace within a burst is no step time.

The times are those that real JAX recorded for `tests/lab/jobs/plain_loop.py --step-secs 1` on a busy machine.
"""

import pytest
from harness.made_up import START, Host, Op, environment


def step(host, at_ms, preempted_ms=0):
    """Two runs of a small program, and one of the main program."""
    for name, program, length_ms in [
        ("learning_rate", 3, 0.008 + preempted_ms),
        ("learning_rate", 3, 0.001),
        ("train_step", 7, 0.072),
    ]:
        host.add("python", f"PjitFunction({name})", at_ms, 0.02)
        host.run(f"jit_{name}", program, [Op("fusion", "", at_ms + 0.02, length_ms)])
        at_ms += length_ms + 0.05


@pytest.fixture
def report(sliceprof, tmp_path):
    def of(host, window_ms):
        trace = bytes(host) + environment(START, START + window_ms * 10**6)
        (tmp_path / "w-0.xplane.pb").write_bytes(trace)
        return sliceprof("report", tmp_path, "--json").json

    return of


@pytest.mark.parametrize("preempted_ms", [0, 2.1])
@pytest.mark.parametrize(("window_ms", "at_ms"), [(2000, 998), (4000, 30), (4000, 3960)])
def test_one_burst_has_no_step_time_and_is_no_hang(report, window_ms, at_ms, preempted_ms):
    host = Host()
    step(host, at_ms, preempted_ms)

    found = report(host, window_ms)

    assert (found["verdict"], found["findings"], found["step_time_ms"]) == ("inconclusive", [], None), found


def test_one_preempted_run_does_not_make_a_small_program_the_main_one(report):
    host = Host()
    step(host, 217, preempted_ms=2.1)
    step(host, 1220)

    found = report(host, 1600)

    assert (found["step_name"], found["findings"]) == ("jit_train_step", []), found
    assert found["step_time_ms"] == pytest.approx(1001, abs=1)


def test_steps_that_ran_as_the_window_opened_and_then_stopped_are_still_a_hang(report):
    host = Host()
    for at_ms in range(12, 100, 20):
        step(host, at_ms)

    found = report(host, 4000)

    assert found["findings"][0]["kind"] == "hang", found
    assert found["step_time_ms"] == pytest.approx(20, abs=0.1)
