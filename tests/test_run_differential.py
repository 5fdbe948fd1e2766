"""A program under `sliceprof run` has the output, exceptions, exit status and files that it has alone."""

import os
import re
import signal
import subprocess

import pytest
from harness import ROOT, Lab, free_port
from harness.jax_versions import TESTED_UNDER_RUN, python_with_jax
from harness.run import NO_TRIGGER, run

# The functions in tests/differential, and how each ends. So none passes by failing alike on both sides.
PROGRAMS = {
    "debug_nans_and_infs": 0,
    "debug_nans_from_the_start": 0,
    "other_debug_flags": 0,
    "errors_keep_their_tracebacks": 0,
    "its_own_code_runs_as_often": 0,
    "arrays_go_when_it_drops_them": 0,
    "the_interpreter_is_as_it_was": 0,
    "signal_handlers_raise": 0,
    "threads_and_processes": 0,
    "closes_its_descriptors": 0,
    "its_own_profiler_and_server": 0,
    "exit_with_a_status": 3,
    "uncaught_exception": 1,
    "exit_at_once": 4,
    "interrupted": -signal.SIGINT,
    "exit_from_a_handler": 1,
    "exit_inside_its_own_trace": 5,
    "exit_during_a_capture": 6,
    "exit_with_an_idle_connection": 0,
    "two_ranks_with_two_lambdas": 0,
}
# XLA's profiler logs these, with the time: in JAX 0.4 for each trace, and when a busy host starts late.
XLA_NOISE = ["-I", "Can't import tensorflow.python.profiler.trace", "-I", "Profiling is late by"]


@pytest.fixture(scope="module", params=TESTED_UNDER_RUN)
def both_sides(request, tmp_path_factory):
    """The folders in which the selected programs have run, alone and under `run`."""
    calls = [item.callspec.params for item in request.session.items if item.module is request.module]
    selected = [call["program"] for call in calls if call["both_sides"] == request.param]
    python, path = python_with_jax(request.param)
    command = [python, ROOT / "tests/differential/main.py", *selected]

    def settings(lab):
        return {
            "PYTHONPATH": os.pathsep.join(map(str, path)),
            "PYTHONHASHSEED": "0",
            "DIFFERENTIAL_PORT": str(free_port(2)),
            "DIFFERENTIAL_PEERS": str(free_port()),
            "DIFFERENTIAL_BINARY": str(lab.binaries / "sliceprof"),
        }

    with Lab(tmp_path_factory.mktemp("alone")) as alone, Lab(tmp_path_factory.mktemp("hooked")) as hooked:
        env = settings(hooked)
        jobs = [
            alone.spawn("alone", *command, env=settings(alone)),
            run(hooked, *command, flags=["--port", env["DIFFERENTIAL_PORT"], *NO_TRIGGER], env=env),
        ]
        assert [job.wait(380) for job in jobs] == [0, 0]
    # The agent tells of each program's end, and of nothing else.
    is_about_an_end = re.compile(
        r"sliceprof: (job \S+ (ended|failed|has failed|was stopped)|Look at that rank)"
    ).match
    assert (jobs[0].stderr, [line for line in jobs[1].stderr.splitlines() if not is_about_an_end(line)]) == (
        "",
        [],
    )
    return [job.stem.parent for job in jobs]


@pytest.mark.parametrize("program", PROGRAMS)
def test_a_program_cannot_tell_that_it_is_watched(both_sides, program):
    alone, hooked = [side / program for side in both_sides]
    # pytest's own comparison of long texts takes minutes.
    compared = subprocess.run(["diff", "-ru", *XLA_NOISE, alone, hooked], capture_output=True, text=True)

    assert int((alone / "status").read_text()) == PROGRAMS[program], (alone / "stderr").read_text()
    assert compared.returncode == 0, compared.stdout
