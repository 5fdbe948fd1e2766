"""No release of JAX stops stepping, whatever is asked of its profiler."""

import re

import pytest
from harness import Coordinator, free_port, wait_for
from harness.exports import events
from harness.injob import listening_agents
from harness.jax_versions import INSTALLED, NEWEST, TESTED
from harness.lone_job import LoneJob

TRACED_ONCE = """
    jax.profiler.start_server(port)
    with jax.profiler.trace("own"):
        pass
    """


def event_names(folder):
    [file] = folder.rglob("*.xplane.pb")
    return [event.name for event in events(file)]


def warnings(result):
    return " ".join(result.json["targets"][0].get("warnings", []))


@pytest.mark.parametrize("version", ["0.4.30", INSTALLED, NEWEST])
def test_a_safe_release_is_recorded_in_full_with_no_warning(lab, sliceprof, direct, version):
    job = LoneJob(lab, version)

    checked = sliceprof("doctor", "--service_addr", job.address, "--json")
    captured, stepped = direct([job.address]), direct([job.address], "--steps", 3)

    assert (checked.outcomes, warnings(checked)) == (["ready"], ""), checked
    assert (captured.status, stepped.status) == (0, 0), (captured, stepped)
    assert "freeze" not in warnings(captured)
    assert "train" in event_names(captured.session)
    job.assert_steps_on()


@pytest.mark.parametrize("version", ["0.5.3", "0.6.2", "0.8.3"])
def test_a_release_that_the_host_tracer_freezes_is_recorded_without_it(lab, sliceprof, direct, version):
    job, patience = LoneJob(lab, version), ["--export-timeout", "10s"]

    checked = sliceprof("doctor", "--service_addr", job.address, "--json")
    captured = direct([job.address], "--python-tracer-level", 1, *patience)
    stepped = direct([job.address], "--steps", 3, *patience)

    job.assert_steps_on()
    assert (captured.outcomes, stepped.status) == (["empty"], 1), (captured, stepped)
    for text in (warnings(checked), captured.json["targets"][0]["message"], stepped.json["message"]):
        assert all(word in text for word in ("freeze", "JAX 0.9", "--freeze-immune")), text
    assert stepped.stderr.count("probing") <= 2


def test_a_job_that_is_said_to_be_immune_is_recorded_in_full(lab, direct):
    job = LoneJob(lab, "0.8.3", TRACED_ONCE)

    result = direct([job.address], "--steps", 3, "--freeze-immune")

    assert (result.status, "freeze" in warnings(result)) == (0, False), result
    assert "train" in event_names(result.session)
    job.assert_steps_on()


def test_a_job_that_was_said_to_be_immune_and_dies_in_the_window_is_told_that_the_tracer_can_do_that(lab):
    """JAX 0.5.3 crashes only now and then, so this kills 0.4.38, which looks the same."""
    job, flags = LoneJob(lab, "0.4.38"), ["--logdir", "logs", "--duration", "60s", "--freeze-immune"]
    capture = lab.start("capture", "--service_addr", job.address, *flags)
    capture.wait_to_say("recording 1")
    steps = job.steps
    wait_for(lambda: job.steps > steps + 20, "the window to open")
    job.process.kill()

    assert capture.wait() == 1
    assert "the host tracer may have crashed it" in capture.stdout + capture.stderr


@pytest.mark.parametrize("version", ["0.5.3", "0.8.3"])
def test_the_package_makes_its_process_immune_and_tells_the_agent(lab, version):
    coordinator, port, endpoint = Coordinator(lab), free_port(), f"127.0.0.1:{free_port()}"
    env = {"SLICEPROF_AGENT": endpoint}
    job = LoneJob(lab, version, "import sliceprof; sliceprof.start_server(port)", env=env, port=port)
    listening_agents(coordinator, [job.address], [endpoint])

    def doctor():
        return warnings(coordinator.run("doctor", "--job", "train", "--json"))

    wait_for(lambda: not doctor(), "the agent to hear of it")
    result = coordinator.capture("--export-timeout", "10s")

    assert (result.status, "freeze" in warnings(result)) == (0, False), result
    assert "train" in event_names(result.session)
    job.assert_steps_on()

    job.process.kill()
    LoneJob(lab, version, env=env, port=port)
    assert "freeze" in doctor(), "immunity passed to another process"


