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


def test_steps_that_ran_as_the_window_opened_and_then_stopped_are_said_to_have_stopped(report):
    host = Host()
    for at_ms in range(12, 100, 20):
        step(host, at_ms)

    found = report(host, 4000)

    assert (found["verdict"], found["findings"][0]["kind"]) == ("stalled", "stopped"), found
    assert "had stopped" in found["finding"] and "hang" not in found["finding"]
    assert found["step_time_ms"] == pytest.approx(20, abs=0.1)


@pytest.mark.parametrize("has_launches", [True, False])
@pytest.mark.parametrize(("from_ms", "until_ms"), [(300, 500), (1500, 2500), (3700, 3990)])
def test_a_burst_after_a_silence_has_no_step_time_wherever_it_lies(report, from_ms, until_ms, has_launches):
    host = Host()
    for at_ms in range(from_ms, until_ms, 20):
        if has_launches:
            host.add("python", "PjitFunction(train_step)", at_ms, 0.02)
        host.run("jit_train_step", 7, [Op("fusion", "", at_ms + 0.02, 19)])

    found = report(host, 4000)

    assert (found["verdict"], found["findings"], found["step_time_ms"]) == ("inconclusive", [], None), found


def logging_loop(helper, steps, runs):
    """Each step of 250 ms computes for 50, and then adds up its metrics in many small runs."""
    host = Host()
    for at_ms in range(1, 250 * steps, 250):
        host.add("python", "PjitFunction(train_step)", at_ms, 0.02)
        host.run("jit_train_step", 7, [Op("fusion", "", at_ms + 0.02, 50)])
        for run in range(runs):
            host.add("python", f"PjitFunction({helper})", small_ms := at_ms + 51 + 198 * run / runs, 0.01)
            host.run(f"jit_{helper}", 3, [Op("wrapped_add", "", small_ms + 0.01, 0.005)])
    return host


def test_eager_ops_that_outnumber_the_runs_that_are_read_are_not_the_step(report):
    found = report(logging_loop("add", steps=4, runs=6000), 1000)

    assert (found["step_name"], found["step_time_ms"]) == ("jit_train_step", pytest.approx(250)), found
    assert [finding["kind"] for finding in found["findings"]] == ["host_bound"]


@pytest.mark.parametrize("helper", ["add", "running_total"])
def test_small_programs_are_not_the_step_of_a_window_too_short_for_the_real_one(report, helper):
    assert report(logging_loop(helper, steps=1, runs=1500), 250)["step_time_ms"] is None
