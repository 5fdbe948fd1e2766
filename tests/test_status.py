"""`sliceprof status`, from a real coordinator and real agents that hear recordings of real jobs' hooks."""

import json

import pytest
from harness import Coordinator, StandIn, wait_for
from harness.oncall import ask
from harness.run import wait_for_status
from harness.scripted import scripted_hooks

STALL_NS = 320 * 10**9


class Job:
    """Only a stall that the test makes up lasts for `--stall-after`."""

    def __init__(self, lab, recorded):
        self.truth, self._stream = recorded.truth, recorded.read("stream.json")
        self.coordinator = Coordinator(lab, "--stall-after", "5m")
        self.hooks = scripted_hooks(self.coordinator, len(self._stream))
        self._unsent = [list(rank) for rank in self._stream]
        self._last = [rank[0] for rank in self._stream]
        self._stalled_ns = 0

    def wait_for(self, condition, what):
        return wait_for_status(self.coordinator, condition, what)

    def step(self, share=1):
        """Plays that share of the steps that are left, and gives the status that has them."""
        reached = []
        for rank, unsent in enumerate(self._unsent):
            looks = [unsent.pop(0) for _ in range(round(share * len(unsent)))]
            self.hooks[rank].send({"notice": "looks", "looks": [self._later(look) for look in looks]})
            self._last[rank] = looks[-1]
            reached.append(looks[-1]["step"])
        return self.wait_for(lambda now: [rank["step"] for rank in now["ranks"]] == reached, "the steps")

    def _later(self, look):
        return look | {key: look[key] + self._stalled_ns for key in ("at_ns", "active_ns")}

    def stall(self, recorded):
        """Every rank has been idle for over five minutes, with the recording's stacks."""
        for hook, file in zip(self.hooks, sorted(recorded.session.glob("*.stacks.json")), strict=True):
            hook.stacks = json.loads(file.read_text())
        for hook, last in zip(self.hooks, self._last, strict=True):
            hook.send(
                {"notice": "looks", "looks": [last | {"at_ns": last["at_ns"] + STALL_NS, "started": None}]}
            )
        self._stalled_ns = STALL_NS
        return self.wait_for(lambda now: now["incidents"], "the stall")


@pytest.fixture
def job(lab, recording):
    return Job(lab, recording("stream-steady"))


def metrics(coordinator):
    _, text = ask(coordinator.metrics, "/metrics")
    lines = [line.rpartition(" ") for line in text.splitlines() if line[0] != "#"]
    return {name: float(value) for name, _, value in lines}


def test_every_ranks_step_is_shown_with_its_history(job):
    reached = []
    for share in (0.6, 1):
        reached.append(job.step(share)["ranks"][0]["step"])
        status = job.wait_for(lambda now: reached[-1] in [one["step"] for one in now["history"]], "a sample")

    step_ms = job.truth["step_ms"]
    assert (status["job"], status["state"], status["incidents"]) == ("train", "running", [])
    assert [rank["rank"] for rank in status["ranks"]] == [0, 1, 2, 3]
    assert [rank["step_time_ms"] for rank in status["ranks"]] == pytest.approx([step_ms] * 4, rel=0.05)
    assert [sample["step"] for sample in status["history"] if sample["step"] in reached] == reached
    step_seconds = metrics(job.coordinator)['sliceprof_job_step_time_seconds{training_job="train"}']
    assert step_seconds == pytest.approx(step_ms / 1000, rel=0.05)
    text = job.coordinator.run("status", "--job", "train").stdout
    assert text.startswith("train is running") and "█" in text, text


