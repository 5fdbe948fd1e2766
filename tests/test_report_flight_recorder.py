"""`report` on Flight Recorder dumps of real hung jobs, whose owners planted the faults."""

import json
import os
import pickle
import shutil

import pytest
from harness.tools import real_traces

PLANTED = {"gpu-error": [12, 14], "gil-kept": [9, 14]}


@pytest.fixture
def dumps(tmp_path):
    return lambda name: shutil.copytree(
        real_traces() / "flight-recorder" / name, tmp_path / name, copy_function=shutil.copyfile
    )


def culprits(done):
    (hang,) = done.json["findings"]
    assert (hang["kind"], done.json["verdict"]) == ("hang", "stalled")
    return hang["ranks"]


@pytest.mark.parametrize("name", PLANTED)
def test_the_planted_ranks_are_named_with_the_collective(sliceprof, tmp_path, name):
    done = sliceprof(
        "report", real_traces() / "flight-recorder" / name, "--json", "--html", tmp_path / "page.html"
    )

    assert (done.status, culprits(done)) == (0, PLANTED[name])
    collective = {
        "gpu-error": "all_gather_base 42806 of group 41",
        "gil-kept": "all_to_all 45265 of group 72",
    }[name]
    assert collective in done.json["finding"] and collective in (tmp_path / "page.html").read_text()


@pytest.mark.parametrize("name", PLANTED)
def test_the_answer_stands_without_any_one_dump_or_both_of_the_culprits(sliceprof, name):
    for gone in [*([rank] for rank in range(16)), PLANTED[name]]:
        kept = [
            real_traces() / "flight-recorder" / name / f"_dump_{rank}"
            for rank in range(16)
            if rank not in gone
        ]
        done = sliceprof("report", *kept, "--json")

        assert (culprits(done), done.json["missing_ranks"]) == (PLANTED[name], gone)


@pytest.mark.parametrize(
    "write", [lambda dump: json.dumps(dump).encode(), lambda dump: pickle.dumps(dump, 5)]
)
def test_dumps_that_python_wrote_again_give_the_same(sliceprof, dumps, write):
    folder, frames = dumps("gpu-error"), [{"name": "train", "filename": "train.py", "line": 3}]
    for path in folder.iterdir():
        dump, shared = pickle.loads(path.read_bytes()), {}
        for entry in dump["entries"]:
            entry.update(
                frames=list(frames), process_group=shared.setdefault(entry["pg_id"], entry["process_group"])
            )
        path.write_bytes(write(dump))
    done = sliceprof("report", folder, "--json")

    assert (done.status, culprits(done)) == (0, [12, 14])


def test_a_pickle_that_names_a_function_is_named_and_not_run(sliceprof, dumps, tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    folder = dumps("gil-kept")
    (folder / "_dump_0").write_bytes(pickle.dumps(MakesFolder(), 2))
    done = sliceprof("report", folder, "--json")

    assert (done.status, culprits(done), (tmp_path / "ran").exists()) == (3, [9, 14], False)
    assert "_dump_0: the pickle names a class" in done.stderr


def test_dumps_have_nothing_to_export(sliceprof, tmp_path):
    done = sliceprof("export", real_traces() / "flight-recorder/gil-kept", "-o", tmp_path / "out")

    assert (done.status, "holds Flight Recorder dumps" in done.stderr) == (1, True)
