"""`sliceprof compare` fails a build for a real regression, and for nothing else."""

import json
import random
from pathlib import Path

import pytest
from harness import Outcome, need
from harness.made_up import many_ops, session

BASELINE = Path(__file__).parent.parent / "crates/report/fixtures/report-1.json"


@pytest.fixture
def base(tmp_path):
    return session(tmp_path / "base")


def compare(sliceprof, base, new, *flags):
    return sliceprof("compare", base, new, "--max-regression", "5%", *flags)


@pytest.mark.parametrize("hosts_changed", [1, 2])
def test_ops_that_swap_places_at_the_end_of_a_summary_have_not_moved(sliceprof, tmp_path, hosts_changed):
    before = [2.0] * 39 + [1.99, 1.98]
    after = [*before[:39], 1.98, 1.99]
    new = many_ops(tmp_path / "new", [after, after if hosts_changed == 2 else before])

    assert compare(sliceprof, many_ops(tmp_path / "base", [before] * 2), new, "--json").json["ops"] == []


def test_a_large_op_that_is_new_to_a_full_summary_has_moved(sliceprof, tmp_path):
    before = [0.5] * 50
    base, new = many_ops(tmp_path / "base", [before] * 2), many_ops(tmp_path / "new", [[*before, 9]] * 2)

    assert [op["name"] for op in compare(sliceprof, base, new, "--json").json["ops"]] == ["op.50"]


def test_a_regression_exits_4_with_the_op_and_the_host_that_moved(sliceprof, base, tmp_path):
    new = session(tmp_path / "new", name="renamed-{}", compute=lambda host, _: 8 * (host == 3))
    done = compare(sliceprof, base, new, "--json")
    found = done.json

    assert (done.status, found["verdict"], found["median"]["change_percent"]) == (4, "regression", 8)
    assert [op["name"] for op in found["ops"]] == ["dot.1", "psum.2"]
    assert found["cause"] == "the devices compute for 8.00 ms more a step on renamed-3, most of all in dot.1"
    assert [(host["host"], host["base_host"]) for host in found["hosts"]] == [("renamed-3", "w-3")]
    assert compare(sliceprof, base, new).stdout.startswith(
        "Regression: the median step went from 100 ms to 108 ms"
    )


@pytest.mark.parametrize(
    ("change", "verdict"), [(0, "within_threshold"), (4, "within_threshold"), (-20, "improvement")]
)
def test_a_change_within_the_threshold_passes(sliceprof, base, tmp_path, change, verdict):
    done = compare(sliceprof, base, session(tmp_path / "new", compute=lambda *_: change), "--json")

    assert (done.status, done.json["verdict"]) == (0, verdict)


def test_a_change_within_the_noise_fails_and_says_so(sliceprof, tmp_path):
    jitter = random.Random(1)
    base = session(tmp_path / "base", hosts=1, load=lambda *_: jitter.uniform(0, 80))
    done = compare(
        sliceprof, base, session(tmp_path / "new", hosts=1, load=lambda *_: jitter.uniform(15, 95))
    )

    assert done.status == 1
    assert done.stdout.startswith("Within noise")


def test_a_stall_on_every_fourth_step_fails_though_the_median_stays(sliceprof, base, tmp_path):
    done = compare(
        sliceprof, base, session(tmp_path / "new", steps=100, load=lambda _, step: 80 * (step % 4 == 0))
    )

    assert done.status == 4
    assert "the mean step" in done.stdout


def test_a_saved_report_of_format_1_serves_as_a_baseline(sliceprof, base, tmp_path):
    assert compare(sliceprof, BASELINE, base).status == 0
    assert compare(sliceprof, BASELINE, session(tmp_path / "new", load=lambda *_: 10)).status == 4


def test_markdown_keeps_names_from_traces_inert(sliceprof, base, tmp_path):
    new = session(tmp_path / "new", event="@all|`[x](y)`", load=lambda *_: 30)
    text = compare(sliceprof, base, new, "--markdown").stdout

    assert text.startswith("**Regression:**")
    assert "| `@all¦'[x](y)' (host)` | 0 ms | 50.0 ms | +50.0 ms |" in text


@pytest.mark.parametrize(
    ("new", "why"),
    [
        ({"markers": False, "steps": 1}, "0 whole steps"),
        ({"steps": 2}, "2 whole steps"),
        ({"hosts": 8}, "4 hosts"),
        ({"device": "gpu"}, "GPU"),
    ],
)
def test_sessions_that_cannot_be_compared_never_pass(sliceprof, base, tmp_path, new, why):
    done = compare(sliceprof, base, session(tmp_path / "new", **new))

    assert (done.status, done.stdout) == (1, "")
    assert why in done.stderr


@pytest.mark.parametrize("text", [None, "", "{}", '{"format": 2}', '{"format": 1, "step_time_ms": 1}'])
def test_a_baseline_that_is_not_a_report_never_passes(sliceprof, base, tmp_path, text):
    if text is not None:
        (tmp_path / "saved.json").write_text(text)
    done = compare(sliceprof, tmp_path / "saved.json", base)

    assert done.status == 1
    assert "saved.json" in done.stderr


def test_a_corrupt_trace_keeps_a_comparison_from_passing(sliceprof, base, tmp_path):
    new = session(tmp_path / "new")
    (new / "w-1.xplane.pb").write_bytes(b"\xff")
    done = compare(sliceprof, base, new)

    assert done.status == 3
    assert "w-1.xplane.pb" in done.stdout


