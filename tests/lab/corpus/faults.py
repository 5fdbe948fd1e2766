"""Plants a plan's fault in one rank."""

# mypy: allow-untyped-calls

import contextlib
import gc
import itertools
import os
import tempfile
import threading
import time
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from corpus.plan import RANKS, Fault, Plan

# A hang or a lone pause begins so many steps into a profiling window.
STEPS_INTO_WINDOW = 8

_new_lengths = itertools.count(100)


@jax.jit
def length_stats(lengths: jax.Array) -> jax.Array:
    return jnp.tanh(lengths).sum()


class Faults:
    def __init__(self, plan: Plan, rank: int, is_superseded: Callable[[], bool]) -> None:
        self._plan, self._rank, self._is_superseded = plan, rank, is_superseded
        self._fault: Fault = plan.fault if plan.rank in (rank, None) else "none"
        self._recorded_steps = 0

    def size_ms(self, fault: Fault) -> float:
        return self._plan.fault_ms if self._fault == fault else 0

    def annotation(self, name: str) -> contextlib.AbstractContextManager[object]:
        return jax.profiler.TraceAnnotation(name) if self._plan.annotate else contextlib.nullcontext()

    def before_read(self) -> None:
        if self._fault == "hang-read" and self._recorded_steps >= STEPS_INTO_WINDOW:
            source, sink = os.pipe()
            self._on_next_plan(lambda: os.close(sink))
            os.read(source, 1)
            os.close(source)

    def after_step(self, step: int) -> None:
        self._recorded_steps = self._recorded_steps + 1 if jax.profiler.TraceAnnotation.is_enabled() else 0
        if not self._is_due(step):
            return
        end = time.monotonic() + self._plan.fault_ms / 1000
        match self._fault:
            case "checkpoint":
                with self.annotation("save_checkpoint"), tempfile.TemporaryFile() as file:
                    np.save(file, np.zeros(1024))
                    time.sleep(max(0, end - time.monotonic()))
            case "gc":
                while time.monotonic() < end:
                    gc.collect()
            case "recompile":
                while time.monotonic() < end:
                    length_stats(np.ones(next(_new_lengths), "f4"))
            case "rotating":
                time.sleep(self._plan.fault_ms / 1000)
            case "hang-lock":
                with self.annotation("metrics_lock"):
                    (lock := threading.Lock()).acquire()
                    self._on_next_plan(lock.release)
                    lock.acquire()

    def _is_due(self, step: int) -> bool:
        every = self._plan.every
        if not every:
            return self._recorded_steps == STEPS_INTO_WINDOW
        if self._fault == "rotating":
            return step % (every * RANKS) == every * self._rank
        return step % every == every - 1

    def _on_next_plan(self, release: Callable[[], None]) -> None:
        def watch() -> None:
            while not self._is_superseded():
                time.sleep(0.05)
            release()

        threading.Thread(target=watch, daemon=True).start()
