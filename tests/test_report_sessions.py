"""`report` and `export` on sessions as other tools, and people, leave them."""

import gzip
import os
import shutil
import subprocess

import pytest
from harness import need
from harness.injob import script
from harness.made_up import START, environment, manifest, session
from harness.services import BUCKET, S3

HOSTS = ["w-0", "w-1", "w-2", "w-3"]


def capture(folder, start_s=0.0):
    """Four hosts, of which w-2 is slow, that recorded for two seconds from `start_s`."""
    session(folder, load=lambda host, _: 15 * (host == 2))
    start = START + round(start_s * 1e9)
    window = environment(start, start + 2 * 10**9)
    for file in folder.iterdir():
        file.write_bytes(window + file.read_bytes())  # readers take the first such plane
    return folder


def at(logdir, clock):
    return logdir / "plugins/profile" / f"2026_12_25_{clock}"


def move(folder, hosts, to):
    to.mkdir(parents=True)
    for host in hosts:
        shutil.move(folder / f"{host}.xplane.pb", to)
    return to


@pytest.fixture
def report(sliceprof):
    def run(*paths, status=0, env=None):
        done = sliceprof("report", *paths, "--json", env=env)
        assert done.status == status, done
        found = done.json
        return found | {
            "names": [host["host"] for host in found["hosts"]],
            "unread": {file["host"]: file["error"] for file in found["unreadable"]},
            "said": " ".join(found["notes"]),
        }

    return run


def test_a_capture_saved_over_several_seconds_is_read_whole(report, tmp_path):
    capture(at(tmp_path, "04_59_50"), start_s=-9)
    first = capture(at(tmp_path, "04_59_59"))
    move(first, ["w-2"], at(tmp_path, "05_00_00"))
    last = move(first, ["w-3"], at(tmp_path, "05_00_07"))

    for path in [tmp_path, first, last]:
        found = report(path)
        assert (found["names"], found["straggler"]["host"]) == (HOSTS, "w-2")
        assert "Read together with" in found["said"]
        assert "04_59_50" not in found["said"]


@pytest.mark.parametrize("start_s", [5, 1.9])
def test_other_hosts_of_another_capture_are_named_but_not_read(report, tmp_path, start_s):
    first = capture(at(tmp_path, "05_00_00"))
    move(first, ["w-2", "w-3"], tmp_path / "elsewhere")
    move(capture(tmp_path / "later", start_s), ["w-2", "w-3"], at(tmp_path, "05_00_05"))
    found = report(first)

    assert found["names"] == ["w-0", "w-1"]
    assert "Did not read 2026_12_25_05_00_05" in found["said"]


def test_a_host_next_door_whose_time_is_unknown_counts_as_unread(report, tmp_path):
    first = capture(at(tmp_path, "05_00_00"))
    (move(first, ["w-2"], at(tmp_path, "05_00_01")) / "w-2.xplane.pb").write_bytes(b"cut")
    found = report(first, status=3)

    assert list(found["unread"]) == ["w-2"]
    assert found["verdict"] != "healthy"


def test_nothing_is_merged_into_a_session_of_our_own(report, tmp_path):
    first = capture(at(tmp_path, "05_00_00"))
    second = move(first, ["w-2", "w-3"], at(tmp_path, "05_00_01"))
    manifest(first, [{"name": "w-0"}, {"name": "w-1"}])

    assert (report(first)["names"], report(second)["names"]) == (["w-0", "w-1"], ["w-2", "w-3"])


def test_the_last_revision_of_a_manifest_is_the_one_read(report, tmp_path):
    folder = capture(tmp_path / "s")
    for name, late in [("manifest.10.json", "w-10"), ("manifest.9.json", "w-9"), ("manifest.json", "w-8")]:
        manifest(folder, [*({"name": host} for host in HOSTS), {"name": late, "outcome": "lost"}])
        (folder / "manifest.json").rename(folder / name)

    assert [host["host"] for host in report(folder)["absent"]] == ["w-10"]


