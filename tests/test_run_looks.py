"""What the hook makes of a loop's queue and its stack, with each look put where the test wants it."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from sliceprof.hook import link, looks, steps
from sliceprof.hook.adapter import Adapter
from sliceprof.hook.causes import cause_of
from sliceprof.hook.frames import Frame

MS = 1_000_000


class Job:
    """A witness is a list that holds its run's state."""

    def __init__(self, monkeypatch):
        self.now, self.doing = 0, "own"
        for module in (looks, steps):
            monkeypatch.setattr(module, "monotonic_ns", lambda: self.now)
        self.loop = steps.Loop()
        for module in (looks, steps):
            monkeypatch.setattr(module, "loop", self.loop)
        self.looker, self.runs = looks.Looker(Adapter(lambda *_: self.doing, lambda run: run[0])), []

    def step(self, at_ms, donates=False):
        self.now = at_ms * MS
        if donates and self.runs:
            self.runs[-1][0] = None
        self.runs.append([False])
        self.loop.stepped(self, len(self.runs), self.runs[-1])

    def look(self, at_ms):
        """The looks that this tick adds."""
        self.now, self.looker._unsent = at_ms * MS, []
        # As in a job, the thread that looks is not the one that it looks at.
        with ThreadPoolExecutor(1) as hook:
            hook.submit(self.looker.tick).result()
        return self.looker._unsent


@pytest.fixture
def job(monkeypatch):
    return Job(monkeypatch)


def test_a_step_starts_when_it_is_dispatched_only_if_the_devices_were_idle(job):
    job.step(10)
    job.step(11)
    assert job.look(40)[0]["started"] == (1, 10 * MS)
    assert "started" not in job.look(80)[0]

    job.runs[0][0] = True
    (look,) = job.look(120)

    assert (look["started"], look["active_ns"], look.get("is_own")) == ((2, 80 * MS), 120 * MS, None)


def test_of_a_long_queue_only_the_runs_that_ended_are_let_go_and_by_the_jobs_thread(job):
    for _ in range(200):
        job.step(10)
    for ended, left in [(50, 150), (190, 10)]:
        for run in job.runs[:ended]:
            run[0] = True
        job.look(ended)
        assert (job.looker.completions.running.witness is job.runs[ended], len(job.loop.queue)) == (
            True,
            left,
        )

    assert len(job.loop.spent) == 140
    job.step(200)
    assert not job.loop.spent


def test_time_with_nothing_queued_is_the_hosts(job):
    job.step(10)
    job.runs[0][0] = True

    (look,) = job.look(40)

    assert (look["is_own"], look["place"].split()[0]) == (True, "look")


def test_steps_whose_outputs_were_donated_are_unseen_until_the_loop_goes_on_from_its_wait(job):
    job.doing = "computing"
    for step in range(30):
        job.step(10 + step / 100, donates=True)
    assert job.look(40)[0]["unseen_steps"] == 29

    for step in range(30):
        job.step(3010 + step / 100, donates=True)
    (look,) = job.look(3040)

    assert (look["started"], look["unseen_steps"]) == ((31, 3010 * MS), 29)


@pytest.mark.parametrize(("numbers", "steps_begun"), [([7, 7, 7], 3), ([1, 2, 2, 3], 3), ([0, 10, 20], 21)])
def test_steps_are_counted_by_their_numbers_unless_those_never_rise(job, numbers, steps_begun):
    for number in numbers:
        job.loop.marked("train", number)

    assert job.look(40)[0]["started"][0] == steps_begun


def test_an_evaluation_right_after_the_first_marked_step_is_no_training(job):
    evaluation = steps.Program()
    evaluation.is_evaluation = True
    job.loop.marked("train", 0)
    job.loop.stepped(evaluation, 0, [False], evaluation)

    assert job.look(40)[0]["cause"] == "evaluation"


@pytest.mark.parametrize("steps_before_the_look", [0, 1])
def test_a_collection_belongs_before_the_next_step_whichever_thread_runs_first(job, steps_before_the_look):
    job.now = MS
    job.loop.marked("train", 1)
    job.look(2)
    job.looker.collections.on_phase("start", {})
    job.now = 402 * MS
    job.looker.collections.on_phase("stop", {})
    for _ in range(steps_before_the_look):
        job.loop.marked("train", 2)

    collection, _ = job.look(403)

    assert (collection["at_ns"], collection["active_ns"]) == (402 * MS, 2 * MS)
    assert collection["place"].startswith("garbage collection")


def test_a_freeze_is_the_ranks_own_even_while_a_run_is_queued(job, monkeypatch):
    job.step(1)
    job.look(2)
    monkeypatch.setattr(link, "_frozen_ns", 4000 * MS)

    freeze, _ = job.look(4040)

    assert (freeze["cause"], freeze["is_own"], freeze["at_ns"]) == ("stalled", True, 4002 * MS)


@pytest.mark.parametrize(
    ("functions", "cause"),
    [
        (["log_means"], "host"),
        (["__next__"], "input"),
        (["next_batch", "run_eval"], "evaluation"),
        (["write", "maybe_save_checkpoint"], "checkpoint"),
        (["evaluate", "_maybe_log_save_evaluate"], "evaluation"),
        (["log", "_maybe_log_save_evaluate"], "host"),
    ],
)
def test_a_cause_goes_by_the_functions_within_the_loop(functions, cause):
    frames = [Frame(function, "/job/train.py", 1) for function in [*functions, "train_and_evaluate"]]

    assert cause_of(frames, {("train_and_evaluate", "/job/train.py")}) == cause
