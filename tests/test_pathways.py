"""The Pathways backend, against pathwaysutils' own server and a mock of its older releases."""

import json

import pytest
from harness import Coordinator, Lab, Outcome, StandIn, free_port, wait_for
from harness.pathways import TOKEN_VARIABLE, PathwaysJob, PathwaysMock, collect_profile, read_object
from harness.services import Gcs
from harness.viewer import XProf

TOKEN = "lab-pathways-token-not-a-secret"


@pytest.fixture(scope="module")
def shared_lab(tmp_path_factory):
    with Lab(tmp_path_factory.mktemp("pathways")) as lab:
        yield lab


@pytest.fixture(scope="module")
def gcs(shared_lab):
    return Gcs(shared_lab)


@pytest.fixture(scope="module")
def job(shared_lab, gcs):
    allowed = {"PATHWAYS_PROFILING_ALLOWED_GCS_BUCKETS": f"{gcs.url}/logs"}
    return PathwaysJob(shared_lab, gcs, {TOKEN_VARIABLE: TOKEN} | allowed)


@pytest.fixture
def old(gcs):
    with PathwaysMock(gcs) as mock:
        yield mock


@pytest.fixture
def capture(direct, gcs):
    def capture(address, *flags, token=TOKEN):
        backend = ["--backend", "pathways", "--logdir", f"{gcs.url}/logs"]
        return direct([address], *backend, *flags, env=gcs.env | {TOKEN_VARIABLE: token})

    return capture


def message(result):
    return result.json["targets"][0]["message"]


def test_the_manifest_lists_what_the_job_wrote_and_claims_no_skew(lab, gcs, job, capture):
    result = capture(job.address)

    assert result.status == 0, result
    [target] = result.json["targets"]
    assert target["bytes"] == sum(len(read_object(gcs, url)) for url in target["files"])
    assert result.json["start_skew_us"] is None
    assert "takes no start time" in result.json["warnings"][0]
    assert "one worker" in result.json["warnings"][0]
    assert json.loads(read_object(gcs, f"{result.json['path']}/manifest.json"))["targets"] == [target]

    for url in target["files"]:
        copy = lab.folder / url.removeprefix(f"{gcs.url}/")
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes(read_object(gcs, url))
    xprof = XProf(lab, lab.folder / "logs")
    [run] = xprof.runs()
    assert result.json["session"] in run
    assert any("matmul" in event.get("name", "") for event in xprof.trace_events(run))


def test_an_agent_reads_its_token_file_for_each_capture_and_never_shows_a_token(lab, gcs, job):
    token_file = lab.folder / "token"
    token_file.write_text("a-wrong-token\n")
    coordinator = Coordinator(lab, "--log-level", "debug", logdir=f"{gcs.url}/logs", env=gcs.env)
    flags = ["--pathways-token-file", token_file, "--log-level", "debug"]
    coordinator.agents([job.address], *flags, envs=[gcs.env])

    refused = coordinator.capture("--backend", "pathways")
    token_file.write_text(f"{TOKEN}\n")
    accepted = coordinator.capture("--backend", "pathways")

    assert (refused.status, refused.json["window"]) == (1, None), refused
    assert "refuses our token" in message(refused)
    assert accepted.outcomes == ["captured"], accepted
    said = "".join(process.stdout + process.stderr for process in lab.processes)
    assert TOKEN not in said and "a-wrong-token" not in said


def test_doctor_checks_the_token_and_records_nothing(sliceprof, gcs, job):
    traces_before = job.process.stdout.count("tracing")
    doctor = ["doctor", "--backend=pathways", "--service_addr", job.address, "--logdir", gcs.url, "--json"]

    assert sliceprof(*doctor, env=gcs.env | {TOKEN_VARIABLE: TOKEN}).outcomes == ["ready"]
    assert "wants a token" in message(sliceprof(*doctor, env=gcs.env))
    assert job.process.stdout.count("tracing") == traces_before


