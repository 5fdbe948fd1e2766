"""Takes of real jobs on a busy machine that `report` once misjudged. They are never renewed."""

import pytest
from harness import ROOT
from recordings import Recording


@pytest.fixture
def report_on(sliceprof, tmp_path):
    def run(name):
        session = Recording(name, tmp_path, ROOT / "tests/fixtures/misjudged").session
        return sliceprof("report", session, "--json").json

    return run


def test_collectives_that_wait_for_a_cpu_are_no_slow_link(report_on):
    """Rank 2 blocks in a read for the window's last 2 s. No link was slowed."""
    report = report_on("crowded_collectives")

    assert (report["verdict"], report["findings"]) == ("inconclusive", [])


def test_hosts_whose_batches_lie_ready_are_not_said_to_wait_for_input(report_on):
    """Only rank 2's reader is slow, and so steady that its peers seem to set their own pace."""
    report = report_on("steady_barrier")

    assert [found["cause"] for found in report["findings"]] == ["unannotated host time"]
    assert "Cannot tell whether a host is slow" in str(report["notes"])
