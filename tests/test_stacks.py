"""Sessions of stacks among other sessions, and what the hook makes of a thread's innermost frame."""

import functools
import gc
import json
import queue
import shutil
import signal
import sys
import threading
import time
import weakref

import pytest
from harness import ROOT, Coordinator, StandIn, wait_for
from harness.oncall import PretendJob
from harness.run import run
from harness.services import S3
from harness.viewer import XProf

from sliceprof.hook.activity import activity
from sliceprof.hook.frames import current_frames, walk

# A real capture of tests/lab/jobs/transformer.py with --fault hang-read, with its paths shortened.
FIXTURE = ROOT / "tests/fixtures/stacks-1"
LOOP = """
import time, jax
step = jax.jit(lambda x: x + 1)
for number in range(10**6):
    step(1.0).block_until_ready()
    time.sleep(0.02)
    if number == 10:
        print("ready", flush=True)
"""


def test_format_1_gives_the_same_answer_as_text_json_and_page(lab, sliceprof):
    page = lab.folder / "page.html"
    text = sliceprof("report", FIXTURE, "--html", page)
    report = sliceprof("report", FIXTURE, "--json").json

    assert (text.status, report["verdict"], report["findings"][0]["ranks"]) == (0, "stalled", [2])
    assert report["findings"][0]["cause"].startswith("read_batches (transformer.py:")
    assert text.stdout.startswith(report["finding"]) and "Ranks 0-1, 3" in text.stdout
    assert "read_batches" in page.read_text() and "<script" not in page.read_text()


def test_a_damaged_file_is_named_and_its_rank_is_not_blamed(lab, sliceprof):
    session = shutil.copytree(FIXTURE, lab.folder / "session")
    (file,) = session.glob("*rank2.stacks.json")
    file.write_text(file.read_text()[:100])

    outcome = sliceprof("report", session, "--json")
    assert outcome.status == 3 and f"{file.name}: it is damaged" in outcome.stderr
    assert outcome.json["findings"][0]["ranks"] == [] and "cannot tell" in outcome.json["finding"]


def test_compare_and_export_say_why_they_cannot(lab, sliceprof):
    saved = lab.folder / "report.json"
    saved.write_text(sliceprof("report", FIXTURE, "--json").stdout)
    for args in [
        ["compare", FIXTURE, FIXTURE],
        ["compare", saved, saved],
        ["export", FIXTURE, "-o", lab.folder / "out.pftrace"],
        ["report", FIXTURE, "--step-name", "train"],
    ]:
        outcome = sliceprof(*args)
        assert outcome.status == 1 and "stacks, which have no steps" in outcome.stderr, outcome


@pytest.mark.parametrize("command", ["capture", "doctor"])
def test_a_process_without_the_hook_says_how_to_get_it(lab, sliceprof, command):
    addresses, coordinator = StandIn(lab).addresses, Coordinator(lab)
    coordinator.agents(addresses)
    direct = ["--service_addr", addresses[0], "--logdir", lab.folder / "logs"]
    for where in [direct, [*coordinator.reach, "--job", "train"]]:
        outcome = sliceprof(command, *where, "--backend", "stacks")
        assert outcome.status == 1 and "sliceprof run --coordinator" in outcome.stdout, outcome


def test_stacks_lie_beside_traces_and_confuse_no_reader(lab, sliceprof):
    coordinator, logs, script = Coordinator(lab), lab.folder / "logs", lab.folder / "loop.py"
    script.write_text(LOOP)
    job = run(lab, sys.executable, script, coordinator=coordinator)
    job.wait_to_say("ready")
    coordinator.wait_for_agents(1)
    stacks = ["--job", "train", "--backend", "stacks"]
    assert coordinator.run("doctor", *stacks, "--json").outcomes == ["ready"]

    trace = coordinator.capture("--duration", "1s", "--logdir", logs).session
    wait_for(lambda: time.strftime("%Y_%m_%d_%H_%M_%S", time.gmtime()) > trace.name, "the next second")
    taken = coordinator.run("capture", *stacks, "--logdir", logs)
    job.kill()
    (session,) = set(trace.parent.iterdir()) - {trace}
    capture = json.loads((session / "manifest.json").read_text())["id"]

    fetched = coordinator.run("fetch", capture, "--logdir", lab.folder / "copy")
    for outcome in [taken, fetched, coordinator.run("show", capture)]:
        assert "sliceprof report" in outcome.stdout and "xprof" not in outcome.stdout, outcome
    assert capture in coordinator.run("list").stdout
    assert sliceprof("report", logs, "--json").json["session"] == str(session)
    exported = sliceprof("export", logs, "-o", lab.folder / "out.pftrace")
    assert exported.status == 0 and session.name in exported.stderr
    assert "give one at a time" in sliceprof("report", session, trace).stderr

    xprof = XProf(lab, logs)
    assert xprof.runs() == [trace.name, session.name]
    assert xprof.get("run_tools", run=session.name) == [] and xprof.hosts(trace.name)