@pytest.mark.parametrize(
    ("name", "ranks", "cause"),
    [
        ("checkpoint", [2], "{place}"),
        ("nap", [1], "{place}"),
        ("collect", [1], "garbage collection"),
        ("freeze", [1], "the process did not run"),
        # It waits in NumPy, but has no run to wait for.
        ("dawdle", [1], "dawdle"),
    ],
)
def test_a_pause_too_short_for_a_capture_has_its_rank_length_and_place(lab, recording, name, ranks, cause):
    job = Job(lab, recording(f"stream-{name}"))
    job.step()

    (pause,) = job.wait_for(lambda now: now["incidents"], "the pause")["incidents"]

    assert (pause["kind"], pause["ranks"], pause["capture_id"], pause["ongoing"]) == (
        "pause",
        ranks,
        None,
        False,
    )
    assert pause["cause"].startswith(cause.format_map(job.truth)), pause
    assert pause["duration_ms"] == pytest.approx(job.truth["pause_ms"], rel=0.2)


def test_what_every_rank_idles_in_for_long_is_a_hang_with_no_culprit(job, recording):
    job.step()

    status = job.stall(recording("stall-all_write"))

    (incident,) = status["incidents"]
    assert (status["state"], incident["kind"], incident["ranks"]) == ("stalled", "hang", [])
    assert "4 ranks are in write_out" in incident["cause"]


def test_a_hook_that_is_late_to_answer_is_not_taken_for_the_cause_of_a_hang(job, recording):
    job.step()
    job.hooks[0].answers = False

    (hang,) = job.stall(recording("stall-sleep"))["incidents"]

    assert (hang["kind"], hang["ranks"]) == ("hang", [2])
    stacks = job.coordinator.run("wait", hang["capture_id"], "--json")
    late = json.loads((stacks.session / stacks.json["targets"][0]["file"]).read_text())
    assert late["problem"] == "its hook was too slow to answer"


def test_one_hang_is_one_incident_and_all_of_it_survives_a_crash_of_the_coordinator(job, recording):
    coordinator, recorded = job.coordinator, recording("stall-sleep")
    job.step(0.6)
    job.wait_for(lambda now: now["history"], "a sample")
    watch = coordinator.start("status", "--job", "train", "--watch", "--json")
    before = job.stall(recorded)
    (hang,) = before["incidents"]
    hangs = 'sliceprof_job_incidents_total{training_job="train",kind="hang"}'
    # An incident is counted once it is saved.
    counted = wait_for(lambda: (now := metrics(coordinator))[hangs] and now, "the hang to be counted")
    assert (before["state"], hang["kind"], hang["ranks"], hang["ongoing"]) == ("stalled", "hang", [2], True)
    assert hang["cause"] == recorded.truth["places"]["sleep"]
    assert hang["cause"] in coordinator.show(hang["capture_id"])["finding"]
    assert (counted['sliceprof_job_stalled{training_job="train"}'], counted[hangs]) == (1, 1)
    watch.wait_to_say('"state":"stalled"')

    coordinator.process.kill()
    coordinator.process.start()
    job.wait_for(lambda now: now["state"] == "stalled", "the hang to be known again")
    job.step()
    after = job.wait_for(lambda now: now["state"] == "running", "the hang to end")

    wait_for(
        lambda: '"state":"running"' in watch.stdout.partition('"state":"stalled"')[2], "the watch to follow"
    )
    (kept,) = after["incidents"]
    assert after["history"][0] == before["history"][0]
    assert (kept["time"], kept["capture_id"], kept["ongoing"]) == (hang["time"], hang["capture_id"], False)
    assert (kept["kind"], len(after["attempts"])) == ("pause", 1)
    assert coordinator.run("status", "--job", "train", "--since", "1ms", "--json").json["incidents"] == []


def test_a_job_that_has_ended_is_gone_and_keeps_its_record(job, recording):
    job.step()
    (hang,) = job.stall(recording("stall-sleep"))["incidents"]

    for hook in job.hooks:
        hook.end()

    (kept,) = job.wait_for(lambda now: now["state"] == "gone", "the job to be gone")["incidents"]
    assert (kept["time"], kept["ranks"], kept["ongoing"]) == (hang["time"], [2], False)


def test_a_job_without_the_hook_is_told_how_to_get_it(lab):
    coordinator = Coordinator(lab, "--stall-after", "0")
    coordinator.agents([StandIn(lab).address])

    result = coordinator.run("status", "--job", "train")

    assert (result.status, "sliceprof run --job train" in result.stderr) == (2, True), result
