"""The coordinator as CI uses it: gRPC, request ids, overlap, stop, limits and metrics."""

import json
import signal

import pytest
from harness import Coordinator, Outcome, StandIn, need, wait_for
from harness.oncall import ask

SERVICE = "sliceprof.v1.Coordinator"


def served(lab, *flags, standin=()):
    profiler, coordinator = StandIn(lab, *standin), Coordinator(lab, *flags)
    coordinator.agents([profiler.address])
    return profiler, coordinator


def grpcurl(coordinator, method, body):
    line = [need("grpcurl"), "-plaintext", "-d", "@", coordinator.address, method]
    return Outcome(coordinator.lab.spawn("grpcurl", *line, stdin=json.dumps(body).encode()))


def messages(result):
    return json.loads("[" + result.stdout.replace("\n}\n{", "\n},{") + "]")


def test_the_same_request_id_records_once_and_watch_streams_to_the_end(lab):
    profiler, coordinator = served(lab)
    request = {"request_id": "build-812", "spec": {"job": "train", "duration": "2s"}}

    first, second = (messages(grpcurl(coordinator, f"{SERVICE}/CreateCapture", request))[0] for _ in range(2))
    updates = messages(grpcurl(coordinator, f"{SERVICE}/WatchCapture", {"id": first["id"]}))
    again = messages(grpcurl(coordinator, f"{SERVICE}/CreateCapture", request))[0]
    other = grpcurl(coordinator, f"{SERVICE}/CreateCapture", request | {"spec": {"job": "train"}})

    assert first["id"] == second["id"] == again["id"]
    assert (updates[-1]["state"], updates[-1]["targets"][0]["outcome"]) == (
        "STATE_SUCCEEDED",
        "OUTCOME_CAPTURED",
    )
    assert "AlreadyExists" in other.stderr
    assert len(profiler.calls("window")) == 1
    assert messages(grpcurl(coordinator, "grpc.health.v1.Health/Check", {})) == [{"status": "SERVING"}]


def test_bad_requests_get_their_codes_and_touch_nothing(lab):
    profiler, coordinator = served(lab, "--max-window", "1m")
    refusals = [
        ({"job": "train", "duration": "0s"}, "InvalidArgument"),
        ({"job": "train", "duration": "-1s"}, "InvalidArgument"),
        ({"job": "train", "duration": "61s"}, "InvalidArgument"),
        ({"job": "train", "steps": 0}, "InvalidArgument"),
        ({"job": profiler.address}, "InvalidArgument"),
        ({}, "InvalidArgument"),
        ({"job": "trian"}, "NotFound"),
        ({"job": "train", "logdir": "/etc"}, "PermissionDenied"),
        ({"job": "train", "hosts": "1," * 200_000}, "OutOfRange"),
    ]

    for spec, code in refusals:
        assert f"Code: {code}" in grpcurl(coordinator, f"{SERVICE}/CreateCapture", {"spec": spec}).stderr, (
            spec
        )
    assert (coordinator.capture(job="trian").status, coordinator.run("show", "none").status) == (2, 2)
    assert profiler.calls() == []


def test_captures_are_listed_in_pages_newest_first(lab):
    _, coordinator = served(lab)
    made = [line["id"] for line in coordinator.capture("--duration_ms", 100, "--automatic", 5, 0).lines]

    pages, token = [], ""
    while token is not None:
        (page,) = messages(
            grpcurl(coordinator, f"{SERVICE}/ListCaptures", {"page_size": 2, "page_token": token})
        )
        pages.append([capture["id"] for capture in page["captures"]])
        token = page.get("nextPageToken")

    assert pages == [made[4:2:-1], made[2:0:-1], made[:1]]


def test_an_overlapping_request_waits_and_names_the_first(lab):
    profiler, coordinator = served(lab)
    first = coordinator.capture("--duration", "1m", "--detach").json["id"]
    profiler.wait_until_armed()

    second = coordinator.start("capture", "--job", "train", "--duration", "300ms", "--json")
    second.wait_to_say(f"waiting for capture {first}")
    doctor = coordinator.run("doctor", "--job", "train", "--json")
    cancelled = coordinator.run("cancel", first, "--json")

    assert (doctor.outcomes, first in doctor.json["targets"][0]["message"]) == (["busy"], True)
    assert (cancelled.status, cancelled.outcomes, cancelled.json["path"]) == (0, ["cancelled"], None), (
        cancelled
    )
    assert Outcome(second).status == 0
    assert [call["call"] for call in profiler.calls() if call["call"] not in ("probe", "sample")] == [
        "window",
        "cancelled",
        "window",
    ]