def test_a_manifest_tells_a_files_format_whatever_its_name(sliceprof, tmp_path):
    folder = capture(tmp_path / "s")
    artifact = {"format": "from-a-later-release", "file": "w-0.xplane.pb"}
    manifest(folder, [{"name": "w-0", "artifacts": [artifact]}, *({"name": host} for host in HOSTS[1:])])

    [unreadable] = sliceprof("report", folder, "--json").json["unreadable"]

    assert unreadable["host"] == "w-0" and "does not read files of format" in unreadable["error"]


def test_folders_and_files_named_together_are_one_capture(report, sliceprof, tmp_path):
    rest = capture(tmp_path / "a")
    paths = [rest, move(rest, ["w-2"], at(tmp_path / "b", "05_00_00")).parents[2], rest]
    paths.append(move(rest, ["w-3"], tmp_path / "c") / "w-3.xplane.pb")
    found = report(*paths)

    assert (found["names"], found["straggler"]["host"]) == (HOSTS, "w-2")
    assert sliceprof("export", *paths, "-o", tmp_path / "out").status == 0
    assert all(f"{host} /host:CPU".encode() in (tmp_path / "out").read_bytes() for host in HOSTS)


@pytest.mark.parametrize(("start_s", "cause"), [(60, "58.0 s apart"), (0, "both hold w-0")])
def test_two_captures_named_together_are_refused(sliceprof, tmp_path, start_s, cause):
    done = sliceprof("report", capture(tmp_path / "a"), capture(tmp_path / "b", start_s))

    assert (done.status, done.stdout) == (1, "")
    assert cause in done.stderr
    assert "sliceprof compare" in done.stderr


def test_processes_of_one_machine_that_each_traced_into_their_own_logdir(report, lab, tmp_path):
    code = """
        import os, pathlib, time, jax
        logdir, other = (pathlib.Path(os.environ[name]) for name in ("LOGDIR", "OTHER"))
        step = jax.jit(lambda x: x @ x)
        with jax.profiler.trace(logdir):
            logdir.mkdir(parents=True, exist_ok=True)
            while not other.exists():
                time.sleep(0.05)
            step(jax.numpy.ones((8, 8))).block_until_ready()
            time.sleep(0.2)
    """
    logdirs = [tmp_path / "logs/rank-0", tmp_path / "logs/rank-1"]
    jobs = [script(lab, code, {"LOGDIR": str(a), "OTHER": str(b)}) for a, b in [logdirs, logdirs[::-1]]]
    assert [job.wait(120) for job in jobs] == [0, 0]

    assert [name.split("/")[0] for name in report(*logdirs)["names"]] == ["rank-0", "rank-1"]
    assert "Other logdirs were not read" in report(tmp_path / "logs")["said"]


def test_the_newest_session_under_a_parent_is_found_and_named(report, tmp_path):
    capture(at(tmp_path / "runs/old/tensorboard", "04_00_00"), start_s=-3600)
    newest = capture(at(tmp_path / "runs/new/tensorboard", "05_00_00"))
    at(tmp_path / "runs/new/tensorboard", "06_00_00").mkdir()
    (tmp_path / "runs/loop").symlink_to(tmp_path / "runs")
    found = report(tmp_path / "runs")

    assert found["session"] == str(newest)
    for said in [f"Found {newest}", "runs/old/tensorboard", "hold no trace: 2026_12_25_06_00_00"]:
        assert said in found["said"]


@pytest.mark.parametrize("name", ["w-2.xplane.pb.gz", "w-2.xplane.pb"])
def test_a_gzipped_trace_is_read_like_the_others(report, tmp_path, name):
    folder = capture(tmp_path / "s")
    plain, packed = report(folder), gzip.compress((folder / "w-2.xplane.pb").read_bytes())
    (folder / "w-2.xplane.pb").unlink()
    (folder / name).write_bytes(packed)
    assert report(folder) == plain

    (folder / name).write_bytes(packed[:-20])
    assert "gzipped" in report(folder, status=3)["unread"]["w-2"]


