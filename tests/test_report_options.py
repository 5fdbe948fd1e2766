"""What a user can tell `sliceprof report`: which loop, which hosts are peers, and what a healthy run is."""

import pytest
from harness.made_up import Plane, manifest, session


def found(sliceprof, *arguments):
    done = sliceprof("report", *arguments, "--json")
    assert done.status == 0, done.stderr
    # These made-up jobs load their batches while the devices wait.
    return [(one["kind"], one["hosts"]) for one in done.json["findings"] if one["kind"] != "host_bound"]


def pipeline(folder, slow=0):
    """Hosts 2 and 3 have 60 ms more work. They run the same ops, so nothing shows their role."""
    return session(folder, compute=lambda host, _: 60 * (host >= 2) + slow * (host == 1))


def test_peers_tell_a_heavy_stage_from_slow_hosts(sliceprof, tmp_path):
    folder = pipeline(tmp_path / "s")

    assert found(sliceprof, folder) == [("slow_host", ["w-2", "w-3"])]
    assert found(sliceprof, folder, "--peers", "0-1,2-3") == [("uneven_stages", ["w-2", "w-3"])]
    assert found(sliceprof, folder, "--peers", "1+0") == [("uneven_stages", ["w-2", "w-3"])]


def test_peers_are_ranks_where_a_manifest_gives_them(sliceprof, tmp_path):
    folder = pipeline(tmp_path / "s", slow=50)
    manifest(folder, [{"name": f"w-{host}"} for host in (0, 2, 1, 3)])
    report = sliceprof("report", folder, "--peers", "0+2,1+3", "--json").json

    assert next((one["kind"], one["hosts"], one["ranks"]) for one in report["findings"]) == (
        "slow_host",
        ["w-1"],
        [2],
    )
    assert [host["role"] for host in report["hosts"]] == [0, 1, 0, 1]


@pytest.mark.parametrize(
    ("peers", "status", "says"),
    [
        ("", 2, "0-3,4-7"),
        ("3-1", 2, "no rank or range"),
        ("w-0", 2, "no rank or range"),
        ("0-2,2-3", 2, "rank 2 is named twice"),
        ("0-1,2-4000000000", 1, "its ranks go from 0 to 3"),
    ],
)
def test_bad_peers_are_refused_with_the_reason(sliceprof, tmp_path, peers, status, says):
    done = sliceprof("report", session(tmp_path / "s"), "--peers", peers)

    assert (done.status, done.stdout) == (status, "")
    assert says in done.stderr


@pytest.mark.parametrize("saved", [False, True])
def test_a_baseline_holds_each_host_against_itself(sliceprof, tmp_path, saved):
    baseline = pipeline(tmp_path / "healthy")
    if saved:
        (tmp_path / "saved.json").write_text(sliceprof("report", baseline, "--json").stdout)
        baseline = tmp_path / "saved.json"

    assert found(sliceprof, pipeline(tmp_path / "same"), "--baseline", baseline) == []
    assert found(sliceprof, pipeline(tmp_path / "slow", slow=90), "--baseline", baseline) == [
        ("slow_host", ["w-1"])
    ]


def test_a_job_that_is_slower_on_every_host_than_its_baseline_is_not_healthy(sliceprof, tmp_path):
    baseline = session(tmp_path / "healthy", compute=lambda *_: 900)
    slower = session(tmp_path / "slower", compute=lambda *_: 1200)
    report = sliceprof("report", slower, "--baseline", baseline, "--json").json

    assert sliceprof("report", slower, "--json").json["verdict"] == "healthy"
    assert report["verdict"] == "inconclusive" and "300 ms more than in the baseline" in report["finding"]


