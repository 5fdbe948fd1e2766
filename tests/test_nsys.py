"""The Nsight backend against a stand-in, for its faults. tests/heavy drives the real nsys."""

import hashlib
import signal

import pytest
from harness import Coordinator, Outcome, wait_for
from harness.nsys import REPORT, FakeNsys


@pytest.fixture
def nsys(lab):
    return FakeNsys(lab.folder / "fake nsys").install()


@pytest.fixture
def capture(direct, nsys):
    return lambda addresses, *flags: direct(addresses, "--backend", "nsys", "--nsys", nsys.program, *flags)


@pytest.fixture
def collecting(lab, nsys):
    """Starts a capture through an agent, and returns once nsys is collecting."""

    def start(*flags):
        coordinator = Coordinator(lab)
        [agent] = coordinator.agents([nsys.launch(1)], "--nsys", nsys.program)
        cli = coordinator.start("capture", "--job", "train", "--backend", "nsys", "--json", *flags)
        wait_for(lambda: nsys.session(1)["state"] == "Collection", "nsys to start")
        return coordinator, agent, cli

    return start


def wait_until_stopped_and_tidy(lab, nsys):
    wait_for(lambda: nsys.session(1)["state"] == "Launched", "nsys to be stopped")
    wait_for(lambda: not list(lab.folder.glob("sliceprof-nsys-*")), "the report to be removed")


def test_each_hosts_report_reaches_the_session_and_no_skew_is_claimed(lab, nsys):
    coordinator = Coordinator(lab)
    flags = ["--nsys", nsys.program, "--nsys-start-arg=--sample=none"]
    coordinator.agents([nsys.launch(1), nsys.launch(2)], *flags)

    result = coordinator.capture("--backend", "nsys", "--logdir", lab.folder / "logs")

    assert result.status == 0, result
    for rank, target in enumerate(result.json["targets"]):
        assert target["file"] == f"worker-{rank}.nsys-rep"
        assert (result.session / target["file"]).read_bytes() == REPORT
        assert target["sha256"] == hashlib.sha256(REPORT).hexdigest()
    assert result.json["start_skew_us"] is None
    assert "no skew is measured" in result.json["warnings"][0]
    assert nsys.verbs(1) == ["start", "stop"]
    assert "--sample=none" in nsys.session(1)["calls"][0]
    wait_until_stopped_and_tidy(lab, nsys)


def test_a_report_still_being_written_is_waited_for_and_half_of_one_is_a_failure(nsys, capture):
    faults = ["slow-report", "half-report", "no-report", "exit"]

    result = capture([nsys.launch(port, fault) for port, fault in enumerate(faults, 1)])

    assert (result.status, result.outcomes) == (3, ["captured", "failed", "failed", "lost"]), result
    assert [file.read_bytes() for file in result.session.glob("*.nsys-rep")] == [REPORT]
    assert "unfinished report" in result.json["targets"][1]["message"]
    assert "wrote no report" in result.json["targets"][2]["message"]


def test_a_stop_that_hangs_is_tried_again_and_one_that_never_works_is_warned_of(nsys, capture):
    result = capture([nsys.launch(1, "hang-once"), nsys.launch(2, "hang")])

    assert result.outcomes == ["captured", "timed_out"], result
    recovered, stuck = result.json["targets"]
    assert any("ran long" in warning for warning in recovered["warnings"])
    assert "may still be collecting" in stuck["message"]
    assert "nsys stop --session=sliceprof-2" in stuck["message"]


def test_the_agent_stops_nsys_on_its_own_timer_when_the_coordinator_dies(nsys, collecting):
    coordinator, agent, _ = collecting("--duration", "2s")

    coordinator.process.kill()

    [trace] = wait_for(lambda: agent.spooled, "the report to be spooled")
    assert trace.read_bytes() == REPORT
    assert nsys.session(1)["state"] == "Launched"


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL], ids=lambda how: how.name)
def test_an_agent_that_ends_mid_window_leaves_nothing_collecting(lab, nsys, collecting, how):
    _, agent, _ = collecting("--duration", "5m")

    agent.process.signal(how)

    wait_until_stopped_and_tidy(lab, nsys)
    assert nsys.verbs(1) == ["start", "stop"]


def test_a_stop_keeps_the_report(collecting):
    coordinator, _, cli = collecting("--open-ended")

    coordinator.run("stop", coordinator.run("list", "--json").json["id"])

    assert Outcome(cli).outcomes == ["captured"]


def test_a_cancel_stops_nsys_and_discards_the_report(lab, nsys, collecting):
    coordinator, agent, cli = collecting("--duration", "5m")

    coordinator.run("cancel", coordinator.run("list", "--json").json["id"])

    assert Outcome(cli).outcomes == ["cancelled"]
    wait_until_stopped_and_tidy(lab, nsys)
    assert not agent.spooled


def test_a_missing_session_is_named_with_the_line_that_opens_it(nsys, capture):
    nsys.launch(2, name="mine")

    result = capture(["127.0.0.1:1"])

    assert (result.status, result.outcomes) == (1, ["unreachable"]), result
    assert "nsys launch --session-new=sliceprof-1" in result.json["targets"][0]["message"]
    assert "there is: mine" in result.json["targets"][0]["message"]
    assert capture(["localhost:1"], "--nsys-session", "mine").outcomes == ["captured"]


def test_somebody_elses_collection_is_busy_and_is_not_stopped(nsys, capture):
    result = capture([nsys.launch(1, state="Collection"), nsys.launch(2, "taken-meanwhile")])

    assert result.outcomes == ["busy", "busy"], result
    assert (nsys.verbs(1), nsys.verbs(2)) == ([], ["start"])


def test_doctor_finds_the_session_and_starts_nothing(nsys, sliceprof):
    flags = ["--backend", "nsys", "--nsys", nsys.program, "--json"]

    assert sliceprof("doctor", "--service_addr", nsys.launch(1), *flags).outcomes == ["ready"]
    assert nsys.verbs(1) == []


def test_a_missing_nsys_is_named(lab, direct):
    result = direct(["127.0.0.1:1"], "--backend", "nsys", "--nsys", lab.folder / "absent")

    assert result.outcomes == ["failed"], result
    assert "install Nsight Systems" in result.json["targets"][0]["message"]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--steps", 3], "cannot count steps"),
        (["--host_tracer_level", 3], "cannot take tracer options"),
        (["--export", "trace.pftrace"], "needs the xla or kineto backend"),
        (["--backend", "xla"], "--nsys has no effect without --backend nsys"),
    ],
)
def test_an_option_that_cannot_be_honoured_is_refused(nsys, capture, flags, cause):
    result = capture([nsys.launch(1)], *flags)

    assert (result.status, nsys.verbs(1)) == (2, []), result
    assert cause in result.stderr


def test_a_caller_cannot_choose_the_program_that_agents_run(lab, nsys):
    result = Coordinator(lab).capture("--backend", "nsys", "--nsys", nsys.program)

    assert result.status == 2, result
    assert "give it to `sliceprof agent`" in result.stderr
