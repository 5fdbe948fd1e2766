"""The Python package by itself."""

import importlib.util
import itertools
import socket
import threading
import types

import pytest
from harness import Outcome, free_port, wait_for
from harness.injob import script

import sliceprof as client
from sliceprof import _delivery, _jax, _periodic, _profiler, _recorders


@pytest.fixture(autouse=True)
def no_agent(monkeypatch):
    monkeypatch.delenv("SLICEPROF_AGENT", raising=False)
    monkeypatch.setattr(_jax, "is_on_pathways", lambda: False)
    monkeypatch.setattr(_profiler, "_rank", lambda _: 0)


def test_importing_it_loads_nothing_beyond_the_standard_library_and_starts_no_thread(lab):
    code = """
        import sys, threading
        print(threading.active_count(), [name for name in ("jax", "numpy", "grpc") if name in sys.modules])
        """
    assert Outcome(script(lab, code)).stdout == "1 []\n"


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: client.capture(), "neither duration_secs nor steps"),
        (lambda: client.capture(1, steps=2), "both duration_secs and steps"),
        (lambda: client.capture(float("nan")), "number of seconds"),
        (lambda: client.capture(1), "SLICEPROF_AGENT is not set"),
        (lambda: client.stop_trace(), "no trace is started"),
        (lambda: client.PeriodicHook(), "neither save_steps nor save_secs"),
        (lambda: client.PeriodicHook(save_steps=1, save_secs=60), "both save_steps and save_secs"),
        (lambda: client.PeriodicHook(save_secs=1), "under min_gap_secs"),
        (lambda: client.PeriodicHook(save_steps=0), "save_steps is 0"),
        (lambda: client.SlowSteps(factor=1), "above 1"),
        (lambda: client.Tracer(advanced={"a": 1.5}), "str, bool or int"),
        (lambda: client.Profiler("perf"), "give 'xplane', 'nsys' or 'off'"),
        (lambda: client.Profiler(), "must be a folder"),
        (lambda: client.Profiler("xplane", "gs://bucket"), "must be a folder"),
        (lambda: client.Profiler("xplane", "logs", subfolder="../up"), "relative path"),
        (lambda: client.Profiler("xplane", "logs", steps=5, period=4), "period is 4"),
        (lambda: client.Profiler("xplane", "logs", max_hosts=2), "on Pathways"),
        (lambda: client.Profiler("nsys", "logs", tracer=client.Tracer()), "takes no tracer"),
    ],
)
def test_bad_input_is_refused_with_its_cause(call, cause):
    with pytest.raises((ValueError, client.Error), match=cause):
        call()


@pytest.mark.parametrize("address", ["host", "host:0", ":7451", "a b:1", "https://host:1"])
def test_a_malformed_agent_address_is_named(monkeypatch, address):
    monkeypatch.setenv("SLICEPROF_AGENT", address)
    with pytest.raises(client.Error, match="write HOST:PORT"):
        client.capture(1)


