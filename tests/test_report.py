"""`sliceprof report` on made-up sessions, where the right answer is known exactly."""

import pytest
from harness.made_up import START, Plane, environment, manifest, many_ops, session, trace


def report(sliceprof, path, exit_code=0):
    done = sliceprof("report", path, "--json")
    assert done.status == exit_code, done.stderr
    return done.json


@pytest.mark.parametrize("device", ["cpu", "gpu", "tpu"])
@pytest.mark.parametrize(("slow", "cause"), [("load", "load_batch"), ("compute", "dot.1")])
def test_the_host_that_others_wait_for_is_named_with_its_cause(sliceprof, tmp_path, device, slow, cause):
    found = report(
        sliceprof, session(tmp_path / "s", device=device, **{slow: lambda host, _: 15 * (host == 2)})
    )

    assert (found["straggler"]["host"], found["straggler"]["cause"]) == ("w-2", cause)
    assert found["straggler"]["lost_ms_per_step"] == pytest.approx(15, abs=0.01)
    assert found["step_time_ms"] == pytest.approx(115)
    assert [host["collective_wait_ms"] for host in found["hosts"]] == pytest.approx(
        [25, 25, 10, 25], abs=0.01
    )
    assert (found["hosts"][0]["compute_ms"], found["hosts"][0]["other_ms"]) == pytest.approx(
        (70, 20), abs=0.01
    )
    assert (found["top_ops"][0]["name"], found["top_ops"][0]["occurrences"]) == ("dot.1", 48)


def test_an_op_is_one_row_though_each_process_numbers_its_programs_itself(sliceprof, tmp_path):
    found = report(sliceprof, many_ops(tmp_path / "s", [[3, 2], [3, 2]]))

    assert [(op["name"], op["occurrences"]) for op in found["top_ops"][:2]] == [("op.0", 24), ("op.1", 24)]


def test_an_op_too_small_for_the_peers_summaries_is_not_said_to_be_absent_there(sliceprof, tmp_path):
    usual = [2 - op / 100 for op in range(60)]
    slow = [1.3 * ms + 0.3 * (op == 45) for op, ms in enumerate(usual)]
    straggler = report(sliceprof, many_ops(tmp_path / "s", [usual, usual, slow]))["straggler"]

    assert straggler["host"] == "w-2" and straggler["cause_peer_ms"] != 0, straggler


def test_a_healthy_job_blames_nobody(sliceprof, tmp_path):
    done = sliceprof("report", session(tmp_path / "s"))

    assert done.status == 0
    assert done.stdout.startswith("No straggler: 4 hosts keep pace over 12 steps of 100 ms.")
    assert "The job is bound by compute (70% of a step), most of all in dot." in done.stdout


def test_only_steps_that_all_hosts_hold_whole_are_compared(sliceprof, tmp_path):
    # w-0 is slow only on steps that some other host did not record.
    folder = session(
        tmp_path / "s",
        steps=16,
        load=lambda host, step: 90 * (host == 0 and step < 6),
        holds=lambda host: range(2 * host, 13 + host),
    )
    found = report(sliceprof, folder)

    assert found["compared_steps"] == list(range(106, 113))
    assert (found["straggler"], found["step_time_ms"], found["step_time_p90_ms"]) == (None, 100, 100)


def test_a_tpu_job_without_markers_is_stepped_by_its_main_program(sliceprof, tmp_path):
    folder = session(
        tmp_path / "s",
        device="tpu",
        markers=False,
        load=lambda host, _: 15 * (host == 1),
        holds=lambda host: range(host, 12),
    )
    found = report(sliceprof, folder)

    assert found["step_source"] == "program_runs"
    assert (found["straggler"]["host"], found["straggler"]["cause"]) == ("w-1", "load_batch")
    assert found["straggler"]["lost_ms_per_step"] == pytest.approx(15, abs=0.01)


def test_a_device_whose_events_stop_early_is_not_blamed(sliceprof, tmp_path):
    folder = session(tmp_path / "s", device="gpu")
    steps = [(100 + step, 1 + 100 * step, 20, 70, 10) for step in range(12)]
    (folder / "w-1.xplane.pb").write_bytes(trace("gpu", steps, recorded=4))
    found = report(sliceprof, folder)

    assert (found["straggler"], found["compared_steps"]) == (None, [100, 101, 102, 103])
    assert "w-1: device events stop" in " ".join(found["notes"])


