"""`report` on recordings of a real job: PyTorch 2.13, two ranks on Gloo, DDP over four linear layers.

In `slow-input` rank 1 sleeps 40 ms for each batch, and in `slow-compute` its batches are three times as
large. In `timed-out` it left out the 2,501st all-reduce.
"""

import tarfile

import pytest
from harness import ROOT


@pytest.fixture(scope="module")
def recordings(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gloo")
    with tarfile.open(ROOT / "tests/fixtures/gloo-2.13.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.mark.parametrize(
    ("name", "side", "cause"),
    [("slow-input", "host", "enumerate(DataLoader)"), ("slow-compute", "device", "aten::mm")],
)
def test_the_slow_rank_is_named_with_its_cause(sliceprof, recordings, name, side, cause):
    found = sliceprof("report", recordings / name, "--json").json

    assert [(finding["kind"], finding["ranks"]) for finding in found["findings"]] == [("slow_host", [1])]
    assert (found["straggler"]["cause_side"], found["straggler"]["cause"].partition("#")[0]) == (side, cause)
    assert found["compared_steps"] == list(range(4, 16))


def test_slow_input_costs_what_was_planted_and_fails_a_comparison(sliceprof, recordings):
    healthy, slow = (
        sliceprof("report", recordings / name, "--json").json for name in ("healthy", "slow-input")
    )

    assert (healthy["findings"], slow["straggler"]["lost_ms_per_step"]) == ([], pytest.approx(40, rel=0.05))
    assert sliceprof("compare", recordings / "healthy", recordings / "slow-input").status == 4


def test_dumps_that_list_no_groups_and_no_pending_call_name_the_rank_that_never_came(sliceprof, recordings):
    hung, finished = (
        sliceprof("report", recordings / name, "--json").json for name in ("timed-out", "finished")
    )

    assert "waits for rank 1, which never entered all_reduce 2501" in hung["finding"]
    assert (finished["verdict"], finished["findings"]) == ("inconclusive", [])
