"""Input past a stated limit is refused, and input at the limit is read, in 300 MiB."""

import gzip

import pytest
from harness import Outcome, need
from harness.made_up import field

PLANE, LINE, EVENT_METADATA, STAT_METADATA = 1, 3, 4, 5


@pytest.fixture
def capped(lab):
    """Runs the binary with its heap and its threads' stacks capped."""
    limit = [need("prlimit"), f"--data={300 << 20}", lab.binaries / "sliceprof"]
    return lambda *args: Outcome(lab.spawn("capped", *limit, *args, env={"TOKIO_WORKER_THREADS": "2"}))


def entries(kind, count, name):
    return field(PLANE, field(kind, field(1, 1) + field(2, field(2, name))) * count)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: gzip.compress(field(PLANE, b"") * 1_000_000) * 50, "100 times its size"),
        (lambda: gzip.compress(field(PLANE, b"") * 10_000_000), "4,096 planes"),
        (lambda: field(PLANE, field(LINE, b"") * 10_000_000), "200,000 lines"),
        (lambda: field(PLANE, field(EVENT_METADATA, b"") * 10_000_000), "1,000,000 names"),
        (lambda: entries(STAT_METADATA, 100, "x" * 1_040_000), "96 MiB of names"),
    ],
    ids=["gzip", "planes", "lines", "metadata", "names"],
)
def test_a_trace_past_a_limit_is_refused(lab, capped, make, words):
    (file := lab.folder / "w.xplane.pb").write_bytes(make())

    result = capped("report", file)

    assert result.status == 1 and words in result.stderr, result


def test_planes_with_high_ids_cost_no_more_than_others(lab, capped):
    entry = field(1, 1_000_000) + field(2, field(2, "op"))
    plane = field(2, "/host:CPU") + field(LINE, field(4, field(1, 1))) + field(EVENT_METADATA, entry)
    (file := lab.folder / "w.xplane.pb").write_bytes(field(PLANE, plane + field(STAT_METADATA, entry)) * 4096)

    assert capped("report", file, "--json").json["hosts"][0]["host"] == "w"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("x" * 20_000 + "{0..262143}", "at most 300 bytes"),
        ("{0..262143}" + "x" * 20_000, "at most 300 bytes"),
        ("x" * 250 + "{0..262143}", "longer than 8 MiB"),
        ("h{0..99999}" + "{}" * 100_000, "8 ranges"),
        ("h{0..99999}", "over 262144 addresses"),
        ("h\n" * 4_000_000, "longer than 262144 hosts"),
        ("h:1\n" * 7_500_000, "over 8 MiB"),
    ],
    ids=["before", "after", "in all", "ranges", "ports", "lines", "file"],
)
def test_a_list_of_hosts_past_a_limit_is_refused_in_a_short_message(lab, capped, text, words):
    (file := lab.folder / "hosts").write_text(text)

    result = capped("doctor", "--service_addr", f"@{file}", "--ports", "1,2,3")

    assert result.status == 2 and words in result.stderr and len(result.stderr) < 500, result
