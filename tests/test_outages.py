"""Faults that outlast the deadlines, on real processes. `tests/lab/rig` has them at their full length."""

import resource
import shutil
import signal
import time
from pathlib import Path

from harness import Agent, Coordinator, JaxJob, Outcome, StandIn, wait_for
from harness.network import Proxy
from harness.oncall import ask
from harness.product import target


def recording(coordinator, profiler, *flags, duration="2s"):
    client = coordinator.start("capture", "--job", "train", "--duration", duration, "--json", *flags)
    profiler.wait_until_armed()
    client.wait_to_say("recording")
    return client


def fetch(coordinator, capture):
    return coordinator.run("fetch", capture, "--logdir", coordinator.lab.folder / "fetched", "--json")


def has_pending_signal(process):
    return (
        process.alive
        and "ShdPnd:\t0000000000000000" not in Path(f"/proc/{process.child.pid}/status").read_text()
    )


def probes(coordinator):
    return tuple(ask(coordinator.metrics, path)[0] for path in ("/healthz", "/readyz"))


def test_fetch_reaches_a_spooled_trace_after_the_state_is_wiped(lab):
    profiler, coordinator = StandIn(lab), Coordinator(lab)
    (agent,) = coordinator.agents([profiler.address])
    client = recording(coordinator, profiler)
    coordinator.process.kill()
    (trace,) = wait_for(lambda: agent.spooled, "the agent to record on its own")
    capture = trace.name.split(".")[0]

    shutil.rmtree(coordinator.state_dir)
    coordinator.process.start()
    result = Outcome(client)

    assert (result.status, f"sliceprof fetch {capture}" in result.stdout + result.stderr) == (
        1,
        True,
    ), result
    wait_for(lambda: coordinator.run("list", "--json").lines, "the capture to be rebuilt")
    assert fetch(coordinator, capture).outcomes == ["captured"]


def test_a_slow_export_outlasts_its_link_and_its_capture_outlasts_the_history(lab):
    profiler = StandIn(lab, "--export-ms", 6000)
    coordinator = Coordinator(lab, "--agent-grace", "1s", "--history", 1, "--retention", "5s")
    link = Proxy([int(coordinator.address.split(":")[1])])
    coordinator.reach, direct = ["--coordinator", link.address], coordinator.reach
    agent = Agent(coordinator, "worker-0", "--target", target(0, 1, profiler.address))
    coordinator.reach = direct
    coordinator.wait_for_agents(1)
    client = recording(coordinator, profiler, duration="500ms")

    link.cut()
    lost = Outcome(client)
    link.heal()
    wait_for(lambda: agent.spooled, "the export")
    later = coordinator.capture()

    assert (lost.outcomes, later.outcomes) == (["lost"], ["captured"])
    assert fetch(coordinator, lost.json["id"]).outcomes == ["captured"]


def test_a_spool_entry_cut_to_nothing_is_not_captured(lab):
    profiler, coordinator = StandIn(lab), Coordinator(lab)
    (agent,) = coordinator.agents([profiler.address])
    client = recording(coordinator, profiler)
    coordinator.process.kill()
    (trace,) = wait_for(lambda: agent.spooled, "the agent to record on its own")
    agent.process.kill()

    trace.write_bytes(b"")
    (trace.parent / "lost+found").mkdir()
    agent.process.start()
    coordinator.process.start()
    result = Outcome(client)

    assert (result.outcomes, "damaged" in result.json["targets"][0]["message"]) == (["lost"], True), result
    assert not list(coordinator.logdir.glob("plugins/profile/*/*"))


def test_a_coordinator_whose_disk_was_full_says_so_and_heals(lab):
    profiler, coordinator = StandIn(lab), Coordinator(lab)
    # With SIGXFSZ ignored, a write past the limit on file sizes fails as one to a full disk does.
    coordinator.process.kill()
    coordinator.process.argv[:0] = ["sh", "-c", 'trap "" XFSZ; exec "$@"', "sh"]
    coordinator.process.start()
    (agent,) = coordinator.agents([profiler.address])
    client = recording(coordinator, profiler)
    process, unlimited = coordinator.process.child.pid, resource.RLIM_INFINITY

    resource.prlimit(process, resource.RLIMIT_FSIZE, (8192, unlimited))
    wait_for(lambda: probes(coordinator) == (503, 503), "the probes to fail")

    def has_outlasted_the_agents_patience():
        """Meanwhile the coordinator tries its store again and again."""
        assert probes(coordinator) == (503, 503)
        return "the coordinator does not answer" in agent.process.stderr

    wait_for(has_outlasted_the_agents_patience, "the agent to give up a call", every=0.2)
    resource.prlimit(process, resource.RLIMIT_FSIZE, (unlimited, unlimited))

    assert Outcome(client).outcomes == ["captured"]
    assert (probes(coordinator), coordinator.capture().status) == ((200, 200), 0)


