"""What a training loop is written with: steps, batches, programs and their state."""

import itertools
import json
import queue
import threading
from collections.abc import Callable, Iterator
from typing import Any

from jax import Array

from corpus.faults import Faults
from corpus.plan import Plan
from corpus.programs import Program, Programs, Result, train_step

PREFETCH_DEPTH = 2


class Trainer:
    """One rank, for as long as one plan lasts."""

    def __init__(
        self,
        plan: Plan,
        rank: int,
        programs: Programs,
        faults: Faults,
        read_ms: float,
        begin_step: Callable[[], bool],
    ) -> None:
        self.rank, self.programs, self.faults = rank, programs, faults
        self.weights = programs.weights()
        self._plan, self._read_ms, self._begin_step = plan, read_ms, begin_step
        self._batches: queue.Queue[Array] = queue.Queue(PREFETCH_DEPTH)
        self._reader = threading.Thread(target=self._prefetch, name="prefetch", daemon=True)
        self._closed = threading.Event()

    def steps(self, number: Callable[[int], int] = lambda n: n) -> Iterator[int]:
        """Step numbers, until the next plan begins. Pauses fall between two steps."""
        profiler = self._profiler()
        for n in itertools.count():
            if not self._begin_step():
                return
            if profiler:
                profiler.step(number(n), wait_for=self.weights)
            yield number(n)
            self.faults.after_step(n)

    def read_batch(self) -> Array:
        """Reads on the calling thread."""
        with self.faults.annotation("load_batch"):
            self.faults.before_read()
            self._closed.wait(self._read_ms / 1000)
            return self.programs.batch()

    def next_batch(self) -> Array:
        """Takes a batch from the prefetch thread."""
        if not self._reader.ident:
            self._reader.start()
        with self.faults.annotation("next_batch"):
            return self._batches.get()

    def dispatch(self, batch: Array, program: Program = train_step) -> Array:
        """Queues a program that updates the weights, and gives its loss without waiting for it."""
        result: Result = self.programs.jit(program)(self.weights, batch)
        self.weights, loss = result
        return loss

    def close(self) -> None:
        self._closed.set()
        self.weights.block_until_ready()
        while not self._batches.empty():
            self._batches.get()

    def _prefetch(self) -> None:
        while not self._closed.is_set():
            self._batches.put(self.read_batch())

    def _profiler(self) -> Any:
        if self._plan.profiler is None:
            return None
        import sliceprof

        return sliceprof.Profiler(**json.loads(self._plan.profiler))
