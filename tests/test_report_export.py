"""`sliceprof export` keeps every event, and puts every host on one clock."""

import random

import pytest
from harness.exports import assert_same_events, slices
from harness.made_up import START, Plane, environment, manifest, session, trace

STEP = [(0, 1, 20, 70, 10)]


@pytest.fixture
def export(sliceprof, tmp_path):
    def run(folder, *flags, exit_code=0):
        done = sliceprof("export", folder, "-o", tmp_path / "out.pftrace", *flags)
        assert done.status == exit_code, done.stderr
        return tmp_path / "out.pftrace"

    return run


def test_another_tools_hosts_are_aligned_by_their_start_times(export, tmp_path):
    for host, late in [("a", 7_000_000), ("b", 0)]:
        (tmp_path / f"{host}.xplane.pb").write_bytes(trace("gpu", STEP) + environment(START + late))

    assert_same_events(export(tmp_path), tmp_path.glob("*.pb"), {"a": 7_000_000})


def test_our_own_traces_are_never_shifted_twice(export, tmp_path):
    for host, clock_error in [("a", 40_000_000), ("b", 0), ("early", 0)]:
        (tmp_path / f"{host}.xplane.pb").write_bytes(trace("cpu", STEP) + environment(START + clock_error))
    shifted = [{"name": name, "shift_ns": 200_000, "start_delay_us": 200} for name in "ab"]
    manifest(tmp_path, [*shifted, {"name": "early", "shift_ns": 0, "start_delay_us": -3000}])

    assert_same_events(export(tmp_path), tmp_path.glob("*.pb"), {"a": 3_000_000, "b": 3_000_000})


def test_events_that_cross_or_come_out_of_order_keep_their_times(export, tmp_path):
    choose, plane = random.Random(1), Plane("/host:CPU")
    plane.line(
        "pool", [plane.event(f"e{n % 7}", choose.randrange(1000), choose.randrange(50)) for n in range(5000)]
    )
    (tmp_path / "a.xplane.pb").write_bytes(bytes(plane))

    assert_same_events(export(tmp_path), tmp_path.glob("*.pb"))


def test_chosen_hosts_are_exported_with_their_stats(export, tmp_path):
    found = slices(export(session(tmp_path / "s", steps=1, device="tpu"), "--hosts", "w-1,w-3"))

    assert {process.split()[0] for process, *_ in found} == {"w-1", "w-3"}
    assert ("w-1 /host:CPU", "python", "train", 1_000_000, 21_250_000, {"_r": 1, "step_num": 100}) in found
    assert {"hlo_category": "all-reduce", "program_id": 7} in [values for *_, values in found]


def test_millions_of_events_are_all_exported(export, tmp_path):
    from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import Trace

    plane = Plane("/host:CPU")
    plane.line("python", [plane.event("tick", 1, 0)] * 2_000_000)
    (tmp_path / "big.xplane.pb").write_bytes(bytes(plane))
    packets = Trace.FromString(export(tmp_path).read_bytes()).packet

    assert sum(packet.timestamp == 1_000_000 for packet in packets) == 2_000_000


def test_a_corrupt_host_is_named_and_the_rest_are_exported(export, tmp_path):
    folder = session(tmp_path / "s", hosts=2)
    (folder / "broken.xplane.pb").write_bytes(b"\x0a\x7f")

    assert_same_events(export(folder, exit_code=3), folder.glob("w-*.pb"))


def test_a_failed_export_leaves_the_old_file_alone(export, tmp_path):
    folder = session(tmp_path / "s")
    before = export(folder).read_bytes()

    assert export(folder, "--hosts", "w-9", exit_code=2).read_bytes() == before
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out.pftrace", "processes", "s"]
