"""`sliceprof status`: what happened to a job that nobody edited or watched."""

import json
import signal
import urllib.request

import pytest
from harness import Coordinator, Lab, StandIn, wait_for
from harness.lab import ROOT
from harness.run import RunJob, wait_for_status

TRANSFORMER = ROOT / "tests/lab/jobs/transformer.py"
DEVICE_MS = 200


@pytest.fixture(scope="module")
def watched(tmp_path_factory):
    with Lab(tmp_path_factory.mktemp("status")) as lab:
        coordinator, control = Coordinator(lab, "--stall-after", "10s"), lab.folder / "control.json"
        args = ["--device-ms", DEVICE_MS, "--control", control, "--seconds", 900]
        args += ["--eval-every", 9999, "--checkpoint-every", 9999]
        # Far above what a busy test machine does to the steps.
        job = RunJob(coordinator, TRANSFORMER, 4, args, flags=["--slow-steps", 4])
        job.plant = lambda **flags: control.write_text(json.dumps(flags))
        job.wait_until_ready()
        yield job
        print(coordinator.process.stderr[-4000:], *(rank.stderr[-1000:] for rank in job.ranks), sep="\n---\n")


@pytest.fixture
def job(watched):
    yield watched
    watched.plant()


def incident(job, kind, condition=lambda _: True):
    def found(status):
        return [one for one in status["incidents"] if one["kind"] == kind and condition(one)]

    return found(job.wait_for_status(found, f"a {kind}", 120))[-1]


def take_steps(job, count):
    first = job.wait_for_status(lambda status: status["ranks"], "ranks")["ranks"][0]["step"] or 0
    return job.wait_for_status(lambda status: (status["ranks"][0]["step"] or 0) >= first + count, "steps")


def metrics(coordinator):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://{coordinator.metrics}/metrics", timeout=10) as reply:
        lines = [line.rpartition(" ") for line in reply.read().decode().splitlines() if line[0] != "#"]
    return {name: float(value) for name, _, value in lines}


def test_every_ranks_step_is_shown_with_its_history(job):
    status = take_steps(job, 25)

    assert (status["job"], status["state"]) == ("train", "running")
    assert [rank["rank"] for rank in status["ranks"]] == [0, 1, 2, 3]
    assert all(rank["step_time_ms"] >= 0.9 * DEVICE_MS for rank in status["ranks"]), status
    steps = [sample["step"] for sample in status["history"]]
    assert len(steps) >= 2 and steps == sorted(set(steps))
    assert metrics(job.coordinator)['sliceprof_job_step_time_seconds{training_job="train"}'] >= 0.18
    text = job.coordinator.run("status", "--job", "train").stdout
    assert text.startswith("train is running") and "█" in text, text


def test_a_pause_too_short_for_a_capture_has_its_host_length_and_line(job):
    every = take_steps(job, 12)["ranks"][0]["step"] + 10
    job.plant(fault="checkpoint", fault_rank=3, fault_ms=4000, fault_every=every)

    pause = incident(job, "pause", lambda one: "save_checkpoint" in one["cause"])

    assert (pause["ranks"], pause["capture_id"], pause["ongoing"]) == ([3], None, False), pause
    # Up to a step of the pause passes for the loop's usual work, and a busy machine has long steps.
    assert pause["duration_ms"] >= 2000 and "transformer.py:" in pause["cause"], pause


def test_a_slowdown_is_on_record_with_its_capture_and_its_rank(job):
    slow_ms = 6 * take_steps(job, 15)["ranks"][0]["step_time_ms"]
    job.plant(fault="compute", fault_rank=1, fault_ms=slow_ms)

    slowdown = incident(job, "slowdown", lambda one: one["ranks"])

    assert slowdown["ranks"] == [1], slowdown
    assert slowdown["hosts"][0] in job.coordinator.show(slowdown["capture_id"])["finding"]


def test_one_hang_is_one_incident_and_all_of_it_survives_a_crash_of_the_coordinator(job):
    coordinator = job.coordinator
    take_steps(job, 12)
    job.ranks[2].signal(signal.SIGSTOP)
    hang = incident(job, "hang")
    hangs = 'sliceprof_job_incidents_total{training_job="train",kind="hang"}'
    # An incident is counted once it is saved.
    counted = wait_for(lambda: hangs in (now := metrics(coordinator)) and now, "the hang to be counted")
    assert (hang["ranks"], hang["ongoing"], job.status()["state"]) == ([2], True, "stalled"), hang
    assert (counted['sliceprof_job_stalled{training_job="train"}'], counted[hangs]) == (1, 1)
    before = job.status()

    coordinator.process.kill()
    coordinator.process.start()
    job.wait_for_status(lambda status: status["state"] == "stalled", "the hang to be known again")
    job.ranks[2].signal(signal.SIGCONT)
    after = take_steps(job, 12)

    assert after["state"] == "running" and after["history"][0] == before["history"][0]
    (kept,) = [one for one in after["incidents"] if one["kind"] == "hang"]
    assert (kept["capture_id"], kept["ongoing"]) == (hang["capture_id"], False)
    assert [one["time"] for one in before["incidents"]] == [
        one["time"] for one in after["incidents"][: len(before["incidents"])]
    ]
    recent = coordinator.run("status", "--job", "train", "--since", "1ms", "--json").json
    assert "hang" not in [one["kind"] for one in recent["incidents"]]


def test_a_job_that_has_ended_is_gone_and_keeps_its_record(job):
    known = job.status()["incidents"]
    job.kill()

    status = wait_for_status(job.coordinator, lambda status: status["state"] == "gone", "the job to be gone")

    assert [one["time"] for one in status["incidents"]][: len(known)] == [one["time"] for one in known]


def test_a_job_without_the_hook_is_told_how_to_get_it(lab):
    coordinator = Coordinator(lab, "--stall-after", "0")
    coordinator.agents([StandIn(lab).address])

    result = coordinator.run("status", "--job", "train")

    assert (result.status, "sliceprof run --job train" in result.stderr) == (2, True), result