class Loader:
    def __init__(self, wait):
        self.wait, self.reads = wait, 0

    @property
    def computed(self):
        self.reads += 1
        return self.wait


def activity_of(function, lock):
    """Runs `function`, which must block on `lock` in its own frame."""
    lock.acquire()
    thread, interval = threading.Thread(target=function, daemon=True), sys.getswitchinterval()
    # The thread then keeps the GIL until it blocks.
    sys.setswitchinterval(1000)
    try:
        thread.start()
    finally:
        sys.setswitchinterval(interval)
    with current_frames() as tops:
        assert tops[thread.ident].f_code is function.__code__
        return activity(tops[thread.ident], walk(tops[thread.ident])), thread


def test_a_native_call_is_told_by_its_callee_and_none_of_the_jobs_code_runs():
    def case(make):
        lock = threading.Lock()
        loader = Loader(functools.partial(lock.acquire))
        found, thread = activity_of(make(loader, loader.wait), lock)
        lock.release()
        thread.join()
        return found, loader.reads

    assert case(lambda loader, _: lambda: loader.wait(timeout=60 if loader else 1)) == ("outside_jax", 0)
    assert case(lambda _, wait: lambda: [1, wait(*[True])]) == ("outside_jax", 0)
    assert case(lambda loader, _: lambda: loader.computed()) == ("unknown", 1)
    assert case(lambda _, wait: lambda: list(map(wait, [True]))) == ("native", 0)
    assert case(lambda _, wait: lambda: (wait if wait else print)()) == ("unknown", 0)


def test_one_call_site_is_told_anew_for_each_function_that_it_calls():
    def calling(wait):
        return lambda: wait()

    lock, items = threading.Lock(), queue.SimpleQueue()
    first, thread = activity_of(calling(lock.acquire), lock)
    lock.release()
    thread.join()
    second, thread = activity_of(calling(items.get), threading.Lock())
    items.put(None)

    assert (first, second) == ("outside_jax", "waiting_on_thread")


def test_looking_at_a_frame_keeps_none_of_its_variables_alive():
    lock, done, references, thresholds = threading.Lock(), queue.SimpleQueue(), [], gc.get_threshold()

    def loop():
        state, wait = Loader(None), lock.acquire
        references.append(weakref.ref(state))
        wait()
        del state
        done.put(references[0]())

    assert activity_of(loop, lock)[0] == "outside_jax"
    lock.release()
    assert (done.get(timeout=60), gc.get_threshold()) == (None, thresholds)


def test_a_hang_is_named_while_the_logdir_hangs_too_and_its_stacks_are_stored_later(lab):
    bucket = S3(lab)
    coordinator = Coordinator(lab, "--stall-after", "1s", logdir=bucket.url, env=bucket.env)
    job = PretendJob(coordinator)
    job.wait_for_steps()
    bucket.process.signal(signal.SIGSTOP)

    hang = job.hang()

    assert (hang["ranks"], "read_shard" in hang["cause"]) == ([1], True)
    bucket.process.signal(signal.SIGCONT)
    assert coordinator.run("wait", hang["capture_id"], "--json").outcomes == ["captured"] * 2


def test_the_job_never_finds_its_collections_turned_off_by_a_look(request):
    usual, done = (gc.isenabled(), gc.get_threshold()), threading.Event()
    request.addfinalizer(functools.partial(sys.setswitchinterval, sys.getswitchinterval()))
    sys.setswitchinterval(1e-6)

    def look():
        for _ in range(2000):
            with current_frames() as tops:
                walk(tops[threading.main_thread().ident])
        done.set()

    threading.Thread(target=look).start()
    seen = {usual}
    while not done.is_set():
        seen.add((gc.isenabled(), gc.get_threshold()))

    assert seen == {usual}
