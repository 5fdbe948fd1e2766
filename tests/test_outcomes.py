"""Each kind of bad host gets its own outcome and a remedy, and the others' traces are kept."""

import hashlib
import signal

import pytest
from harness import Agent, Coordinator, Outcome, StandIn, wait_for
from harness.product import target


@pytest.mark.parametrize(
    ("fault", "outcome", "remedy"),
    [
        ("empty", "empty", "longer window"),
        ("corrupt", "failed", "corrupt"),
        ("hang", "timed_out", "--export-timeout"),
    ],
)
def test_a_bad_host_is_named_and_publishes_no_file(lab, direct, fault, outcome, remedy):
    good, bad = StandIn(lab, "--count", 3), StandIn(lab, "--fault", fault)

    result = direct([*good.addresses, bad.address], "--export-timeout", "3s")

    assert (result.status, result.outcomes) == (3, ["captured"] * 3 + [outcome]), result
    assert remedy in result.json["targets"][3]["message"]
    assert sorted(file.name for file in result.session.iterdir()) == sorted(
        ["manifest.json", *(target["file"] for target in result.json["targets"][:3])]
    )
    assert len(bad.calls("window")) == 1


def test_a_process_that_dies_is_lost_and_one_that_freezes_times_out(lab):
    good, dying, freezing = StandIn(lab), StandIn(lab), StandIn(lab)
    addresses = f"{good.address},{dying.address},{freezing.address}"
    running = lab.start(
        "capture", "--service_addr", addresses, "--logdir", "logs", "--duration", "2s", "--json"
    )
    dying.wait_until_armed()
    freezing.wait_until_armed()
    dying.process.kill()
    freezing.process.signal(signal.SIGSTOP)

    result = Outcome(running, 120)

    assert (result.status, result.outcomes) == (3, ["captured", "lost", "timed_out"]), result
    assert "frozen" in result.json["targets"][2]["message"]


def test_a_frozen_or_foreign_server_is_unreachable_before_the_window(lab, direct):
    good, frozen, foreign = StandIn(lab), StandIn(lab), Coordinator(lab)
    frozen.process.signal(signal.SIGSTOP)

    result = direct([good.address, frozen.address, foreign.address, foreign.metrics])

    assert result.outcomes == ["captured"] + ["unreachable"] * 3, result
    assert "not as a profiler server" in result.json["targets"][2]["message"]


def test_a_rank_with_no_agent_is_missing_and_min_hosts_decides_the_exit(lab):
    profilers, coordinator = StandIn(lab, "--count", 3), Coordinator(lab)
    agents = [
        Agent(coordinator, f"w{n}", "--target", target(n, 4, at)) for n, at in enumerate(profilers.addresses)
    ]
    coordinator.wait_for_agents(3)
    agents[2].process.kill()
    coordinator.wait_for_agents(2)

    result = coordinator.capture()

    assert (result.status, result.outcomes) == (3, ["captured", "captured", "missing", "missing"]), result
    assert [target["name"] for target in result.json["targets"]] == ["w0", "w1", "w2", "rank-3"]
    assert coordinator.run("jobs", "--json").json == {"name": "train", "expected": 4, "connected": 2}
    assert [coordinator.capture("--min-hosts", least).status for least in ("2", "50%", "51%", "5")] == [
        0,
        0,
        1,
        2,
    ]
    assert coordinator.capture("--hosts", "0-1").status == 0


def test_a_host_that_is_armed_after_the_window_is_late_and_untouched(lab):
    slow, other, coordinator = StandIn(lab), StandIn(lab), Coordinator(lab)
    agents = coordinator.agents([slow.address, other.address])
    agents[1].process.signal(signal.SIGSTOP)
    capture = coordinator.capture("--detach").json["id"]
    wait_for(
        lambda: any("clock_offset_us" in t for t in coordinator.show(capture)["targets"]),
        "agent 0 to be ready",
    )
    agents[0].process.signal(signal.SIGSTOP)
    agents[1].process.signal(signal.SIGCONT)
    wait_for(lambda: coordinator.show(capture)["targets"][1]["outcome"] == "captured", "the window to end")
    agents[0].process.signal(signal.SIGCONT)

    assert coordinator.run("wait", capture, "--json").outcomes == ["late", "captured"]
    assert not slow.calls("window")


