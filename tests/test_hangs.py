"""Real jobs that hang, and some that only seem to. The right answers come from the jobs' own source."""

import contextlib
import os
import signal
import time

import pytest
from harness import Coordinator, Lab, Outcome
from harness.jax_versions import NEWEST, python_with_jax
from harness.lab import ROOT, wait_for
from harness.run import RunJob, agent_pids

STALLING = ROOT / "tests/lab/harness/stalling_job.py"
TRANSFORMER = ROOT / "tests/lab/jobs/transformer.py"


def line_of(text, script=STALLING):
    (number,) = [n for n, line in enumerate(script.read_text().splitlines(), 1) if line.endswith(text)]
    return f"({script.name}:{number})"


def place(function):
    return f"{function} {line_of(f'# the line of {function}')}"


class Job(RunJob):
    def __init__(self, lab, loop, size=4, stall_after="2s", **options):
        self.lab, self.orders = lab, lab.folder / "orders"
        args = ["--loop", loop, "--orders", self.orders]
        super().__init__(Coordinator(lab, "--stall-after", stall_after), STALLING, size, args, **options)
        self.wait_until_ready()

    def order(self, order, ranks):
        self.orders.write_text(order)
        for rank in ranks:
            self.ranks[rank].signal(signal.SIGUSR1)

    def step_on(self, steps=20):
        """Until every rank has taken so many more steps, and no incident lasts."""
        status = self.wait_for_status(lambda now: all(r["step"] for r in now["ranks"]), "steps")
        goals = [rank["step"] + steps for rank in status["ranks"]]

        def has_stepped(now):
            ranks = zip(now["ranks"], goals, strict=True)
            return now["state"] == "running" and all(
                r["step"] >= goal and r["step_time_ms"] for r, goal in ranks
            )

        return self.wait_for_status(has_stepped, "more steps")

    def incident_after(self, action, is_it):
        """The first new incident that passes, and all that are new."""
        known = {incident["time"] for incident in self.step_on()["incidents"]}
        action()

        def new(now):
            return [incident for incident in now["incidents"] if incident["time"] not in known]

        status = self.wait_for_status(lambda now: any(map(is_it, new(now))), "the incident")
        return next(filter(is_it, new(status))), status

    def stall(self, action):
        """The incident for which stacks were taken unasked, the job's state, and the stacks' report."""
        incident, status = self.incident_after(
            action, lambda new: new.get("capture_id") and not was_over(new)
        )
        return incident, status["state"], report_of(self.coordinator, incident["capture_id"])

    @contextlib.contextmanager
    def stalled(self, order, ranks, stalling=None):
        try:
            yield self.stall(lambda: self.order(order, ranks))
        finally:
            for rank in stalling or (range(len(self.ranks)) if order.startswith("all ") else ranks):
                self.ranks[rank].signal(signal.SIGUSR2)

    def stacks(self):
        return report_of(self.coordinator, self.coordinator.run("capture", *STACKS, "--json").json["id"])


STACKS = ["--job", "train", "--backend", "stacks"]


def was_over(incident):
    """A loaded machine can stall a job by itself."""
    return incident["cause"] == "the job is stepping"


def report_of(coordinator, capture):
    manifest = coordinator.run("wait", capture, "--json").json
    report = Outcome.of(coordinator.lab, "report", manifest["path"], "--json").json
    assert report["finding"] == manifest["finding"]
    return report


def activities(report):
    by_rank = {rank: group["activity"] for group in report["groups"] for rank in group["ranks"]}
    return [by_rank[rank] for rank in sorted(by_rank)]


def assert_hang(found, ranks, *words):
    incident, state, report = found
    assert (state, incident["kind"], incident["ranks"]) == ("stalled", "hang", ranks), report
    (finding,) = report["findings"]
    assert (report["verdict"], finding["kind"], finding["ranks"]) == ("stalled", "hang", ranks)
    assert finding["cause"] == incident["cause"]
    assert all(word in finding["cause"] for word in words), finding


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    with Lab(tmp_path_factory.mktemp("blocking")) as lab:
        yield Job(lab, "blocking")


