"""The command line: refusals, series, signals and doctor."""

import json
import signal
import time

import pytest
from harness import Coordinator, Outcome, StandIn, free_port


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (["--duration_ms", "0"], "from 1 ms"),
        (["--duration_ms", "-5"], "-5"),
        (["--duration", "-2s"], "negative"),
        (["--duration", "9999h"], "1 h"),
        (["--duration", "2"], "unit"),
        (["--duration", "2s", "--steps", "3"], "give one"),
        (["--steps", "0"], "steps is 0"),
        (["--min-hosts", "120%"], "120%"),
        (["--min-hosts", "2"], "only 1"),
        (["--hosts", "3"], "no rank 3"),
        (["--host-tracer-level", "9"], "host tracer level"),
        (["--advanced", "key"], "KEY=VALUE"),
        (["--service_addr", "no-port"], "no-port"),
        (["--logdir", "/dev/null/logs"], "/dev/null/logs"),
        (["--logdir", "ftp://host/logs"], "ftp://"),
        (["--start_time", "nan"], "seconds"),
        (["--automatic", "0", "1"], "--automatic"),
        (["--automatic", "2", "1", "--interactive", "once"], "cannot be used with"),
    ],
)
def test_an_invalid_request_is_refused_before_any_profiler_is_touched(lab, sliceprof, flags, named):
    profiler = StandIn(lab)

    result = sliceprof("capture", "--service_addr", profiler.address, "--logdir", "logs", *flags)

    assert (result.status, result.stdout, profiler.calls()) == (2, "", []), result
    assert named in result.stderr


def test_capture_profile_command_lines_work_unchanged(lab, sliceprof):
    profiler = StandIn(lab)
    began = time.time_ns()

    addresses = f"--service_addr= grpc://{profiler.address},,{profiler.address} "
    result = sliceprof(
        "capture", addresses, "--logdir=logs", "--duration_ms", 200, "--start_time", 0.5, "--automatic", 2, 1
    )

    first, second = profiler.calls("window")
    assert result.status == 0, result
    assert first["start_ns"] - began > 0.5e9
    assert second["start_ns"] - first["start_ns"] > 1.2e9
    assert len(list(lab.folder.glob("processes/logs/plugins/profile/*/manifest.json"))) == 2


def test_the_default_window_is_ten_seconds_and_a_second_ctrl_c_cancels(lab):
    profiler = StandIn(lab, "--export-ms", 60_000)
    running = lab.start("capture", "--service_addr", profiler.address, "--logdir", "logs", "--json")
    profiler.wait_until_armed()
    running.signal(signal.SIGINT)
    running.wait_to_say("stopping")
    running.signal(signal.SIGINT)

    result = Outcome(running, 30)

    assert (result.status, result.json["state"], result.outcomes) == (130, "cancelled", ["cancelled"]), result
    assert profiler.calls("window")[0]["duration_ms"] in range(9000, 10_001)
    assert profiler.calls("cancelled")
    assert not list(lab.folder.glob("sliceprof-*/spool"))


@pytest.mark.parametrize(
    ("mode", "typed", "captures"),
    [
        ("once", b"\n\n", 1),
        ("once", b"Q\n", 0),
        ("loop", b"\nwhat?\n\xff\n\r\n QUIT \n\n", 2),
        ("loop", b"\n", 1),
        ("loop", b"", 0),
    ],
)
def test_interactive_captures_on_enter_and_leaves_on_q_or_end_of_input(lab, direct, mode, typed, captures):
    result = direct([StandIn(lab).address], "--interactive", mode, stdin=typed)

    assert (result.status, len(result.lines)) == (0, captures), result


def test_a_series_goes_on_after_a_bad_capture_and_exits_with_its_worst(lab, direct):
    result = direct([StandIn(lab, "--fault", "empty-once").address], "--automatic", 3, 0)

    assert (result.status, [line["state"] for line in result.lines]) == (
        1,
        ["failed", "succeeded", "succeeded"],
    )
    assert len({line["session"] for line in result.lines}) == 3


def test_doctor_gives_the_verdict_and_records_nothing(lab, sliceprof):
    profiler, coordinator = StandIn(lab), Coordinator(lab)
    addresses = [profiler.address, f"127.0.0.1:{free_port()}"]
    coordinator.agents(addresses)

    results = [
        sliceprof("doctor", "--service_addr", ",".join(addresses), "--json"),
        coordinator.run("doctor", "--job", "train", "--json"),
    ]

    assert [(result.status, result.outcomes) for result in results] == [(3, ["ready", "unreachable"])] * 2
    assert (profiler.calls("window"), coordinator.run("list", "--json").lines) == ([], [])


def test_too_few_open_files_is_said_before_anything_is_dialled(lab):
    profilers = StandIn(lab, "--count", 300)
    command = f'ulimit -n 256 && exec "$0" capture --service_addr {profilers.address} --logdir logs'

    result = Outcome(lab.spawn("limited", "sh", "-c", command, lab.binaries / "sliceprof"))

    assert (result.status, profilers.calls()) == (2, []), result
    assert "ulimit -n" in result.stderr


def test_a_coordinator_that_is_not_there_is_named(sliceprof):
    address = f"127.0.0.1:{free_port()}"

    result = sliceprof("jobs", "--coordinator", address)

    assert (result.status, address in result.stderr) == (1, True), result


def test_logs_can_be_json(lab):
    coordinator = Coordinator(lab, "--log_format=json")

    assert json.loads(coordinator.process.stderr.splitlines()[0])["message"] == "listening"