def test_a_step_of_the_coordinators_clock_times_nobody_out(lab):
    step = lab.folder / "step"
    profiler = StandIn(lab)
    coordinator = Coordinator(lab, env=lab.wrong_clock(600_000) | {"CLOCK_SKEW_WHEN": str(step)})
    coordinator.agents([profiler.address])
    client = recording(coordinator, profiler, duration="6s")

    step.touch()

    assert Outcome(client).outcomes == ["captured"]


def test_a_step_of_a_job_hosts_clock_is_told(lab):
    step = lab.folder / "step"
    lab.env["CLOCK_SKEW_WHEN"] = str(step)
    job = JaxJob(lab, 1, clock_errors_ms=[600_000])
    client = lab.start(
        "capture", "--service_addr", job.service_addr, "--logdir", "logs", "--duration", "50s", "--json"
    )
    client.wait_to_say("recording")
    job.take_steps(20)

    step.touch()

    warning = "\n".join(Outcome(client).json["targets"][0]["warnings"])
    assert ("clock jumped ahead" in warning, "of the 50 s window" in warning) == (True, True), warning


def test_a_terminal_that_closes_leaves_a_direct_capture_whole(lab):
    profiler = StandIn(lab)
    flags = ["--service_addr", profiler.address, "--logdir", "logs", "--json", "--duration"]
    # Whatever started the tests may ignore the signal, and a child would inherit that.
    inherited = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    client = lab.start("capture", *flags, "60s")
    signal.signal(signal.SIGHUP, inherited)
    profiler.wait_until_armed()
    wait_for(lambda: time.time_ns() > profiler.calls("window")[0]["start_ns"], "the window to open")

    for _ in range(2):
        client.signal(signal.SIGHUP)
        # Two that are pending together would count as one.
        wait_for(lambda: not has_pending_signal(client), "the signal to be taken", every=0.001)

    assert Outcome(client, 30).outcomes == ["captured"]
    assert not list(lab.folder.glob("sliceprof-*"))

    under_nohup = lab.spawn("nohup", "nohup", lab.binaries / "sliceprof", "capture", *flags, "2s")
    wait_for(lambda: len(profiler.calls("window")) == 2, "the second window")
    under_nohup.signal(signal.SIGHUP)
    assert Outcome(under_nohup).json["window"]["duration_ms"] == 2000


def test_two_agents_with_a_copied_state_folder_do_not_evict_each_other(lab):
    profiler, coordinator = StandIn(lab), Coordinator(lab)
    (first,) = coordinator.agents([profiler.address])
    copy = shutil.copytree(first.state_dir, lab.folder / "copy")

    second = lab.start(*[copy if arg == str(first.state_dir) else arg for arg in first.process.argv[1:]])
    second.wait_to_say("--state-dir is a copy")

    assert coordinator.capture().outcomes == ["captured"]
    assert (first.process.stderr.count("attached"), second.stderr.count("attached")) == (2, 1)
    assert "--state-dir is a copy" in coordinator.process.stderr


def test_a_logdir_inside_anothers_sessions_is_refused(lab):
    profiler, logs = StandIn(lab), lab.folder / "logs"
    coordinator = Coordinator(lab, "--logdir-root", "s3://bucket")
    coordinator.agents([profiler.address])

    direct = ["capture", "--service_addr", profiler.address, "--logdir"]
    refused = [
        Outcome.of(lab, *direct, logs / inside) for inside in ("plugins/profile", "plugins/profile/run/x")
    ]
    refused.append(coordinator.capture("--logdir", "s3://bucket/logs/plugins/profile/run"))

    assert [(result.status, "logs/\n" in result.stderr) for result in refused] == [(2, True)] * 3, refused
    assert (logs.exists(), profiler.calls()) == (False, [])
