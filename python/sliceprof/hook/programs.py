"""Tells the job's main program from the others that it dispatches, and sees its results become ready."""

import collections
import contextlib
import functools
import re
import sys
import weakref
from typing import Any

MAX_PROGRAMS = 4096
MIN_RUNS = 2
ESTABLISHED_RUNS = 10
MUCH_HEAVIER = 4
HALF_LIFE_NS = 600_000_000_000
# A training step returns as much as it takes. An evaluation takes as much, and returns next to nothing.
INPUT_DISCOUNT = 16
MAX_RESULTS = 64
MAX_RESULT_BYTES = 1024
MAX_RESULT_DEPTH = 3
MAX_RESULT_WIDTH = 8


class Program:
    def __init__(self, runs: int = 0) -> None:
        self.runs = runs
        self.weight = 0.0
        self.score = 0.0
        self.result_path: tuple[Any, ...] | None = None


class Programs:
    """The host cannot see which program takes most of the time, so the main one is that with most data."""

    def __init__(self) -> None:
        self.main: Program | None = None
        self._by_id: dict[int, tuple[Program, object]] = {}
        self._by_name: dict[str, Program] = {}
        self._others = Program()
        self._aged_ns = 0
        self._aged_runs: dict[Program, int] = {}
        # The main program, if it did not run in the last half-life.
        self._stopped: Program | None = None

    def count(self, function: Any, args: Any, output: Any) -> Program:
        known = self._by_id.get(id(function))
        program = known[0] if known else self._meet(function, args, output)
        program.runs += 1
        program.score += program.weight
        if program is not self.main and program.runs >= MIN_RUNS and self._should_lead(program):
            self.main = program
        return program

    def _should_lead(self, program: Program) -> bool:
        main = self.main
        if main is None:
            return program.weight > 0
        # However long an evaluation is, and whether it comes first or later, it is the lighter program.
        recent_runs = program.runs - self._aged_runs.get(program, 0)
        if program.weight > main.weight * MUCH_HEAVIER and recent_runs >= ESTABLISHED_RUNS:
            return True
        is_held = main.runs >= ESTABLISHED_RUNS and main is not self._stopped
        if is_held and main.weight > program.weight * MUCH_HEAVIER:
            return False
        # The margin keeps two programs of one size from taking turns.
        return program.score > 2 * main.score

    def age(self, now: int) -> None:
        """Lets the main program of a later phase take over."""
        if now - self._aged_ns > HALF_LIFE_NS:
            main, programs = self.main, list(self._by_name.values())
            self._stopped = main if main and self._aged_runs.get(main) == main.runs else None
            self._aged_ns, self._aged_runs = now, {program: program.runs for program in programs}
            for program in programs:
                program.score /= 2

    def _meet(self, function: Any, args: Any, output: Any) -> Program:
        weight = 1 + _bytes(output) + _bytes(args) / INPUT_DISCOUNT
        # An executable is named `jit(f)` or `jit_f`, and its function `f`. They are one program.
        name = getattr(function, "__name__", None) or getattr(function, "name", "")
        name = re.sub(r"^p?jit[(_]|\)$", "", name)
        # One that was compiled ahead of time has no name after its first run.
        program = self._by_name.get(name or str(weight))
        if program is None and len(self._by_name) < MAX_PROGRAMS:
            program = self._by_name[name or str(weight)] = Program(runs=0 if name else 1)
        if program is None:
            program = self._others
        else:
            program.weight, program.result_path = weight, _path_to_small_array(output, MAX_RESULT_DEPTH)
        key = id(function)
        try:
            alive: object = weakref.ref(function, functools.partial(self._by_id.pop, key))
        except TypeError:
            alive = None
        if len(self._by_id) < MAX_PROGRAMS:
            self._by_id[key] = (program, alive)
        return program


class Results:
    """One small output, such as the loss, of each of the main program's latest runs."""

    def __init__(self) -> None:
        self._pending: collections.deque[Any] = collections.deque(maxlen=MAX_RESULTS)

    def add(self, program: Program, output: Any) -> None:
        if program.result_path is None:
            return
        try:
            for key in program.result_path:
                output = output[key]
            # The same function may be called with other shapes, and a large array must not be kept alive.
            if output.size <= MAX_RESULT_BYTES:
                self._pending.append(output)
        except (LookupError, TypeError, AttributeError):
            program.result_path = None

    def poll(self) -> tuple[int, int]:
        """How many have become ready since the last call, and how many have not."""
        finished = 0
        with contextlib.suppress(IndexError):
            while True:
                oldest = self._pending[0]
                with contextlib.suppress(RuntimeError):
                    if not oldest.is_deleted():
                        if not oldest.is_ready():
                            break
                        finished += 1
                self._pending.popleft()
        return finished, len(self._pending)


def _bytes(tree: Any) -> int:
    """Goes by the pytree registry, as the call itself has just done."""
    total = 0
    with contextlib.suppress(Exception):
        for leaf in sys.modules["jax._src.tree_util"].tree_leaves(tree):
            total += getattr(leaf, "size", 0) * getattr(getattr(leaf, "dtype", None), "itemsize", 0)
    return total


def _path_to_small_array(tree: Any, depth: int) -> tuple[Any, ...] | None:
    """Looks from the end, where metrics are. The state before them is donated to the next run."""
    if hasattr(type(tree), "is_ready"):
        return () if _bytes(tree) <= MAX_RESULT_BYTES else None
    if depth and isinstance(tree, tuple | list | dict):
        keys = list(tree) if isinstance(tree, dict) else range(len(tree))
        for key in reversed(keys[-MAX_RESULT_WIDTH:]):
            if (rest := _path_to_small_array(tree[key], depth - 1)) is not None:
                return (key, *rest)
    return None