@pytest.mark.parametrize(
    ("name", "make", "cause"),
    [
        ("w-2.xplane.riegeli", lambda path: path.write_bytes(b"\x83\xaf"), "enable_continuous_profiling"),
        ("w-2.trace.json.gz", lambda path: path.write_bytes(gzip.compress(b"{}")), "no event"),
        ("w-2.xplane.pb.zst", lambda path: path.write_bytes(b"(\xb5/\xfd"), "unpack"),
        ("w-2.xplane.pb", os.mkfifo, "pipe"),
        ("w-2.xplane.pb", os.mkdir, "folder"),
        ("w-2.xplane.pb", lambda path: path.symlink_to("gone"), "link"),
    ],
)
def test_a_host_whose_file_cannot_be_read_is_named(report, sliceprof, tmp_path, name, make, cause):
    folder = capture(at(tmp_path, "05_00_00"))
    (folder / "w-2.xplane.pb").unlink()
    (folder / "w-0.trace.json.gz").write_bytes(gzip.compress(b"{}"))
    make(folder / name)
    found = report(folder, status=3)

    assert list(found["unread"]) == ["w-2"]
    assert cause in found["unread"]["w-2"]
    assert found["verdict"] != "healthy"
    exported = sliceprof("export", folder, "-o", tmp_path / "out")
    assert (exported.status, f"{name}: " in exported.stderr) == (3, True)

    # An older session is no answer to a question about the newest.
    at(tmp_path, "06_00_00").mkdir()
    make(at(tmp_path, "06_00_00") / name)
    alone = sliceprof("report", tmp_path)
    assert (alone.status, cause in alone.stderr) == (1, True)


def test_names_that_are_not_utf8_stop_nothing(report, tmp_path):
    folder = capture(at(tmp_path, "05_00_00"))
    (folder / "w-2.xplane.pb").rename(folder / os.fsdecode(b"w-\xff.xplane.pb"))
    (folder / os.fsdecode(b"notes-\xfe")).touch()
    (folder.parent / os.fsdecode(b"\xfd")).mkdir()

    assert report(tmp_path)["straggler"]["host"] == "w-\ufffd"


@pytest.mark.parametrize("cause", ["pipe", "too large"])
def test_a_manifest_that_cannot_be_one_is_named_and_not_opened(report, tmp_path, cause):
    folder = capture(tmp_path / "s")
    if cause == "pipe":
        os.mkfifo(folder / "manifest.json")
    else:
        with (folder / "manifest.json").open("wb") as file:
            file.truncate(3 << 30)
    found = report(folder)

    assert found["names"] == HOSTS
    assert cause in found["said"]


def test_a_path_that_is_no_session_gets_its_true_cause(sliceprof, tmp_path):
    (tmp_path / "empty").mkdir()
    (tmp_path / "log.txt").touch()
    for name, cause in [
        ("typo", "does not exist"),
        ("typo.xplane.pb", "does not exist"),
        ("log.txt", "is a file"),
        ("empty", "holds no *.xplane.pb"),
    ]:
        done = sliceprof("report", tmp_path / name)
        assert (done.status, f"{tmp_path / name} {cause}" in done.stderr) == (1, True), done


def test_all_of_this_holds_in_a_bucket(report, sliceprof, lab, tmp_path):
    bucket, logdir = S3(lab), tmp_path / "runs/llama"
    first = capture(at(logdir, "05_00_00"))
    packed = move(first, ["w-2"], at(logdir, "05_00_02")) / "w-2.xplane.pb"
    packed.write_bytes(gzip.compress(packed.read_bytes()))
    (first / "w-4.xplane.riegeli").write_bytes(b"\x83\xaf")
    put = [need("curl"), "-fs", "--aws-sigv4", "aws:amz:us-east-1:s3", "--user", f"lab:{bucket.secret}"]
    for file in logdir.rglob("w-*"):
        url = f"{bucket.env['AWS_ENDPOINT']}/{BUCKET}/{file.relative_to(tmp_path)}"
        subprocess.run(
            [*put, "-Hx-amz-content-sha256:UNSIGNED-PAYLOAD", "-T", file, url], env=lab.env, check=True
        )

    for path in [bucket.url, f"{bucket.url}/runs", f"{bucket.url}/{first.relative_to(tmp_path)}/"]:
        found = report(path, status=3, env=bucket.env)
        assert (found["names"], list(found["unread"])) == (HOSTS, ["w-4"])
    for name in ["typo", "typo.xplane.pb"]:
        done = sliceprof("report", f"{bucket.url}/{name}", env=bucket.env)
        assert f"{bucket.url}/{name} does not exist" in done.stderr
