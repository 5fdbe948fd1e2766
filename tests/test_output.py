"""What a command leaves behind, on standard output and in a logdir that a job also uses."""

import subprocess
from pathlib import Path

import pytest
from harness import Coordinator, Lab, StandIn, wait_for
from harness.lone_job import LoneJob


@pytest.fixture(scope="module")
def captured(tmp_path_factory):
    with Lab(tmp_path_factory.mktemp("output")) as lab:
        coordinator, profiler = Coordinator(lab), StandIn(lab)
        coordinator.agents([profiler.address])
        manifest = coordinator.capture().json
        words = {"SESSION": manifest["path"], "ID": manifest["id"], "ADDRESS": profiler.address}
        yield lab, lab.env | {"SLICEPROF_COORDINATOR": coordinator.url}, words


def run(captured, command, stdout):
    lab, env, words = captured
    argv = [lab.binaries / "sliceprof", *(words.get(word, word) for word in command.split())]
    return subprocess.Popen(argv, env=env, cwd=lab.folder, stdout=stdout, stderr=subprocess.PIPE, text=True)


@pytest.mark.parametrize(
    "command",
    [
        "report SESSION",
        "report SESSION --json",
        "report SESSION --html /dev/stdout",
        "compare SESSION SESSION",
        "export SESSION -o /dev/stdout",
        "capture --job train --duration 50ms",
        "doctor --job train --json",
        "fetch ID --logdir copy",
        "show ID",
        "wait ID",
        "list",
        "jobs --json",
        "schedule create --job train --every 1h",
        "crd",
        "--help",
        "--version",
    ],
)
def test_a_result_that_cannot_be_written_is_an_error(captured, command):
    with open("/dev/full", "w") as full, run(captured, command, full) as process:
        _, stderr = process.communicate(timeout=120)

    assert (process.returncode, "No space left" in stderr) == (1, True), stderr


def test_a_reader_that_has_gone_is_no_error(captured):
    with run(captured, "crd", subprocess.PIPE) as process:
        process.stdout.close()
        assert (process.wait(60), process.stderr.read()) == (0, "")


def test_a_jobs_own_perfetto_export_finds_its_trace_though_a_capture_came_later(lab, direct):
    # The capture lands between the job's export and its search for the newest folder, as it may by chance.
    setup = """
        from jax._src import profiler
        convert = profiler._write_perfetto_trace_file

        def convert_later(logdir):
            print("exported", flush=True)
            while not os.path.exists("go-on"):
                time.sleep(0.02)
            return convert(logdir)

        profiler._write_perfetto_trace_file = convert_later
        """
    each_step = f"""
        if step == 3:
            with jax.profiler.trace("{lab.folder}/logs", create_perfetto_trace=True):
                train_step(weights).block_until_ready()
        """
    job, sessions = LoneJob(lab, setup=setup, each_step=each_step), lab.folder / "logs/plugins/profile"
    job.process.wait_to_say("exported")
    [own] = sessions.iterdir()

    running = lab.start(
        "capture",
        "--service_addr",
        StandIn(lab, "--bytes", 20 << 20).address,
        "--logdir",
        lab.folder / "logs",
        "--duration",
        "50ms",
    )
    files = set()
    wait_for(
        lambda: files.update(filter(Path.is_file, sessions.iterdir())) or not running.alive,
        "the capture",
        every=0.001,
    )
    (job.folder / "go-on").touch()

    assert (running.wait(), files) == (0, set()), running.stderr
    job.process.wait_to_say("step 3")
    assert (own / "perfetto_trace.json.gz").exists()
    assert "create_perfetto_trace" in direct([StandIn(lab).address]).stderr


STEERING = "a\u202eb\u009b2Jc\u2066"


@pytest.mark.parametrize("log_format", ["text", "json"])
def test_no_name_steers_the_terminal_through_a_log_an_error_or_json(lab, sliceprof, log_format):
    coordinator = Coordinator(lab, "--log-format", log_format)
    coordinator.agents([StandIn(lab).address])
    # A logdir may have any name but for control characters.
    folder = lab.folder / STEERING.replace("\u009b", "")

    refused = coordinator.capture("--logdir", f"gs://bucket/{folder.name}")
    fetched, unknown, misused = (
        coordinator.capture("--logdir", folder),
        sliceprof("report", folder / "none"),
        sliceprof(STEERING),
    )

    assert fetched.session.is_relative_to(folder)
    shown = [fetched.stdout, refused.stderr, unknown.stderr, misused.stderr, coordinator.process.stderr]
    assert [("202e" in text, set(text) & set("\u202e\u009b\u2066")) for text in shown] == [(True, set())] * 5