@pytest.mark.parametrize("stall", ["sleep", "lock", "pipe", "iterate"])
def test_a_rank_that_waits_outside_jax_is_named_with_its_line(job, stall):
    with job.stalled(stall, [2]) as found:
        assert_hang(found, [2], place(stall))
        assert activities(found[2]) == ["waiting_on_jax", "waiting_on_jax", "outside_jax", "waiting_on_jax"]


@pytest.mark.parametrize("barrier", ["device_barrier", "service_barrier"])
def test_ranks_at_a_barrier_are_waiting_on_jax(job, barrier):
    with job.stalled(f"all {barrier}", [0], stalling=[2]) as found:
        assert_hang(found, [2], place("sleep"))
        assert activities(found[2]).count("waiting_on_jax") == 3


def test_a_capture_of_a_hung_job_takes_the_stacks_for_its_finding(job):
    with job.stalled("sleep", [2]):
        result = job.coordinator.capture()
    assert result.outcomes == ["empty"] * 4, result
    assert "(rank 2) is in " + place("sleep") in result.json["finding"], result


def test_a_rank_that_alone_compiles_is_named(job):
    with job.stalled("compile_often", [2]) as found:
        assert_hang(found, [2], "compiling")


def test_a_rank_that_keeps_the_gil_is_read_from_outside(job):
    with job.stalled("keep_gil", [2]) as found:
        (culprit,) = found[2]["groups"][0]["hosts"]
        is_refused = "may not read" in culprit["problem"]
        assert_hang(found, [2], *(["silent"] if is_refused else ["GIL", place("keep_gil")]))


@pytest.mark.parametrize(("stall", "words"), [("trace", "compiling"), ("write_out", place("write_out"))])
def test_what_every_rank_does_is_no_hang(job, stall, words):
    with job.stalled(f"all {stall}", [0]) as (incident, state, report):
        assert (state, incident["kind"], incident["ranks"]) == ("running", "pause", [])
        assert words in incident["cause"] and "4 ranks" in incident["cause"]
        assert (report["verdict"], report["findings"]) == ("inconclusive", [])
        assert job.coordinator.run("status", "--job", "train").stdout.startswith("train is paused")


@pytest.mark.parametrize(("pause", "words"), [("nap", place("nap")), ("collect", "garbage collection")])
def test_a_pause_too_short_for_a_capture_has_its_rank_its_length_and_its_place(job, pause, words):
    # The stalls before have raised the step time, and a pause must be longer than that.
    job.step_on()
    job.wait_for_status(lambda now: all(rank["step_time_ms"] < 200 for rank in now["ranks"]), "its pace")
    incident, _ = job.incident_after(lambda: job.order(pause, [2]), lambda new: words in new["cause"])
    assert incident["ranks"] == [2] and incident["duration_ms"] > 400


def test_a_job_that_steps_is_no_hang(job):
    report = wait_for(lambda: (report := job.stacks())["verdict"] != "stalled" and report, "a calm moment")
    assert "the job is stepping" in report["finding"] and report["findings"] == []


def test_a_rank_that_is_stuck_in_its_program_is_named_by_its_cpu_use(job):
    """It cannot be released, so this is the job's last test."""
    found = job.stall(lambda: job.order("spin", [2]))
    assert activities(found[2]) == ["waiting_on_jax"] * 4
    (culprit,) = [host for group in found[2]["groups"] for host in group["hosts"] if host["rank"] == 2]
    # On a loaded machine it may get too little of a core to stand out.
    if culprit["cpu"] < 0.5 and not found[0]["ranks"]:
        assert_hang(found, [], "cannot tell")
    else:
        assert_hang(found, [2], "inside the compiled program")
    job.kill()


def test_in_an_asynchronous_loop_the_rarest_stack_is_innocent(lab):
    job = Job(lab, "async")
    culprit = job.ranks[2]

    with job.stalled("sleep", [2]) as found:
        assert_hang(found, [2], place("sleep"))
        assert [group["ranks"] for group in found[2]["groups"]] == [[2], [0], [1, 3]]
        assert activities(found[2]).count("waiting_on_jax") == 3

    found = job.stall(lambda: culprit.signal(signal.SIGSTOP))
    culprit.signal(signal.SIGCONT)
    assert_hang(found, [2], "stopped")

    # An agent that has died is no reason to suspect its rank.
    job.step_on()
    (agent,) = agent_pids(lab, job.ranks[1])
    os.kill(agent, signal.SIGKILL)
    job.order("lock", [2])
    report = wait_for(lambda: (report := job.stacks())["findings"] and report, "the hang")
    assert (report["findings"][0]["ranks"], len(report["absent"])) == ([2], 1)