def test_a_job_that_is_being_traced_is_busy_and_that_trace_is_undisturbed(lab, gcs, job, capture):
    traces_before = job.process.stdout.count("tracing")
    theirs = collect_profile(lab, job.address, 4000, f"{gcs.url}/logs/theirs", TOKEN)
    wait_for(lambda: job.process.stdout.count("tracing") > traces_before, "their trace to start")

    assert capture(job.address).outcomes == ["busy"]
    assert theirs.wait() == 0 and "Failed" not in theirs.stderr


def test_a_bucket_that_the_job_does_not_allow_is_named(gcs, job, capture):
    result = capture(job.address, "--logdir", f"{gcs.url}/elsewhere")

    assert result.outcomes == ["failed"], result
    assert "not in allowed buckets" in message(result)


def test_an_older_server_is_captured_and_each_window_has_its_own_folder(old, capture):
    results = [capture(old.address, token="") for _ in range(2)]

    assert [len(result.json["targets"][0]["files"]) for result in results] == [2, 2]
    assert [0 < window["duration_ms"] <= 300 for window in old.windows] == [True, True]
    assert old.windows[0]["repository_path"] != old.windows[1]["repository_path"]


@pytest.mark.parametrize(
    ("behaviour", "outcome", "cause"),
    [
        ({"at_start": (500, "Internal Server Error")}, "busy", "up to 0.1.11"),
        ({"at_start": (409, {"detail": "Bad PluginProgram"})}, "failed", "Bad PluginProgram"),
        ({"at_start": (409, {"detail": f"you sent {TOKEN}"})}, "failed", "you sent [token]"),
        ({"at_end": (500, "Internal Server Error")}, "failed", "may write to the logdir"),
        ({"at_end": None}, "lost", "went away"),
        ({"files": []}, "empty", "wrote nothing"),
    ],
)
def test_each_way_to_fail_has_its_outcome_and_cause(old, capture, behaviour, outcome, cause):
    vars(old).update(behaviour)

    result = capture(old.address, "--duration", "1s")

    assert (result.status, result.outcomes) == (1, [outcome]), result
    assert cause in message(result)


def test_a_server_that_never_finishes_times_out(old, capture):
    old.files, old.export_seconds = [], 30

    assert capture(old.address, "--export-timeout", "200ms").outcomes == ["timed_out"]


def test_the_wrong_kind_of_server_is_told_apart_from_none(lab, job, capture, direct):
    assert "--backend xla" in message(capture(StandIn(lab).address))
    assert "--backend pathways" in message(direct([job.address]))
    assert "pathwaysutils.initialize()" in message(capture(f"127.0.0.1:{free_port()}"))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--logdir", "logs"], "give a gs:// logdir"),
        (["--logdir", "s3://traces"], "give a gs:// logdir"),
        (["--steps", 3], "cannot count steps"),
        (["--open-ended"], "cannot be stopped early"),
        (["--python_tracer_level", 0], "cannot take tracer options"),
        (["--pathways-token-file", "absent"], "cannot read --pathways-token-file"),
    ],
)
def test_what_pathways_cannot_honour_is_refused_before_it_is_asked(old, capture, flags, cause):
    result = capture(old.address, *flags)

    assert (result.status, old.paths) == (2, []), result
    assert cause in result.stderr


def test_a_window_cannot_be_stopped_early_and_says_so(lab, gcs, old):
    coordinator = Coordinator(lab, logdir=f"{gcs.url}/logs", env=gcs.env)
    coordinator.agents([old.address], envs=[gcs.env])
    cli = coordinator.start(
        "capture", "--job", "train", "--backend", "pathways", "--duration", "3s", "--json"
    )
    wait_for(lambda: old.windows, "the window to open")

    stop = coordinator.run("stop", coordinator.run("list", "--json").json["id"])

    assert "cannot be stopped early" in stop.stderr
    assert Outcome(cli).outcomes == ["captured"]