@pytest.mark.parametrize(("hosts", "were_slow"), [(2, {0}), (4, {1}), (4, {0, 1}), (4, {1, 2, 3})])
def test_hosts_that_got_faster_than_their_baseline_put_no_blame_on_the_others(
    sliceprof, tmp_path, hosts, were_slow
):
    before = session(
        tmp_path / "before", hosts=hosts, compute=lambda host, _: 900 + 300 * (host in were_slow)
    )
    mended = session(tmp_path / "mended", hosts=hosts, compute=lambda *_: 900)
    report = sliceprof("report", mended, "--baseline", before, "--json").json

    assert (report["verdict"], report["findings"]) == ("inconclusive", [])
    assert (
        f"w-{min(were_slow)}" in report["finding"] and "300 ms less than in the baseline" in report["finding"]
    )


def test_a_host_that_is_slow_in_the_baseline_too_is_named(sliceprof, tmp_path):
    slow = session(tmp_path / "slow", compute=lambda host, _: 900 + 300 * (host == 1))

    assert "The baseline also waits for w-1" in sliceprof("report", slow, "--baseline", slow).stdout


def test_a_baseline_of_another_job_is_refused(sliceprof, tmp_path):
    done = sliceprof("report", session(tmp_path / "s"), "--baseline", session(tmp_path / "other", hosts=8))

    assert done.status == 1 and "--baseline: the base has 8 hosts" in done.stderr


@pytest.fixture
def two_loops(tmp_path):
    """Five training steps of 100 ms, each holding two micro-steps, and then 20 evaluation steps of 30 ms."""
    host, thread, ops, at = Plane("/host:CPU"), [], [], 1
    for marker, program, steps, length in [("train", 1, 5, 100), ("eval", 2, 20, 30)]:
        for step in range(steps):
            thread.append(host.event(marker, at, length, _r=1, step_num=step))
            if marker == "train":
                thread += [host.event("micro", at + 10 * m, 9, _r=1, step_num=m) for m in range(2)]
            thread.append(host.event(f"PjitFunction({marker}_step)", at + 20, 0.2))
            run = {"hlo_module": f"jit_{marker}_step", "program_id": program, "run_id": step}
            ops.append(host.event("dot.1", at + 21, length - 21.5, hlo_op="dot.1", **run))
            at += length
    host.line("python", thread)
    host.line("tf_XLAPjRtCpuClient/1", ops)
    (tmp_path / "w.xplane.pb").write_bytes(bytes(host))
    return tmp_path


@pytest.mark.parametrize(
    ("flags", "name", "step_ms"),
    [
        ([], "train", 100),
        (["--step-name", "eval"], "eval", 30),
        (["--step-name", "jit_eval_step"], "eval", 30),
        (["--step-name", "eval_step"], "eval", 30),
    ],
)
def test_step_name_chooses_among_loops_and_the_others_are_named(sliceprof, two_loops, flags, name, step_ms):
    report = sliceprof("report", two_loops, *flags, "--json").json
    others = next(note for note in report["notes"] if note.startswith("Other loops"))

    assert (report["step_name"], report["step_time_ms"]) == (name, pytest.approx(step_ms))
    assert ("eval" if name == "train" else "train") in others


def test_an_unknown_step_name_lists_the_loops(sliceprof, two_loops):
    for command in (["report", two_loops], ["compare", two_loops, two_loops]):
        done = sliceprof(*command, "--step-name", "trian")

        assert (done.status, done.stdout) == (1, "")
        assert '"trian"' in done.stderr and "eval, jit_eval_step, jit_train_step, micro, train" in done.stderr


def test_programs_that_run_once_are_no_steps(sliceprof, tmp_path):
    host = Plane("/host:CPU")
    runs = [{"hlo_module": f"jit_init_{n}", "program_id": n, "run_id": n} for n in range(6)]
    host.line(
        "tf_XLAPjRtCpuClient/1",
        [host.event("dot.1", 10 * n, 9, hlo_op="dot.1", **run) for n, run in enumerate(runs)],
    )
    (tmp_path / "w.xplane.pb").write_bytes(bytes(host))
    report = sliceprof("report", tmp_path, "--json").json

    assert (report["verdict"], report["step_time_ms"], report["findings"]) == ("inconclusive", None, [])
    assert "Capture for longer" in report["finding"]
