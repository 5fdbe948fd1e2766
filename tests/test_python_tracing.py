"""The Python package knows when JAX is tracing, which later releases record under another name."""

import os

import pytest
from harness import ROOT, Outcome
from harness.jax_versions import INSTALLED, NEWEST, python_with_jax

PROGRAM = """
import jax
from sliceprof._jax import is_tracing
before = is_tracing()
with jax.profiler.trace("trace"):
    inside = is_tracing()
print(before, inside, is_tracing())
"""


@pytest.mark.parametrize("version", [INSTALLED, NEWEST])
def test_only_the_inside_of_a_trace_is_tracing(lab, version):
    python, path = python_with_jax(version)
    env = {"PYTHONPATH": os.pathsep.join(map(str, [ROOT / "python", *path]))}

    assert Outcome(lab.spawn("job", python, "-c", PROGRAM, env=env)).stdout == "False True False\n"
