"""kill -9 of each part in each phase: no window is recorded twice, and no spooled trace is lost."""

import hashlib
import json
import signal

import pytest
from harness import Coordinator, Outcome, StandIn, wait_for


class Scene:
    """Two hosts and a waiting client, brought to a phase and held there."""

    def __init__(self, lab, phase, *flags, never_exports=False):
        export = ["--fault", "hang"] if never_exports else ["--export-ms", 3000 * (phase == "exporting")]
        self.profilers = [StandIn(lab, *export), StandIn(lab)]
        self.coordinator = Coordinator(lab, *flags)
        self.agents = self.coordinator.agents([profiler.address for profiler in self.profilers])
        self.blocker = None
        # No window is set until this agent goes on.
        if phase in ("preparing", "spooled", "finalizing"):
            self.agents[1].process.signal(signal.SIGSTOP)
        duration = "4s" if phase == "recording" else "1500ms"
        self.client = self.coordinator.start("capture", "--job", "train", "--duration", duration, "--json")
        if phase == "preparing":
            wait_for(lambda: self.profilers[0].calls("probe"), "the first host to prepare")
            return
        if phase in ("spooled", "finalizing"):
            self.client.wait_to_say("preparing")
            (capture,) = self.coordinator.run("list", "--json").lines
            session = self.coordinator.logdir / "plugins/profile" / capture["session"]
            # A folder in a file's place makes storing that file fail until it is removed.
            self.blocker = session / ("worker-0.xplane.pb" if phase == "spooled" else "manifest.json")
            self.blocker.mkdir(parents=True)
            self.agents[1].process.signal(signal.SIGCONT)
        for profiler in self.profilers:
            profiler.wait_until_armed()
        awaited = {
            "exporting": "delivering",
            "spooled": "waiting to be stored",
            "finalizing": "writing the manifest",
        }
        self.client.wait_to_say(awaited.get(phase, "recording"))

    def release(self):
        self.agents[1].process.signal(signal.SIGCONT)
        if self.blocker:
            self.blocker.rmdir()


def assert_whole(session):
    manifest = json.loads((session / "manifest.json").read_text())
    listed = {target["file"]: target["sha256"] for target in manifest["targets"] if "file" in target}
    assert listed == {
        file.name: hashlib.sha256(file.read_bytes()).hexdigest() for file in session.glob("*.pb")
    }


@pytest.mark.parametrize("phase", ["preparing", "recording", "exporting", "spooled", "finalizing"])
@pytest.mark.parametrize("victim", ["coordinator", "agent"])
def test_a_killed_part_loses_no_spooled_trace_and_records_nothing_twice(lab, victim, phase):
    # A trace that was still inside the profiler goes with the agent's connection.
    is_lost = victim == "agent" and phase in ("recording", "exporting")
    scene = Scene(lab, phase, never_exports=is_lost)
    process = scene.coordinator.process if victim == "coordinator" else scene.agents[0].process

    process.kill()
    process.start()
    if victim == "agent":
        process.wait_to_say("attached")
    scene.release()
    result = Outcome(scene.client)

    assert result.outcomes == ["lost" if is_lost else "captured", "captured"], result
    assert [len(profiler.calls("window")) for profiler in scene.profilers] == [1, 1]
    assert_whole(result.session)
    wait_for(lambda: not any(agent.spooled for agent in scene.agents), "the spools to empty")


def test_a_trace_spooled_while_the_coordinator_is_down_survives_a_crash_of_its_agent_too(lab):
    scene = Scene(lab, "recording")
    scene.coordinator.process.kill()
    wait_for(lambda: scene.agents[0].spooled, "the agent to record on its own")
    scene.agents[0].process.kill()

    scene.agents[0].process.start()
    scene.coordinator.process.start()

    assert Outcome(scene.client).outcomes == ["captured", "captured"]


def test_an_agent_that_stays_away_is_lost_in_bounded_time(lab):
    scene = Scene(lab, "recording", "--agent-grace", "1s", never_exports=True)
    scene.agents[0].process.kill()

    assert Outcome(scene.client, 30).outcomes == ["lost", "captured"]
    assert scene.profilers[0].calls("cancelled")


def test_past_the_delivery_deadline_fetch_recovers_the_trace_into_a_new_session(lab):
    scene = Scene(lab, "spooled", "--delivery-timeout", "2s")
    result = Outcome(scene.client)
    scene.release()
    scene.agents[0].process.kill()
    scene.agents[0].process.start()
    scene.agents[0].process.wait_to_say("attached")

    fetched = scene.coordinator.run(
        "fetch", result.json["id"], "--logdir", scene.coordinator.logdir, "--json"
    )

    assert (result.status, result.outcomes) == (3, ["undelivered", "captured"]), result
    assert (fetched.status, fetched.outcomes) == (0, ["captured", "captured"]), fetched
    assert fetched.session != result.session
    assert_whole(result.session)
    assert_whole(fetched.session)


def test_a_spooled_trace_is_removed_after_its_retention(lab):
    scene = Scene(lab, "spooled", "--delivery-timeout", "1s")
    Outcome(scene.client)
    agent = scene.agents[0]
    assert agent.spooled

    agent.process.kill()
    agent.process.argv += ["--spool-retention", "1s"]
    agent.process.start()

    wait_for(lambda: not list(agent.state_dir.glob("spool/*")), "the retention")


@pytest.mark.parametrize(
    ("limit", "cause", "windows"),
    [("--spool-size=1MiB", "--spool-size", 1), ("--spool-min-free=9999TiB", "for the job", 0)],
)
def test_a_full_spool_or_disk_gives_a_clear_outcome_and_takes_nothing_from_the_job(
    lab, limit, cause, windows
):
    profiler, coordinator = StandIn(lab, "--bytes", 5 << 20), Coordinator(lab)
    (agent,) = coordinator.agents([profiler.address], limit)

    result = coordinator.capture()

    assert (result.outcomes, len(profiler.calls("window"))) == (["failed"], windows), result
    assert cause in result.json["targets"][0]["message"]
    assert not list(agent.state_dir.glob("spool/*"))