def test_an_open_ended_capture_runs_until_stopped_and_a_second_start_is_refused(lab):
    profiler, coordinator = served(lab)

    capture = coordinator.run("capture", "--job", "train", "--open-ended", "--detach").stdout.strip()
    profiler.wait_until_armed()
    coordinator.wait_for_window()
    second = coordinator.capture("--open-ended", "--detach")
    stopped = coordinator.run("stop", capture, "--json")
    forgotten = coordinator.capture("--open-ended", "--duration", "300ms")

    assert (second.status, capture in second.stderr) == (2, True), second
    assert (stopped.status, stopped.json["window"]["duration_ms"] < 600_000) == (0, True), stopped
    assert "nobody stopped" in forgotten.json["warnings"][0]
    assert "no capture" in coordinator.run("stop", "never-started").stderr


@pytest.mark.parametrize(("step_ms", "probes"), [(50, 1), (700, 2)])
def test_steps_finds_short_and_long_steps_with_probes_that_are_not_published(lab, step_ms, probes):
    profiler, coordinator = served(lab, standin=["--step-ms", step_ms])

    result = coordinator.capture("--steps", 3)

    assert (result.status, len(result.json["common_steps"]) >= 3) == (0, True), result
    assert [call["levels"] for call in profiler.calls("window")][: probes + 1] == [[1, 1, 0]] * probes + [
        [2, 1, 0]
    ]
    assert list(result.session.parent.iterdir()) == [result.session]


def test_an_unwritable_logdir_is_found_before_the_window(lab):
    (lab.folder / "coordinator-logs").write_text("a file")
    profiler, coordinator = served(lab)

    result = coordinator.capture()

    assert (result.status, result.json["reason"], profiler.calls()) == (1, "LogdirUnwritable", []), result
    assert str(coordinator.logdir) in result.json["message"]


@pytest.mark.parametrize("limit", [["--max-in-flight", 1], ["--min-gap", "1h"]])
def test_a_limit_refuses_at_once_and_names_its_flag(lab, limit):
    _, coordinator = served(lab, *limit)
    coordinator.capture("--duration", "1m", "--detach")

    result = coordinator.capture()

    assert (result.status, limit[0] in result.stderr) == (2, True), result


def test_too_many_targets_are_refused_and_fewer_may_be_chosen(lab):
    coordinator = Coordinator(lab, "--max-targets", 2)
    coordinator.agents(StandIn(lab, "--count", 3).addresses)

    assert "--max-targets" in coordinator.capture().stderr
    assert coordinator.capture("--hosts", "sample:2").status == 0


def test_ended_captures_leave_the_state_and_their_traces_stay(lab):
    _, coordinator = served(lab, "--retention", "2s")

    result = coordinator.capture()

    wait_for(lambda: coordinator.run("show", result.json["id"]).status == 2, "the retention", every=0.2)
    assert (result.session / "manifest.json").exists()


def test_metrics_and_the_audit_line_tell_of_a_capture_and_shutdown_lets_one_finish(lab):
    profiler, coordinator = served(lab)
    size = coordinator.capture().json["targets"][0]["bytes"]

    metrics = wait_for(
        lambda: "in_flight 0" in (text := ask(coordinator.metrics, "/metrics")[1]) and text, "the metrics"
    )
    for line in ['captures_total{state="succeeded"} 1', f"stored_bytes_total {size}", "agents 1", "leader 1"]:
        assert f"sliceprof_{line}\n" in metrics
    assert 'phase_seconds_count{phase="recording"} 1' in metrics and "start_skew_seconds_count 1" in metrics
    assert ask(coordinator.metrics, "/healthz") == (200, "alive\n")
    assert ask(coordinator.metrics, "/readyz") == (200, "ready\n")
    assert 'caller="anonymous" action="create" job="train"' in coordinator.process.stderr

    running = coordinator.start("capture", "--job", "train", "--duration", "2s")
    wait_for(lambda: len(profiler.calls("window")) == 2, "the window")
    coordinator.process.signal(signal.SIGTERM)
    assert (running.wait(), coordinator.process.wait()) == (0, 0)
