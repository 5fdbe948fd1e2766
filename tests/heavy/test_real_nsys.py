"""Real Nsight Systems sessions, which need no GPU. Run with tests/heavy/run."""

import contextlib
import os
import signal
import sqlite3
import sys

import pytest
from harness import Coordinator, Outcome, wait_for
from harness.heavy import installed

JOB = "import os, time\nprint(os.getpid(), 'ready', flush=True)\nwhile True: time.sleep(0.01)"


class Nsys:
    def __init__(self, lab):
        self.lab, self.program, self.pids = lab, installed("nsys/*/host/target-*/nsys"), {}

    def run(self, *args):
        return Outcome(self.lab.spawn("nsys", self.program, *args))

    def launch(self, port):
        launch = ["launch", f"--session-new=sliceprof-{port}", "--trace=osrt,nvtx"]
        job = self.lab.spawn("job", self.program, *launch, sys.executable, "-c", JOB)
        job.wait_to_say("ready")
        self.pids[port] = int(job.stdout.split(" ready")[0].split()[-1])
        return f"127.0.0.1:{port}"

    def states(self):
        return [row.split()[2] for row in self.run("sessions", "list").stdout.splitlines()[1:]]

    def wait_for(self, *states):
        wait_for(lambda: self.states() == list(states), f"sessions in {states}", every=0.2)

    def sleeps_in(self, report):
        """How many of the job's sleeps nsys itself finds in a report."""
        database = self.lab.folder / f"{report.stem}.sqlite"
        assert self.run("export", "--type=sqlite", f"--output={database}", report).status == 0
        with contextlib.closing(sqlite3.connect(database)) as tables:
            return tables.execute("select count(*) from OSRT_API").fetchone()[0]


@pytest.fixture
def nsys(lab):
    lab.env["HOME"] = str(lab.folder)
    nsys = Nsys(lab)
    yield nsys
    for port in nsys.pids:
        nsys.run("shutdown", f"--session=sliceprof-{port}", "--kill=sigkill")


def test_each_hosts_report_opens_and_the_job_goes_on(lab, nsys):
    coordinator = Coordinator(lab)
    coordinator.agents([nsys.launch(1), nsys.launch(2)], "--nsys", nsys.program)

    for _ in range(2):
        result = coordinator.capture("--backend", "nsys", "--duration", "1s")
        assert result.outcomes == ["captured", "captured"], result

    print(result.stdout)
    for target in result.json["targets"]:
        assert nsys.sleeps_in(result.session / target["file"]) > 20
    assert nsys.states() == ["Launched", "Launched"]


def test_a_missing_session_is_refused_and_none_is_opened(nsys, direct):
    result = direct(["127.0.0.1:1"], "--backend", "nsys", "--nsys", nsys.program)

    assert result.outcomes == ["unreachable"], result
    assert nsys.states() == []


def test_a_collection_started_by_hand_is_left_alone(lab, nsys, direct):
    address = nsys.launch(1)
    nsys.run("start", "--session=sliceprof-1", f"--output={lab.folder / 'theirs'}")

    assert direct([address], "--backend", "nsys", "--nsys", nsys.program).outcomes == ["busy"]
    assert nsys.states() == ["Collection"]


@pytest.fixture
def collecting(lab, nsys):
    def start(duration):
        flags = ["--backend=nsys", "--nsys", nsys.program, "--logdir=logs", "--duration", duration, "--json"]
        cli = lab.start("capture", "--service_addr", nsys.launch(1), *flags)
        nsys.wait_for("Collection")
        return cli

    return start


def test_ctrl_c_keeps_the_report(nsys, collecting):
    cli = collecting("5m")

    os.killpg(cli.child.pid, signal.SIGINT)

    assert Outcome(cli).outcomes == ["captured"]
    assert nsys.states() == ["Launched"]


def test_a_killed_capture_leaves_nothing_collecting(lab, nsys, collecting):
    collecting("5m").kill()

    nsys.wait_for("Launched")
    wait_for(lambda: not list(lab.folder.glob("sliceprof-nsys-*")), "the report to be removed")


def test_a_job_that_exits_mid_window_still_gives_its_report(nsys, collecting):
    cli = collecting("8s")

    os.kill(nsys.pids[1], signal.SIGTERM)

    result = Outcome(cli)
    assert result.outcomes == ["captured"], result
    assert any("ended during the window" in text for text in result.json["targets"][0]["warnings"])