@pytest.mark.parametrize(
    ("idle_ms", "recorded", "reason"),
    [
        (1, 4, "a device's events begin late or stop early"),
        (3000, 9, "the job paused or stopped at its edge"),
    ],
)
def test_a_window_with_few_whole_steps_is_explained_by_what_took_most_of_it(
    sliceprof, tmp_path, idle_ms, recorded, reason
):
    steps = [(100 + step, idle_ms + 100 * step, 20, 70, 10) for step in range(12)]
    window = environment(START, START + (idle_ms + 1200) * 10**6)
    (tmp_path / "w-0.xplane.pb").write_bytes(trace("gpu", steps) + window)
    (tmp_path / "w-1.xplane.pb").write_bytes(trace("gpu", steps, recorded=recorded) + window)

    assert reason in " ".join(report(sliceprof, tmp_path)["notes"])


@pytest.mark.parametrize("device", ["cpu", "gpu", "tpu"])
def test_a_slow_first_batch_is_not_taken_for_missing_device_events(sliceprof, tmp_path, device):
    found = report(sliceprof, session(tmp_path / "s", device=device, load=lambda _, step: 300 * (step == 0)))

    assert "device events" not in " ".join(found["notes"])


def test_a_slow_slice_is_named_as_one(sliceprof, tmp_path):
    folder = session(tmp_path / "s", hosts=8, compute=lambda host, _: 20 * (host >= 4))
    manifest(folder, [{"name": f"w-{host}", "slice": host // 4} for host in range(8)])
    found = report(sliceprof, folder)

    assert found["slow_slices"] == [1]
    assert found["finding"].startswith("Slice 1 (4 hosts")


def test_millions_of_events_are_all_counted(sliceprof, tmp_path):
    chip = Plane("/device:GPU:0")
    chip.line("Stream #1", [chip.event("k", 1, 0.002, hlo_op="dot.1")] * 2_000_000)
    (tmp_path / "big.xplane.pb").write_bytes(bytes(chip))
    found = report(sliceprof, tmp_path)

    assert found["hosts"][0]["events"] == found["top_ops"][0]["occurrences"] == 2_000_000
    assert found["top_ops"][0]["self_time_us"] == 4_000_000


@pytest.mark.parametrize(
    "damage", [lambda whole: whole[: len(whole) // 2], lambda _: b"", lambda _: b"<html>"]
)
def test_a_corrupt_file_is_named_and_the_rest_are_reported(sliceprof, tmp_path, damage):
    folder = session(tmp_path / "s", load=lambda host, _: 15 * (host == 2))
    broken = folder / "w-0.xplane.pb"
    broken.write_bytes(damage(broken.read_bytes()))
    found = report(sliceprof, folder, exit_code=3)

    assert [file["host"] for file in found["unreadable"]] == ["w-0"]
    assert found["straggler"]["host"] == "w-2"
    alone = sliceprof("report", broken)
    assert (alone.status, alone.stdout) == (1, "")
    assert "w-0.xplane.pb" in alone.stderr


def test_hosts_of_the_capture_that_have_no_file_are_named(sliceprof, tmp_path):
    folder = session(tmp_path / "s", hosts=2)
    manifest(folder, [{"name": "w-0"}, {"name": "w-1"}, {"name": "w-2"}, {"name": "w-3", "outcome": "busy"}])
    found = report(sliceprof, folder, exit_code=3)

    assert [file["host"] for file in found["unreadable"]] == ["w-2"]
    assert [(host["host"], host["outcome"]) for host in found["absent"]] == [("w-3", "busy")]


def test_a_bare_trace_gives_its_ops_and_says_what_is_missing(sliceprof, tmp_path):
    (tmp_path / "bare.xplane.pb").write_bytes(trace("gpu", [(0, 1, 20, 70, 10)], markers=False))
    found = report(sliceprof, tmp_path)

    assert (found["step_time_ms"], found["straggler"], found["verdict"]) == (None, None, "inconclusive")
    assert (found["top_ops"][0]["self_time_us"], found["hosts"][0]["collective_total_ms"]) == (70_000, 10)
    for missing in ["no whole step", "no host name", "no start time"]:
        assert missing in " ".join(found["notes"])


def test_names_from_a_trace_cannot_drive_the_terminal(sliceprof, tmp_path):
    folder = session(
        tmp_path / "s", name="\u202e\x9b{}", event="\x1b]0;x\x07\u202e", load=lambda host, _: 15 * (host == 2)
    )
    done = sliceprof("report", folder)

    assert "holds the job up" in done.stdout
    assert not {"\x1b", "\x9b", "\u202e"} & set(done.stdout + done.stderr)