@pytest.mark.parametrize(
    "reply", [None, b"", b"\x00nonsense", b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\n[]"]
)
def test_the_reporter_neither_blocks_nor_raises_nor_grows_whatever_the_agent_does(monkeypatch, caplog, reply):
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(60)
        monkeypatch.setenv("SLICEPROF_AGENT", f"127.0.0.1:{server.getsockname()[1]}")
        reporter = client.StepReporter()
        reporter.step(0)
        with server.accept()[0] as connection:
            if reply is not None:
                connection.sendall(reply)
                connection.shutdown(socket.SHUT_WR)
                wait_for(lambda: "steps are not reported" in caplog.text, "a warning")
            for step in [*range(1, 50_000), "not a number"]:
                reporter.step(step)
            assert len(reporter._begun) <= 1024
            reporter.close()


def test_the_reporter_divides_among_unreported_steps_and_times_no_step_that_was_traced():
    reporter = client.StepReporter()
    begun = [(0, 100), (10, 600), (3, 700), (4, 750)]
    assert [reporter._timed(*step) for step in begun] == [(0, None), (10, 50), (3, None), (4, 50)]
    reporter._traced_at = 800
    assert [reporter._timed(5, 900), reporter._timed(6, 950)] == [(5, None), (6, 50)]


@pytest.mark.parametrize(
    ("settings", "steps", "expected"),
    [
        ({"save_steps": 10, "min_gap_secs": 0}, range(5, 40), [15, 25, 35]),
        ({"save_steps": 10, "min_gap_secs": 0}, [0, 47, 49, 50, 3, 12, 13], [47, 50, 13]),
        ({"save_steps": 10, "min_gap_secs": 0}, [*range(4)] * 7, [2, 0]),
        ({"save_steps": 4}, range(30), [4, 16, 28]),
        ({"save_secs": 12}, range(30), [12, 24]),
    ],
)
def test_the_hook_first_fires_after_one_interval_and_keeps_its_gap(monkeypatch, settings, steps, expected):
    """Each step takes a second."""
    hook, fired, clock = client.PeriodicHook(**settings), [], iter(range(100))
    monkeypatch.setattr(_periodic, "time", types.SimpleNamespace(monotonic=lambda: next(clock)))
    monkeypatch.setattr(hook, "_capture", fired.append)
    for step in steps:
        hook.step(step)
        wait_for(lambda: not (hook._last and hook._last[0].is_alive()), "the request", every=0.001)
    assert fired == expected


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [101, 102, 103, 104, 105]),
        ({"skip_first_steps": 0, "steps": 2, "period": 5}, [100, 101, 105, 106, 110, 111]),
        ({"skip_first_steps": 9, "steps": 1, "period": 1}, [109, 110, 111]),
    ],
)
def test_the_profiler_counts_from_the_step_that_the_run_resumed_at(settings, expected):
    profiler, traced = client.Profiler("xplane", "unused", **settings), []
    profiler._recorder = types.SimpleNamespace(start=lambda _: None, stop=lambda: None)
    for step in range(100, 112):
        profiler.step(step)
        traced += [step] if profiler._active else []
    profiler.close()
    assert traced == expected


@pytest.mark.parametrize("mode", ["off", "", None, "nsys"])
def test_off_does_nothing_and_so_does_nsys_without_cuda(monkeypatch, caplog, tmp_path, mode):
    monkeypatch.setattr(_recorders, "CUDART_NAMES", ["libcudart-that-is-absent.so"])
    with client.Profiler(mode, tmp_path) as profiler:
        assert profiler._active is None
    assert ("needs libcudart.so" in caplog.text) == (mode == "nsys")
    assert list(tmp_path.iterdir()) == []


def recording(tmp_path, rank, start_secs, logdir):
    file = tmp_path / f"{rank}-{start_secs}.xplane.pb"
    file.write_text(f"{rank} {start_secs}")
    return _delivery.Recording(
        lambda: file, "xla", "step5", rank, True, logdir, "", start_secs * 10**9, 10**9, False
    )


def test_processes_that_race_to_a_shared_folder_meet_and_a_later_run_does_not_join_them(tmp_path):
    logdir = tmp_path / "logs"
    racing = [recording(tmp_path, rank, 1000 + rank % 3, str(logdir)) for rank in range(16)]
    threads = [threading.Thread(target=_delivery._deliver, args=[one]) for one in racing]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    _delivery._deliver(recording(tmp_path, 16, 2000, str(logdir)))

    sessions = sorted(folder for folder in logdir.glob("plugins/profile/*") if folder.is_dir())
    assert [len(list(session.iterdir())) for session in sessions] == [16, 1]
    assert not list(tmp_path.glob("*.pb"))


