"""The main job, on real JAX profiler servers and the real XProf."""

import hashlib
import json
import signal
import sys
from collections import defaultdict

from harness import Coordinator, Outcome, StandIn, free_port, wait_for
from harness.exports import events
from harness.viewer import XProf

IDLE = "import jax, time; jax.profiler.start_server({port}); print('ready', flush=True); time.sleep(600)"
ONLY_ANNOTATES = """
import jax, time
jax.profiler.start_server({port})
print("ready", flush=True)
while True:
    with jax.profiler.TraceAnnotation("waiting"):
        time.sleep(0.05)
"""
TRACES_ITSELF = """
import jax, pathlib, time
jax.profiler.start_server({port})
jax.profiler.start_trace("own")
with jax.profiler.TraceAnnotation("the job's own event"):
    print("ready", flush=True)
    while not pathlib.Path("go-on").exists():
        time.sleep(0.05)
jax.profiler.stop_trace()
"""


def python_server(lab, source):
    port = free_port()
    process = lab.spawn("job", sys.executable, "-c", source.format(port=port))
    process.wait_to_say("ready")
    return process, f"127.0.0.1:{port}"


def test_xprof_lists_the_session_its_four_hosts_and_renders_overview_and_trace_viewer(lab, jax_job):
    coordinator = Coordinator(lab)
    coordinator.agents(jax_job.addresses, envs=jax_job.envs)

    result = jax_job.capture_steps(coordinator, 10, "--logdir", lab.folder / "mine")

    assert (result.status, result.outcomes) == (0, ["captured"] * 4), result
    manifest = json.loads((result.session / "manifest.json").read_text())
    assert manifest | {"path": str(lab.folder / "mine/plugins/profile" / manifest["session"])} == result.json
    for target, clock_error_ms in zip(manifest["targets"], [0, 40, -25, 100], strict=True):
        content = (result.session / target["file"]).read_bytes()
        assert (len(content), hashlib.sha256(content).hexdigest()) == (target["bytes"], target["sha256"])
        assert abs(target["clock_offset_us"] - clock_error_ms * 1000) <= target["clock_uncertainty_us"] + 1
    assert manifest["common_steps"]
    assert manifest["finding"]

    # A file that is still being written lies beside the sessions, and must not be listed as one.
    (result.session.parent / ".sliceprof-0.tmp").touch()
    xprof, session = XProf(lab, lab.folder / "mine"), manifest["session"]
    assert xprof.runs() == [session]
    assert xprof.hosts(session) == [f"worker-{rank}" for rank in range(4)]
    # All four processes have one host name, and XProf counts hosts by that.
    assert [
        table["p"]["host_count"] for table in xprof.overview(session) if "host_count" in table.get("p", {})
    ] == ["4"]
    assert (
        len(
            {
                event["pid"]
                for event in xprof.trace_events(session)
                if event.get("name", "").startswith("psum")
            }
        )
        == 4
    )


def test_no_collective_ends_before_every_host_has_begun_it_even_when_one_started_late(lab, jax_job):
    coordinator = Coordinator(lab)

    result = jax_job.capture_with_a_late_host(coordinator, 2)

    late = result.json["targets"][2]
    assert (result.status, "late" in late["warnings"][0]) == (0, True), result
    assert result.json["start_skew_us"] > 0 < late["shift_ns"]
    runs = defaultdict(list)
    for file in result.session.glob("*.xplane.pb"):
        for event in events(file):
            if event.name.startswith("psum"):
                runs[dict(event.stats)["run_id"]].append(event)
    shared = [run for run in runs.values() if len(run) == 4]
    # However slow the machine is, only a wrong alignment can put an effect before its cause.
    leads_ns = [max(e.start_ns for e in run) - min(e.end_ns for e in run) for run in shared]
    assert max(leads_ns) <= 1000 * (2 * result.json["start_skew_uncertainty_us"] + 1000)


def test_direct_mode_reads_the_clocks_through_the_profilers(direct, jax_job):
    result = direct(jax_job.addresses)

    assert (result.status, [target["rank"] for target in result.json["targets"]]) == (0, [0, 1, 2, 3]), result
    for target, clock_error_ms in zip(result.json["targets"], [0, 40, -25, 100], strict=True):
        assert abs(target["clock_offset_us"] - clock_error_ms * 1000) <= target["clock_uncertainty_us"] + 1
        assert target["file"] == target["address"].replace(":", "_") + ".xplane.pb"
        assert not [warning for warning in target.get("warnings", []) if "device" in warning]


def test_a_real_server_among_hundreds_sends_its_trace_through_a_small_receive_window(lab, direct):
    # The more targets there are, the less each may send before its turn. gRPC must follow a raise.
    _, address = python_server(lab, ONLY_ANNOTATES.replace('"waiting"', '"waiting" * 300_000'))
    result = direct([*StandIn(lab, "--count", 200).addresses, address], "--duration", "2s")

    assert result.outcomes == ["captured"] * 201
    assert result.json["targets"][-1]["bytes"] > 2_000_000


def test_an_idle_host_is_empty_and_a_dead_port_is_unreachable_and_the_rest_are_kept(lab, direct, jax_job):
    _, idle = python_server(lab, IDLE)
    dead = free_port()

    result = direct([*jax_job.addresses[:2], idle, f"127.0.0.1:{dead}"])

    assert (result.status, result.outcomes) == (3, ["captured", "captured", "empty", "unreachable"]), result
    assert "idle" in result.json["targets"][2]["message"]
    assert f"jax.profiler.start_server({dead})" in result.json["targets"][3]["message"]
    assert (result.json["attempts"], len(list(result.session.glob("*.xplane.pb")))) == (1, 2)


def test_a_job_inside_its_own_trace_is_busy_and_undisturbed(lab, direct):
    job, address = python_server(lab, TRACES_ITSELF)

    result = direct([address])
    (job.stem.parent / "go-on").touch()

    assert (result.status, result.outcomes, result.json["path"]) == (1, ["busy"], None), result
    assert not list((lab.folder / "logs/plugins/profile").iterdir())
    assert job.wait() == 0, job.stderr
    (own,) = job.stem.parent.glob("own/**/*.xplane.pb")
    assert "the job's own event" in [event.name for event in events(own)]


def test_ctrl_c_keeps_the_data_and_a_killed_command_frees_the_profiler(lab, direct, jax_job):
    line = [
        "capture",
        "--service_addr",
        jax_job.service_addr,
        "--logdir",
        "logs",
        "--duration",
        "5m",
        "--json",
    ]
    for number in (signal.SIGINT, signal.SIGKILL):
        running = lab.start(*line)
        running.wait_to_say("recording")
        jax_job.take_steps(20)
        running.signal(number)
        result = Outcome(running, 60)
        if number == signal.SIGINT:
            assert (result.status, result.outcomes) == (130, ["captured"] * 4), result
            assert result.json["window"]["duration_ms"] < 300_000
        wait_for(lambda: direct(jax_job.addresses).status == 0, "the profilers to be free", 30)


def test_steps_says_what_to_do_about_a_job_that_runs_no_program(lab, direct):
    _, address = python_server(lab, ONLY_ANNOTATES)

    result = direct([address], "--steps", 5, "--max-step-time", "500ms")

    assert (result.status, result.json["reason"], result.json["path"]) == (1, "NoStepMarkers", None), result
    assert "give a duration" in result.json["message"]
