"""Real PyTorch/XLA and TensorFlow servers, captured and opened in XProf. Run with tests/heavy/run."""

import signal

import pytest
from harness import Coordinator, Lab, Outcome, free_port, wait_for
from harness.heavy import installed
from harness.viewer import XProf

TORCH_XLA = """
import itertools, sys, time
import torch, torch_xla
import torch_xla.debug.profiler as xp

server = xp.start_server(int(sys.argv[1]))
weights = torch.ones(128, 128, device=torch_xla.device())
for step in itertools.count():
    with xp.StepTrace("train", step_num=step):
        weights = torch.tanh(weights @ weights)
        time.sleep(0.02)
    if step == 5:
        print("ready", flush=True)
"""

TENSORFLOW = """
import itertools, sys, time
import tensorflow as tf

tf.profiler.experimental.server.start(int(sys.argv[1]))
update = tf.function(lambda weights: tf.tanh(weights @ weights))
weights = tf.ones([128, 128])
for step in itertools.count():
    with tf.profiler.experimental.Trace("train", step_num=step, _r=1):
        weights = update(weights)
        time.sleep(0.02)
    if step == 5:
        print("ready", flush=True)
"""


@pytest.fixture(
    scope="module", params=[("torch", TORCH_XLA), ("tf", TENSORFLOW)], ids=["torch_xla", "tensorflow"]
)
def addresses(request, tmp_path_factory):
    """Two processes, the second with a clock that is 80 ms ahead."""
    name, program = request.param
    python = installed(f"{name}/bin/python")
    with Lab(tmp_path_factory.mktemp(name)) as lab:
        ports = [free_port(), free_port()]
        env = {"PJRT_DEVICE": "CPU", "LD_LIBRARY_PATH": str(python.parents[1] / "lib")}
        jobs = [
            lab.spawn(name, python, "-c", program, port, env=env | lab.wrong_clock(error))
            for port, error in zip(ports, [0, 80], strict=True)
        ]
        for job in jobs:
            job.wait_to_say("ready", 300)
        yield [f"127.0.0.1:{port}" for port in ports]
        assert not list(lab.folder.rglob("*.xplane.pb")), "a trace was left in the job's folder"


def test_both_hosts_are_captured_together_and_xprof_opens_them(lab, direct, addresses):
    result = direct(addresses, "--duration", "1s")

    assert result.status == 0, result
    print(result.stdout)
    assert result.json["targets"][1]["clock_offset_us"] == pytest.approx(80_000, abs=10_000)
    assert result.json["start_skew_us"] < 40_000
    xprof, session = XProf(lab, lab.folder / "logs"), result.json["session"]
    assert xprof.hosts(session) == sorted(target["name"] for target in result.json["targets"])
    steps = [event for event in xprof.trace_events(session) if event.get("name", "").startswith("train")]
    assert len({event["pid"] for event in steps}) == 2
    assert xprof.overview(session)


def test_agents_capture_both_and_leave_no_file_behind(lab, addresses):
    coordinator = Coordinator(lab)
    coordinator.agents(addresses, envs=[{}, lab.wrong_clock(80)])

    result = coordinator.capture()

    assert result.outcomes == ["captured", "captured"], result
    assert sorted(lab.folder.rglob("*.xplane.pb")) == sorted(result.session.glob("*.xplane.pb"))


def test_steps_are_counted(direct, sliceprof, addresses):
    result = direct(addresses[:1], "--steps", 5)

    assert result.status == 0, result
    assert len(result.json["common_steps"]) >= 5
    assert sliceprof("report", result.session, "--json").json["step_time_ms"] >= 20


def test_a_window_can_be_ended_early(lab, addresses):
    flags = ["--service_addr", addresses[0], "--logdir", "logs", "--open-ended", "--json"]
    cli = lab.start("capture", *flags)
    wait_for(
        lambda: Outcome.of(lab, "doctor", *flags[:2], "--json").outcomes == ["busy"], "the window to open"
    )

    cli.signal(signal.SIGINT)

    assert Outcome(cli, 60).outcomes == ["captured"]


def test_monitoring_fails_with_the_cause(sliceprof, addresses):
    result = sliceprof("capture", "--service_addr", addresses[0], "--monitoring_level", 1)

    assert result.status == 1 and "does not implement Monitor" in result.stderr, result
