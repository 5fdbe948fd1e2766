"""Tells the job's main program from the others that it dispatches."""

import functools
import re
import sys
import types
import weakref
from time import monotonic_ns
from typing import Any

from ... import steps
from ...causes import cause_of
from ...faults import is_ours
from ...frames import Frame, walk
from .outputs import Witnesses, arrays

MAX_PROGRAMS = 4096
MAX_WRAPPERS = 16
MIN_RUNS = 2
ESTABLISHED_RUNS = 10
MUCH_HEAVIER = 4
HALF_LIFE_NS = 600_000_000_000
# A training step returns as much as it takes. An evaluation takes as much, and returns next to nothing.
INPUT_DISCOUNT = 16
# `jnp.add` and its like are programs too, but never a step.
OPS = re.compile(r"/jax/_src/(numpy/|lax/|nn/|scipy/|ops/|image/|random|prng|dispatch\.py|array\.py)")
CHORES = re.compile(r"/jax/experimental/multihost_utils|/orbax/")


class Program(steps.Program):
    def __init__(self, runs: int = 0) -> None:
        self.runs = runs
        self.weight = self.score = 0.0
        self.witnesses = Witnesses()
        self.is_op = self.is_claimed = False
        self.inputs: set[tuple[int, ...]] = set()
        """The shapes of the arrays that it takes."""
        self.state: tuple[int, ...] | None = None
        """The shape of the largest array that it returns, if it takes one too."""
        self.inner: Program | None = None
        """A program that runs many times in each of this one's steps."""


class Programs:
    """At first the main program is that with most data, since the time that each takes is not known."""

    def __init__(self) -> None:
        self.main: Program | None = None
        self._by_id: dict[int, tuple[Program, object]] = {}
        self._by_likeness: dict[tuple[object, ...], Program] = {}
        self._all: list[Program] = []
        self._others = Program()
        self._aged_ns = monotonic_ns()
        self._aged_runs: dict[Program, int] = {}
        # The main program, if it did not run in the last half-life.
        self._stopped: Program | None = None

    def count(self, function: Any, args: Any, output: Any) -> Program:
        known = self._by_id.get(id(function))
        program = known[0] if known else self._meet(function, args, output)
        program.runs += 1
        program.score += program.weight
        if program is not self.main and program.weight and program.runs >= MIN_RUNS:
            self.age(monotonic_ns())
            if self._should_lead(program):
                self.main = program
        return program

    def age(self, now: int) -> None:
        """Lets the main program of a later phase take over."""
        if now - self._aged_ns > HALF_LIFE_NS:
            main = self.main
            self._stopped = main if main and self._aged_runs.get(main) == main.runs else None
            self._aged_ns, self._aged_runs = now, {program: program.runs for program in self._all}
            for program in self._all:
                program.score /= 2

    def _should_lead(self, program: Program) -> bool:
        main = self.main
        if main is None:
            return True
        if main.inner is program and main is not self._stopped:
            return False
        # As in reinforcement learning: many short runs, then a longer one that updates the weights they use.
        updates = program.state in main.inputs and not program.is_evaluation and main.runs > 2 * program.runs
        if updates and program.device_ns / (program.runs - 1) > 2 * main.device_ns / main.runs > 0:
            program.inner = main
            return True
        # However long an evaluation is, and whether it comes first or later, it is the lighter program.
        recent_runs = program.runs - self._aged_runs.get(program, 0)
        if program.weight > main.weight * MUCH_HEAVIER and recent_runs >= ESTABLISHED_RUNS:
            return True
        is_held = main.runs >= ESTABLISHED_RUNS and main is not self._stopped
        if is_held and (
            main.weight > program.weight * MUCH_HEAVIER or program.is_evaluation > main.is_evaluation
        ):
            return False
        if main.is_evaluation > program.is_evaluation and program.weight >= main.weight:
            return True
        # The margin keeps two programs of one size from taking turns.
        return program.score > 2 * main.score

    def _meet(self, function: Any, args: Any, output: Any) -> Program:
        """A function's first run comes with its executable, and later ones with the function itself."""
        is_executable = type(function).__name__ == "ExecuteReplicated"
        code = _code_of(_function_being_run() if is_executable else function)
        name = getattr(function, "__name__", None) or getattr(function, "name", "")
        name = re.sub(r"^p?jit[(_]|\)$", "", name)
        if code and OPS.search(code.co_filename):
            program = Program()
            program.is_op = True
        else:
            program = self._find(code, name, is_executable, args, output)
        key = id(function)
        try:
            alive: object = weakref.ref(function, functools.partial(self._by_id.pop, key))
        except TypeError:
            alive = None
        if len(self._by_id) < MAX_PROGRAMS:
            self._by_id[key] = (program, alive)
        return program

    def _find(
        self, code: types.CodeType | None, name: str, is_executable: bool, args: Any, output: Any
    ) -> Program:
        taken = [(array.nbytes, array.shape) for _, array in arrays(args)]
        returned = [(array.nbytes, array.shape) for _, array in arrays(output)]
        output_size = sum(size for size, _ in returned)
        weight = 1 + output_size + sum(size for size, _ in taken) / INPUT_DISCOUNT
        # A job may make its function anew at each step. One that was compiled ahead of time has no code, and
        # after its first run no name.
        likeness = (id(code), output_size) if code else (name, output_size if name else weight)
        program = self._by_likeness.get(likeness)
        is_another = program is not None and program.is_claimed and not is_executable
        if program is None or is_another:
            if len(self._all) >= MAX_PROGRAMS:
                return self._others
            program = self._by_likeness[likeness] = Program(runs=int(is_another or not (code or name)))
            self._all.append(program)
        program.is_claimed |= not is_executable
        program.weight = 0 if code and CHORES.search(code.co_filename) else weight
        program.inputs = {shape for _, shape in taken}
        program.state = next((shape for _, shape in sorted(returned)[-1:] if shape in program.inputs), None)
        callers = walk(sys._getframe()) if self.main and self.main is not program else []
        program.is_evaluation = cause_of([Frame(name, "", 0), *callers], steps.loop.functions) == "evaluation"
        return program


def _function_being_run() -> Any:
    """JAX's slow path knows it, a few frames up."""
    frame: types.FrameType | None = sys._getframe()
    while frame is not None and (is_ours(frame) or "/jax/" in frame.f_code.co_filename):
        if frame.f_code.co_name == "cache_miss":
            return frame.f_locals.get("fun")
        frame = frame.f_back
    return None


def _code_of(function: Any) -> types.CodeType | None:
    """That of the innermost function that it wraps. None of the job's code runs."""
    code = None
    for _ in range(MAX_WRAPPERS):
        kind = type(function)
        if kind is types.FunctionType:
            code, function = function.__code__, vars(function).get("__wrapped__")
        elif kind is functools.partial:
            function = function.func
        elif kind is types.MethodType:
            function = function.__func__
        elif kind.__module__.startswith("jaxlib"):
            function = getattr(function, "__wrapped__", None)
        else:
            break
    return code