def test_a_claim_of_format_1_is_honoured_and_a_newer_one_is_left_alone(tmp_path):
    sessions = tmp_path / "plugins/profile"
    sessions.mkdir(parents=True)
    (sessions / ".session-step5-0").write_text("2 newer 1000000000000 1001000000000\n")
    (sessions / ".session-step5-1").write_text("1 theirs 1000000000000 1001000000000\n")
    _delivery._deliver(recording(tmp_path, 1, 1000, str(tmp_path)))
    assert [folder.name for folder in sessions.iterdir() if folder.is_dir()] == ["theirs"]


def test_a_trace_that_cannot_be_delivered_is_kept_and_named(monkeypatch, caplog, tmp_path):
    monkeypatch.setenv("SLICEPROF_AGENT", f"127.0.0.1:{free_port()}")
    monkeypatch.setattr(_delivery, "RETRY_SECS", 0)
    stranded = recording(tmp_path, 0, 1000, None)
    _delivery._deliver(stranded)
    assert stranded.get_file().exists() and f"it is kept as {stranded.get_file()}" in caplog.text


def test_on_pathways_options_duration_and_host_count_reach_the_backend(lab):
    """The real pathwaysutils. Its backend is a stub, and so is JAX's tracer: no gs:// path may reach it."""
    if not importlib.util.find_spec("pathwaysutils"):
        pytest.skip("pathwaysutils is not installed")
    code = """
        import concurrent.futures, sys, types
        import jax

        def refuse(*args, **options):
            raise SystemExit("a path reached JAX")

        jax.profiler.start_trace = refuse
        no_cloud_clients = types.SimpleNamespace(initialize=None, is_pathways_backend_used=None)
        sys.modules["pathwaysutils._initialize"] = no_cloud_clients
        from pathwaysutils import plugin_executable, profiling

        class Backend:
            def __init__(self, request):
                print(request)

            def call(self, **_):
                done = concurrent.futures.Future()
                done.set_result(None)
                return (), done

        plugin_executable.PluginExecutable = Backend
        profiling._original_start_trace = lambda **_: None
        profiling._original_stop_trace = lambda: print('"stopped"')
        jax.devices()
        jax.config.update("jax_platforms", "proxy")

        advanced = {"tpu_trace_mode": "TRACE_COMPUTE", "n": 2}
        tracer = sliceprof.Tracer(host_level=3, python_level=1, advanced=advanced)
        limits = {"max_duration_secs": 90, "max_hosts": 8}
        with sliceprof.Profiler("xplane", "gs://b/run/", subfolder="a", tracer=tracer, **limits):
            pass
        sliceprof.Profiler("xplane", "/a/folder")
        """
    job = Outcome(script(lab, code))

    assert "Pathways writes only to Cloud Storage" in job.stderr, job
    sent, stopped = job.lines
    request, options = sent["profileRequest"], sent["profileRequest"]["xprofTraceOptions"]
    assert (request["traceLocation"], request["maxNumHosts"], request["maxDurationSecs"]) == (
        "gs://b/run/a",
        8,
        90,
    )
    assert (options["hostTraceLevel"], stopped) == (3, "stopped")
    assert options["pwTraceOptions"] == {
        "enablePythonTracer": True,
        "advancedConfiguration": {"tpu_trace_mode": {"stringValue": "TRACE_COMPUTE"}, "n": {"int64Value": 2}},
    }


@pytest.mark.parametrize(
    "numbers",
    [range(0, 2000, 100), [0, 1, 2, *range(500, 517)], [*range(4)] * 5, [step // 2 for step in range(40)]],
    ids=["stride", "jump", "epochs", "repeats"],
)
def test_the_profiler_counts_steps_whatever_their_numbers(numbers):
    profiler, traced = client.Profiler("xplane", "unused", skip_first_steps=10), []
    profiler._recorder = types.SimpleNamespace(start=lambda _: None, stop=lambda: None)
    for place, (number, repeats) in enumerate(itertools.groupby(numbers)):
        for _ in repeats:
            profiler.step(number)
        traced += [place] if profiler._active else []
    assert traced == [10, 11, 12, 13, 14]
