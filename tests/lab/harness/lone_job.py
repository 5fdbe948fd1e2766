"""One process of any release of JAX, which can be seen to step."""

import textwrap
from collections.abc import Mapping
from pathlib import Path

from harness.jax_versions import INSTALLED, python_with_jax
from harness.lab import ROOT, Lab, free_port, wait_for

PROGRAM = """
import itertools, os, sys, time
import jax, jax.numpy as jnp

port = int(sys.argv[1])
{setup}
train_step = jax.jit(lambda weights: jnp.tanh(weights @ weights))
weights = jnp.eye(128)
for step in itertools.count():
{each_step}
    with jax.profiler.StepTraceAnnotation("train", step_num=step):
        time.sleep(0.05)
        weights = train_step(weights).block_until_ready()
    print("step", step, flush=True)
"""


class LoneJob:
    """`setup` starts the profiler server on `port`, and `each_step` runs as each `step` begins."""

    def __init__(
        self,
        lab: Lab,
        version: str = INSTALLED,
        setup: str = "jax.profiler.start_server(port)",
        each_step: str = "",
        env: Mapping[str, str] | None = None,
        port: int | None = None,
    ) -> None:
        python, path = python_with_jax(version)
        path += [ROOT / "python", ROOT / "tests/lab"]
        self.port = port or free_port()
        self.address = f"127.0.0.1:{self.port}"
        program = PROGRAM.format(
            setup=textwrap.dedent(setup), each_step=textwrap.indent(textwrap.dedent(each_step), "    ")
        )
        env = {"PYTHONPATH": ":".join(map(str, path)), **(env or {})}
        self.process = lab.spawn(f"jax-{version}", python, "-c", program, self.port, env=env)
        self.folder: Path = self.process.stem.parent
        self.process.wait_to_say("step 2")

    @property
    def steps(self) -> int:
        return self.process.stdout.count("step ")

    def assert_steps_on(self) -> None:
        then = self.steps
        wait_for(lambda: self.steps > then + 3, "the job to take more steps", 20)