@pytest.mark.parametrize("version", TESTED)
def test_profiler_traces_its_steps_without_the_python_tracer(lab, version):
    setup = """
        import sliceprof
        tracer = sliceprof.Tracer(advanced={"enable_continuous_profiling": True})
        profiler = sliceprof.Profiler("xplane", "logs", skip_first_steps=1, steps=3, tracer=tracer)
        """
    job = LoneJob(lab, version, setup, "profiler.step(step)")

    wait_for(lambda: list(job.folder.glob("logs/plugins/profile/*/*.pb")), "the trace", 30)

    names = event_names(job.folder / "logs")
    assert names.count("train") == 3
    assert not [name for name in names if name.startswith("$")]
    assert "remote capture" not in job.process.stderr
    job.assert_steps_on()


def test_a_remote_capture_holds_its_whole_window_though_continuous_profiling_is_asked_for(lab, direct):
    job = LoneJob(lab, NEWEST)

    result = direct([job.address], "--advanced", "enable_continuous_profiling=true")

    assert "enable_continuous_profiling is left off" in warnings(result), result
    assert "train" in event_names(result.session)


def test_a_job_that_keeps_the_gil_is_named_and_its_profiler_comes_free(lab, sliceprof, direct):
    # A read through PyDLL blocks with the GIL held, until the test writes to the pipe.
    each_step = """
        if step == 3:
            import ctypes
            os.mkfifo("pipe")
            pipe = os.open("pipe", os.O_RDWR)
            print("keeping the GIL", flush=True)
            ctypes.PyDLL(None).read(pipe, ctypes.create_string_buffer(1), 1)
        """
    job = LoneJob(lab, each_step=each_step)
    job.process.wait_to_say("keeping the GIL")

    stuck = direct([job.address], "--export-timeout", "1s")
    locked = sliceprof("doctor", "--service_addr", job.address, "--json")
    (job.folder / "pipe").write_text("x")

    assert (stuck.outcomes, locked.outcomes) == (["timed_out"], ["busy"]), (stuck, locked)
    assert all("GIL" in result.json["targets"][0]["message"] for result in (stuck, locked))
    job.assert_steps_on()
    wait_for(
        lambda: sliceprof("doctor", "--service_addr", job.address).status == 0, "the profiler to come free"
    )
    assert direct([job.address]).outcomes == ["captured"]


def test_profiler_holds_whole_steps_of_a_loop_that_never_waits(lab):
    setup = """
        import sliceprof
        heavy_step = jax.jit(lambda state: jnp.sin(state @ state @ state @ state), donate_argnums=0)
        state = jnp.eye(500)
        profiler = sliceprof.Profiler("xplane", "logs", skip_first_steps=10, steps=5)
        for step in range(20):
            profiler.step(step * 64)
            state = heavy_step(state)
        profiler.close()
        """
    job = LoneJob(lab, setup=setup)

    ops = [name for name in event_names(job.folder / "logs") if re.match(r"(wrapped_)?sin", name)]
    assert len(ops) == 5


@pytest.mark.parametrize("version", ["0.8.3", INSTALLED])
def test_the_packages_server_may_start_before_the_distributed_runtime(lab, direct, version):
    peers = f"127.0.0.1:{free_port()}"
    setup = f"""
        import sliceprof
        sliceprof.start_server(port)
        jax.distributed.initialize("{peers}", 1, 0, coordinator_bind_address="{peers}")
        """
    job = LoneJob(lab, version, setup)

    assert direct([job.address], "--freeze-immune", "--export-timeout", "10s").outcomes == ["captured"]
    job.assert_steps_on()
