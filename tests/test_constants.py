"""The arrays that a jitted function closes over are in no stored trace, unless they are asked for."""

import json

import numpy as np
import pytest
from harness import Coordinator, Lab, free_port, wait_for
from harness.injob import listening_agents, manifests
from harness.lone_job import LoneJob
from harness.xplane import XSpace

# The job's constants, which the tests draw again from the same seed.
CONSTANTS = """
random = np.random.default_rng(0)
big = random.random(1 << 20, dtype=np.float32)
in_a_loop = random.integers(0, 256, 1025, dtype=np.uint8)
small = random.random(256, dtype=np.float32)
"""
SETUP = f"""
import numpy as np, sliceprof
{CONSTANTS}
@jax.jit
def look_up(index):
    body = lambda _, index: index + jnp.asarray(in_a_loop)[index % 1025]
    index = jax.lax.fori_loop(0, index[0], body, index)
    return jnp.asarray(big)[index] + jnp.asarray(small)[index % 256]

jax.profiler.start_server(port)
"""
EACH_STEP = """
if os.path.exists("trace-yourself"):
    order = open("trace-yourself").read()
    os.remove("trace-yourself")
    with sliceprof.Profiler(subfolder=order, tracer=sliceprof.Tracer(keep_constants=order == "keep")):
        look_up(jnp.arange(1, 9)).block_until_ready()
look_up(jnp.arange(1, 9))
"""


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    with Lab(tmp_path_factory.mktemp("constants")) as lab:
        endpoint = f"127.0.0.1:{free_port()}"
        job = LoneJob(lab, setup=SETUP, each_step=EACH_STEP, env={"SLICEPROF_AGENT": endpoint})
        job.coordinator = Coordinator(lab)
        listening_agents(job.coordinator, [job.address], [endpoint])
        yield job


def held(session):
    """Which constants the session's one trace holds, and how many its manifest says were blanked."""
    constants = {"np": np}
    exec(CONSTANTS, constants)
    (trace,) = (file.read_bytes() for file in session.glob("*.xplane.pb"))
    (target,) = json.loads((session / "manifest.json").read_text())["targets"]
    names = [name for name in ["big", "in_a_loop", "small"] if constants[name].tobytes()[-64:] in trace]
    return names, target.get("blanked_constants")


BLANKED, KEPT = (["small"], 2), (["big", "in_a_loop", "small"], None)
BOTH_WAYS = pytest.mark.parametrize(("flags", "expected"), [([], BLANKED), (["--keep-constants"], KEPT)])


@BOTH_WAYS
def test_a_direct_capture(job, direct, flags, expected):
    assert held(direct([job.address], *flags).session) == expected


@BOTH_WAYS
def test_an_agent_that_relays(job, flags, expected):
    assert held(job.coordinator.capture(*flags).session) == expected


@BOTH_WAYS
def test_a_trace_that_is_fetched_from_the_spool_of_a_restarted_agent(job, lab, flags, expected):
    coordinator = Coordinator(lab)
    (agent,) = coordinator.agents([job.address])
    client = coordinator.start("capture", "--job", "train", "--open-ended", *flags)
    coordinator.wait_for_window()
    steps = job.steps
    wait_for(lambda: job.steps > steps + 10, "steps in the window")
    client.kill()
    coordinator.process.kill()
    for state in coordinator.state_dir.iterdir():
        state.unlink()
    coordinator.process.start()
    (trace,) = wait_for(lambda: agent.spooled, "the agent to spool a window that nobody knows of")
    agent.process.kill()
    agent.process.start()
    agent.process.wait_to_say("attached")
    wait_for(lambda: coordinator.run("list", "--json").lines, "the capture to be rebuilt")

    fetched = coordinator.run("fetch", trace.name.split(".")[0], "--logdir", lab.folder / "logs", "--json")

    assert held(fetched.session) == expected


@pytest.mark.parametrize(("order", "expected"), [("blank", BLANKED), ("keep", KEPT)], ids=["blank", "keep"])
def test_a_trace_that_the_job_takes_itself(job, order, expected):
    (job.folder / "order").write_text(order)
    (job.folder / "order").rename(job.folder / "trace-yourself")

    assert held(manifests(job.coordinator.logdir / order)[0]["path"]) == expected


def test_xprofs_tools_read_a_program_whose_constants_are_blanked(job, direct):
    from xprof.convert.raw_to_tool_data import xspace_to_tool_data, xspace_to_tool_names

    (trace,) = direct([job.address]).session.glob("*.xplane.pb")
    planes = XSpace.FromString(trace.read_bytes()).planes
    names = [
        kind.name
        for plane in planes
        if plane.name == "/host:metadata"
        for kind in plane.event_metadata.values()
    ]
    (module,) = [name for name in names if name.startswith("jit_look_up")]

    def tool(name, **options):
        data, _ = xspace_to_tool_data([str(trace)], name, options)
        return data.decode() if isinstance(data, bytes) else data

    assert "graph_viewer" in xspace_to_tool_names([str(trace)])
    text = tool("graph_viewer", graph_viewer_options={"type": "long_txt", "module_name": module})
    assert "f32[1048576]{0} constant({...})" in text and "u8[1025]{0} constant({...})" in text
    memory = json.loads(tool("memory_viewer", module_name=module, memory_space="0"))
    assert memory["moduleName"] == "jit_look_up" and memory["totalBufferAllocationMib"] > 4
    assert "byProgram" in json.loads(tool("op_profile"))
