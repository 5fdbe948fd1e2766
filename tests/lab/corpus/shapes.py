"""The corpus: each shape is a loop, with its times and what the harness must know of its rhythm."""

import dataclasses
from collections.abc import Callable
from functools import partial

from corpus import loops, programs
from corpus.loops import MICROBATCHES
from corpus.trainer import Trainer


@dataclasses.dataclass(frozen=True)
class Shape:
    loop: Callable[[Trainer], None]
    # Device time in a step, and the number of calls that it is spread over.
    device_ms: float
    device_calls: int = 1
    # Time to read a step's batches, and their number.
    input_ms: float = 2
    batches: int = 1
    # Whether reading adds to the step, because nothing else runs meanwhile.
    serial_input: bool = False
    # Steps after which the loop's rhythm repeats.
    cycle: int = 1
    # Steps that are queued on the device when the loop's body ends; None if that varies.
    queued: int | None = None
    # What a healthy run's finding is, for a loop that is slow by design.
    kind: str | None = None


SHAPES = {
    "maxtext": Shape(loops.maxtext, 80, queued=1),
    "steps_of_20ms": Shape(loops.maxtext, 18, queued=1),
    "steps_of_2s": Shape(loops.maxtext, 2000, queued=1),
    "blocking": Shape(loops.blocking, 60, input_ms=3, serial_input=True, queued=0),
    "dispatch_marker": Shape(loops.dispatch_marker, 100, queued=1),
    "every_tenth": Shape(loops.every_tenth, 60, cycle=10),
    "run_ahead": Shape(loops.run_ahead, 1, input_ms=40, serial_input=True, cycle=10, kind="host_bound"),
    "never_waits": Shape(loops.never_waits, 50),
    "axlearn": Shape(loops.axlearn, 50, cycle=8),
    "levanter": Shape(loops.levanter, 70, cycle=5, queued=0),
    "flax_pmap": Shape(loops.flax_pmap, 60, cycle=6),
    "unnumbered": Shape(loops.unnumbered, 50, cycle=5),
    "unmarked": Shape(loops.unmarked, 70, queued=1),
    "jumping": Shape(loops.jumping, 50, queued=0),
    "restarting": Shape(loops.restarting, 50, queued=0),
    "nested": Shape(loops.nested, 80, input_ms=4, batches=MICROBATCHES, serial_input=True, queued=0),
    "evals": Shape(loops.evals, 60, cycle=8),
    "unmarked_evals": Shape(loops.unmarked_evals, 60, cycle=6),
    "accumulation": Shape(loops.accumulation, 100, device_calls=MICROBATCHES, batches=MICROBATCHES, queued=0),
    "marked_accumulation": Shape(
        loops.marked_accumulation, 100, device_calls=MICROBATCHES, batches=MICROBATCHES, queued=1
    ),
    "small_programs": Shape(loops.small_programs, 80, queued=1),
    "scanned": Shape(loops.scanned, 120, device_calls=programs.SCANNED_STEPS, queued=0),
    "barrier": Shape(loops.barrier, 80, queued=0),
    "annotated_barrier": Shape(loops.annotated_barrier, 80, queued=0),
    "rank0_logs": Shape(loops.rank0_logs, 60),
    "rank0_marks": Shape(loops.rank0_marks, 70, queued=0),
    "sync_devices": Shape(loops.sync_devices, 120, queued=0),
    "logger_thread": Shape(loops.logger_thread, 70, queued=2),
    "two_models": Shape(loops.two_models, 100, device_calls=2, queued=0),
    "bucketed": Shape(loops.bucketed, 70, cycle=6, queued=0),
    "pipeline": Shape(
        partial(loops.maxtext, program=programs.pipeline_step), 90, programs.PIPELINE_TICKS, queued=1
    ),
    "fill_drain": Shape(partial(loops.maxtext, program=programs.fill_drain_step), 60, queued=1),
    "large_collectives": Shape(partial(loops.maxtext, program=programs.large_step), 90, queued=1),
}