def test_device_planes_that_are_absent_or_end_early_give_warnings(lab, direct):
    flags = [
        ["--device-coverage", 1],
        [],
        ["--device-coverage", 0.2],
        ["--device-coverage", 0.8, "--dropped"],
    ]

    result = direct([StandIn(lab, *each).address for each in flags])

    whole, absent, short, dropped = (
        " ".join(target.get("warnings", [])) for target in result.json["targets"]
    )
    assert (result.status, "device" in whole) == (0, False), result
    assert "no device events" in absent
    assert "first 20% of the window" in short and "shorter window" in short
    assert "dropped events" in dropped and "first 80%" in dropped


def test_the_skew_of_a_server_that_ignores_the_start_time_is_reported_as_it_was(lab, direct):
    punctual, eager = StandIn(lab), StandIn(lab, "--fault", "ignore-start")

    result = direct([punctual.address, eager.address])

    first, second = result.json["targets"]
    assert (second["shift_ns"], result.json["start_skew_us"]) == (
        0,
        first["start_delay_us"] - second["start_delay_us"],
    )
    assert second["start_delay_us"] < 0 <= first["start_delay_us"]
    assert "early" in second["warnings"][0]


def test_a_slow_export_shows_as_progress_and_is_in_the_manifest(lab, direct):
    result = direct([StandIn(lab).address, StandIn(lab, "--export-ms", 6500).address])

    assert result.status == 0, result
    assert result.json["targets"][1]["export_ms"] >= 6500
    assert "1 exporting" in result.stderr
    assert list(result.session.parent.iterdir()) == [result.session]


def test_traces_of_5_and_500_mib_arrive_whole_from_hosts_that_share_no_disk(lab):
    coordinator = Coordinator(lab)
    agents = coordinator.agents([StandIn(lab, "--bytes", mib << 20).address for mib in (5, 500)])

    flags = ["--job", "train", "--json", "--duration", "300ms", "--logdir", lab.folder / "mine"]
    result = Outcome(coordinator.start("capture", *flags), 360)

    assert result.status == 0, result
    for stored, mib in zip(result.json["targets"], (5, 500), strict=True):
        with (result.session / stored["file"]).open("rb") as file:
            assert hashlib.file_digest(file, "sha256").hexdigest() == stored["sha256"]
        assert stored["bytes"] >= mib << 20
    assert max(part.process.memory_mib("VmHWM") for part in [coordinator, *agents]) < 250
    wait_for(lambda: not any(agent.spooled for agent in agents), "the spools to empty")


def test_the_default_options_leave_the_python_tracer_off_and_zero_is_sent_as_zero(lab, direct):
    profiler = StandIn(lab)
    settings = ["--advanced", "a=true", "--advanced", "b=7", "--advanced", 'c="7"', "--hlo_protos=false"]

    result = direct([profiler.address])
    direct(
        [profiler.address],
        "--host_tracer_level=0",
        "--device-tracer-level",
        0,
        "--python-tracer-level",
        1,
        *settings,
    )

    default, chosen = profiler.calls("window")
    assert (default["version"], default["levels"], default["hlo_protos"]) == (1, [2, 1, 0], True)
    assert (chosen["levels"], chosen["hlo_protos"]) == ([0, 0, 1], False)
    assert chosen["advanced"] == {
        "a": "Some(BoolValue(true))",
        "b": "Some(Int64Value(7))",
        "c": 'Some(StringValue("7"))',
    }
    assert b"a field from a newer framework" in next(result.session.glob("*.pb")).read_bytes()


def test_one_agent_with_four_processes_gives_four_files_with_stable_names(lab):
    coordinator, addresses = Coordinator(lab), StandIn(lab, "--count", 4).addresses
    Agent(
        coordinator,
        "tpu",
        *(flag for n, at in enumerate(addresses) for flag in ("--target", target(n, 4, at))),
    )
    coordinator.wait_for_agents(4)

    names = [
        [t["file"] for t in coordinator.capture("--hosts", hosts).json["targets"]] for hosts in ("all", "2")
    ]

    assert names == [[f"tpu-rank{rank}.xplane.pb" for rank in range(4)], ["tpu-rank2.xplane.pb"]]


def test_a_large_job_is_summarised_and_its_failures_are_listed(lab, sliceprof):
    addresses = [*StandIn(lab, "--count", 40).addresses, StandIn(lab, "--fault", "empty").address]

    result = sliceprof(
        "capture", "--service_addr", ",".join(addresses), "--logdir", "my logs", "--duration", "1s"
    )

    assert "40  captured" in result.stdout, result
    assert f"empty {addresses[-1].replace(':', '_')}: " in result.stdout
    assert "start skew" in result.stdout and "xprof --logdir '" in result.stdout
    assert len(result.stdout.splitlines()) < 25
    assert "\x1b" not in result.stdout + result.stderr