def test_a_peer_that_waits_in_numpy_for_its_device_is_held_up(lab):
    with Job(lab, "numpy", 2).stalled("sleep", [1]) as found:
        assert_hang(found, [1], place("sleep"))


def test_a_short_stall_that_no_stack_explains_is_on_record(lab):
    job = Job(lab, "blocking", 2, stall_after="10m")

    def freeze():
        job.ranks[1].signal(signal.SIGSTOP)
        time.sleep(4)
        job.ranks[1].signal(signal.SIGCONT)

    frozen, _ = job.incident_after(freeze, lambda new: new["duration_ms"] > 3000)
    if not frozen["ranks"]:
        # The hook misses the rare freeze that meets it at work. That one is on record too, and names nobody.
        assert frozen["kind"] == "pause" and frozen["cause"].startswith("cannot tell"), frozen
        frozen, _ = job.incident_after(freeze, lambda new: new["duration_ms"] > 3000)
    assert (frozen["kind"], frozen["ranks"]) == ("pause", [1]) and "did not run" in frozen["cause"], frozen

    waited, _ = job.incident_after(lambda: job.order("dawdle", [1]), lambda new: new["duration_ms"] > 3000)
    assert (waited["kind"], waited["ranks"]) == ("pause", []) and "devices" in waited["cause"], waited


def test_a_rank_that_was_killed_is_named_and_not_those_that_raise_for_want_of_it(lab):
    job = Job(lab, "blocking")
    assert_hang(job.stall(lambda: job.ranks[2].signal(signal.SIGKILL)), [2], "gone")


def test_a_stuck_input_thread_is_named(lab):
    control = lab.folder / "control.json"
    args = ["--control", control, "--device-ms", 50, "--input-ms", 5]
    job = RunJob(Coordinator(lab, "--stall-after", "2s"), TRANSFORMER, 4, args)
    job.wait_until_ready()
    control.write_text('{"fault": "hang-read"}')

    status = job.wait_for_status(lambda now: now["state"] == "stalled", "the hang", 150)
    incident = status["incidents"][-1]
    found = incident, status["state"], report_of(job.coordinator, incident["capture_id"])
    assert_hang(found, [2], f"read_batches {line_of('os.read(os.pipe()[0], 1)', TRANSFORMER)}", "next_batch")


@pytest.mark.parametrize(("version", "loop"), [("0.4.38", "async"), (NEWEST, "blocking")])
def test_the_oldest_and_the_newest_jax_show_who_waits_and_who_raised(lab, version, loop):
    python, paths = python_with_jax(version)
    job = Job(lab, loop, 2, python=python, env={"PYTHONPATH": os.pathsep.join(map(str, paths))})
    # In the asynchronous loop, rank 1 then waits to dispatch.
    with job.stalled("lock", [0]) as found:
        assert_hang(found, [0], place("lock"))
        assert activities(found[2]) == ["outside_jax", "waiting_on_jax"]

    found = job.stall(lambda: job.order("raise", [1]))
    assert_hang(found, [1], "raised KeyError", place("main"))
    assert not [file for file in job.coordinator.logdir.rglob("*.json") if "a secret" in file.read_text()]


def test_an_orderly_end_is_no_hang_however_long_one_rank_takes(lab):
    job = Job(lab, "blocking", 2)
    incident, state, report = job.stall(lambda: job.order("all finish", [0]))
    assert (state, incident["kind"], incident["ranks"]) == ("running", "pause", [])
    assert activities(report) == ["outside_jax", "exiting"]

    job.ranks[0].signal(signal.SIGUSR2)
    assert [rank.wait() for rank in job.ranks] == [0, 0]
    status = job.wait_for_status(lambda now: now["state"] == "gone", "the end")
    assert "hang" not in [incident["kind"] for incident in status["incidents"]]