@pytest.mark.parametrize("limit", ["5", "0.05", "-1%", "nan%", "inf%", "fast"])
def test_the_threshold_must_be_a_percentage(sliceprof, base, limit):
    assert sliceprof("compare", base, base, f"--max-regression={limit}").status == 2


def logging_every_tenth(folder, first, slower=0):
    """Every tenth step takes twice as long, and the window opens at step `first` of that cycle."""
    return session(
        folder, steps=25, load=lambda _, step: 100 * ((first + step) % 10 == 0), compute=lambda *_: slower
    )


@pytest.mark.parametrize("first", [0, 3, 9])
def test_a_loops_rhythm_is_not_noise(sliceprof, tmp_path, first):
    base = logging_every_tenth(tmp_path / "base", 1)
    same = compare(sliceprof, base, logging_every_tenth(tmp_path / "same", first), "--strict", "--json")
    slower = compare(sliceprof, base, logging_every_tenth(tmp_path / "slower", first, slower=7), "--strict")

    assert (same.status, slower.status) == (0, 4)
    assert same.json["mean"]["change_percent"] == pytest.approx(0, abs=0.1)


def test_a_run_too_noisy_to_judge_fails_unless_strict_is_turned_off(sliceprof, tmp_path):
    jitter = random.Random(2)
    noisy = session(tmp_path / "noisy", hosts=1, load=lambda *_: jitter.uniform(0, 80))
    lenient, strict = (
        compare(sliceprof, noisy, noisy, "--strict=false"),
        compare(sliceprof, noisy, noisy, "--json"),
    )

    assert (lenient.status, strict.status, strict.json["conclusive"]) == (0, 1, False)
    assert "could hide" in lenient.stdout and "--strict=false" in strict.stderr
    assert sliceprof("compare", "--strict", noisy, noisy).status == 1


def test_an_input_regression_leads_with_the_input(sliceprof, base, tmp_path):
    new = session(tmp_path / "new", load=lambda host, _: 40 * (host == 1))
    found = compare(sliceprof, base, new, "--json").json

    assert found["cause"] == "the devices are idle for 40.0 ms more a step on w-1, in load_batch"
    assert [op["name"] for op in found["ops"]] == ["load_batch", "psum.2"]


@pytest.mark.parametrize(
    ("change", "status", "says"),
    [
        # As the first release saved: a wait one step late, a wait every third step, and micro-steps.
        ({"step_time_ms": 0.4}, 0, "from one marker to the next is compared instead"),
        ({"step_time_ms": 0.4, "step_periods_ms": [0.5, 0.5, 299] * 2}, 1, "whose step was a dispatch"),
        ({"hosts": lambda hosts: [host | {"steps": 24} for host in hosts]}, 1, "meant something else"),
    ],
)
def test_a_baseline_of_the_first_release_is_compared_only_where_its_steps_are_steps(
    sliceprof, base, tmp_path, change, status, says
):
    saved = json.loads(BASELINE.read_text())
    saved |= {key: value(saved[key]) if callable(value) else value for key, value in change.items()}
    (tmp_path / "saved.json").write_text(json.dumps(saved))
    done = compare(sliceprof, tmp_path / "saved.json", base)

    assert done.status == status
    assert says in done.stdout + done.stderr


def saved_with(tmp_path, encoding="utf-8", **fields):
    (tmp_path / "saved.json").write_text(json.dumps(json.loads(BASELINE.read_text()) | fields), encoding)
    return tmp_path / "saved.json"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_baseline_with_a_byte_order_mark_is_read(sliceprof, base, tmp_path, encoding):
    assert compare(sliceprof, saved_with(tmp_path, encoding), base).status == 0


@pytest.mark.parametrize("period", [1e308, 1e-308, -100])
def test_a_baseline_with_periods_that_no_step_has_is_refused(sliceprof, base, tmp_path, period):
    done = compare(sliceprof, saved_with(tmp_path, step_periods_ms=[period] * 12), base)

    assert (done.status, done.stdout) == (1, "")
    assert "saved.json" in done.stderr and "`step_periods_ms` holds a time" in done.stderr


def test_an_oversized_baseline_is_refused_with_the_limit_in_little_memory(lab, base, tmp_path):
    def refusal(saved):
        capped = [need("prlimit"), f"--data={300 << 20}", lab.binaries / "sliceprof"]
        done = Outcome(
            lab.spawn("capped", *capped, "compare", saved, base, env={"TOKIO_WORKER_THREADS": "2"})
        )
        assert done.status == 1
        return done.stderr

    with (tmp_path / "huge.json").open("wb") as huge:
        huge.truncate(2 << 30)
    assert "over the limit of 16 MiB" in refusal(tmp_path / "huge.json")
    many = saved_with(tmp_path, interrupted_steps=list(range(150_000)))
    assert "`interrupted_steps` is over the limit of 100000" in refusal(many)


def test_names_in_a_baseline_cannot_drive_the_terminal(sliceprof, tmp_path):
    new = session(
        tmp_path / "new", name="a\u202e\x9b{}", event="b\u202e\x9b", load=lambda h, _: 30 * (h == 1)
    )
    saved = saved_with(tmp_path, session="c\u202e\x9b", step_time_ms=0.4)
    for flags in [], ["--markdown"], ["--json"]:
        done = compare(sliceprof, saved, new, *flags)

        assert done.status == 4 and not {"\u202e", "\x9b"} & set(done.stdout + done.stderr)
