"""Tells the job's main program from the others that it dispatches."""

import functools
import re
import weakref
from typing import Any

from .outputs import Path, path_to_small_array, size_of

MAX_PROGRAMS = 4096
MIN_RUNS = 2
ESTABLISHED_RUNS = 10
MUCH_HEAVIER = 4
HALF_LIFE_NS = 600_000_000_000
# A training step returns as much as it takes. An evaluation takes as much, and returns next to nothing.
INPUT_DISCOUNT = 16


class Program:
    def __init__(self, runs: int = 0) -> None:
        self.runs = runs
        self.weight = 0.0
        self.score = 0.0
        self.result_path: Path | None = None


class Programs:
    """The host cannot see which program takes most of the time, so the main one is that with most data."""

    def __init__(self) -> None:
        self.main: Program | None = None
        self._by_id: dict[int, tuple[Program, object]] = {}
        self._by_likeness: dict[tuple[str, float], Program] = {}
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
            main, programs = self.main, list(self._by_likeness.values())
            self._stopped = main if main and self._aged_runs.get(main) == main.runs else None
            self._aged_ns, self._aged_runs = now, {program: program.runs for program in programs}
            for program in programs:
                program.score /= 2

    def _meet(self, function: Any, args: Any, output: Any) -> Program:
        output_size = size_of(output)
        weight = 1 + output_size + size_of(args) / INPUT_DISCOUNT
        # Nothing links a function to its executables, named `jit(f)` or `jit_f`, but that they look alike.
        # So this decides only what is counted together: `Results` checks every output afresh.
        name = getattr(function, "__name__", None) or getattr(function, "name", "")
        name = re.sub(r"^p?jit[(_]|\)$", "", name)
        # One that was compiled ahead of time has no name after its first run.
        likeness = (name, output_size if name else weight)
        program = self._by_likeness.get(likeness)
        if program is None and len(self._by_likeness) < MAX_PROGRAMS:
            program = self._by_likeness[likeness] = Program(runs=0 if name else 1)
        if program is None:
            program = self._others
        else:
            program.weight, program.result_path = weight, path_to_small_array(output)
        key = id(function)
        try:
            alive: object = weakref.ref(function, functools.partial(self._by_id.pop, key))
        except TypeError:
            alive = None
        if len(self._by_id) < MAX_PROGRAMS:
            self._by_id[key] = (program, alive)
        return program
