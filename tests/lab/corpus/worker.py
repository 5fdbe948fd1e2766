"""One rank of a corpus job. It runs the plans that appear in FOLDER/control.json, one after another."""

# mypy: allow-untyped-calls

import argparse
import contextlib
import gc
import os
import sys
import threading
from pathlib import Path

import jax

from corpus.device import Device
from corpus.faults import Faults
from corpus.plan import RANKS, ControlFile, Plan
from corpus.programs import Programs
from corpus.shapes import SHAPES
from corpus.trainer import Trainer


class Worker:
    def __init__(self, folder: Path, rank: int) -> None:
        self._rank, self._step = rank, 0
        self._control = ControlFile(folder / "control.json")
        self._device = Device(folder / f"steps-{rank}.log")
        self._programs = Programs()

    def run_latest_plan(self) -> None:
        serial, plan = self._control.latest()
        shape = SHAPES[plan.shape]
        faults = Faults(plan, self._rank, lambda: self._control.latest()[0] != serial)
        self._device.configure(serial, self._sleep_ms(plan, faults))
        read_ms = (faults.size_ms("input") or shape.input_ms) / shape.batches
        trainer = Trainer(plan, self._rank, self._programs, faults, read_ms, lambda: self._begin_step(serial))
        shape.loop(trainer)
        trainer.close()

    def _begin_step(self, serial: int) -> bool:
        if not self._control.begin_step(serial, self._step):
            self._device.hurry()
            return False
        self._step += 1
        return True

    def _sleep_ms(self, plan: Plan, faults: Faults) -> dict[str, float]:
        stage = self._rank * 2 // RANKS
        own = plan.device_ms + faults.size_ms("device") + plan.imbalance_ms * (1 if stage else -1)
        return {
            "train": own / SHAPES[plan.shape].device_calls,
            "eval": plan.device_ms / 6,
            f"stage{stage}": own,
            f"stage{1 - stage}": 0,
        }


def take_priority() -> None:
    """A real accelerator shares no cores with other programs. Threads inherit this, so call it first."""
    with contextlib.suppress(PermissionError):
        os.nice(-10)
    # Threads that preempt each other on waking make Gloo's collectives take twice as long.
    if sys.platform == "linux":
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rank", type=int, required=True)
    parser.add_argument("--port", type=int, required=True, help="profiler server")
    parser.add_argument("--peers", required=True, help="address of rank 0's rendezvous service")
    parser.add_argument("--seconds", type=float, default=3600, help="it ends by itself after so long")
    args = parser.parse_args()
    take_priority()
    lifetime = threading.Timer(args.seconds, os._exit, [0])
    lifetime.daemon = True
    lifetime.start()

    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    jax.distributed.initialize(args.peers, RANKS, args.rank, coordinator_bind_address=args.peers)
    jax.profiler.start_server(args.port)
    worker = Worker(args.folder, args.rank)
    # A full collection of JAX's modules would be a pause that nobody planted.
    gc.freeze()
    while True:
        worker.run_latest_plan()


if __name__ == "__main__":
    main()
