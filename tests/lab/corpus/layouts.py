"""Made-up TPU and GPU sessions, for the layouts of raw device traces that no CPU job has.

Four hosts take steps of 400 ms of compute and 20 ms of transfer. Unless a session is healthy, w-2 costs each
step 100 ms more.
"""

import dataclasses
import random
from pathlib import Path
from typing import Literal

from harness.made_up import START, Gpu, Host, Op, Tpu, environment, field

from corpus.truth import Truth

HOSTS, SLOW_HOST = 4, 2
COMPUTE_MS, LOST_MS = 400, 100
MAIN = ("jit_train_step", 7)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Layout:
    steps: int = 12
    transfer_ms: float = 20
    lost_ms: float = LOST_MS
    # The loop waits for the device after so many steps, outside its marker.
    wait_every: int = 1

    @property
    def step_ms(self) -> float:
        return COMPUTE_MS + self.transfer_ms + self.lost_ms

    def write(self, folder: Path) -> Truth:
        folder.mkdir(parents=True)
        for rank in range(HOSTS):
            body = self._trace(rank, self.lost_ms if rank == SLOW_HOST else 0)
            (folder / f"w-{rank}.xplane.pb").write_bytes(body + environment(START) + field(4, f"w-{rank}"))
        kind, hosts = ("slow_host", [f"w-{SLOW_HOST}"]) if self.lost_ms else (None, [])
        share = self.lost_ms / self.step_ms
        return Truth(self.step_ms, self.step_ms, self.steps, kind, [], hosts, self.lost_ms, share)

    def _start_ms(self, step: int) -> float:
        return 5 + step * self.step_ms

    def _dispatch_ms(self, step: int, length_ms: float) -> float:
        ahead = step % self.wait_every
        return self._start_ms(step - ahead) + (ahead * 1.05 - 1) * length_ms

    def _trace(self, rank: int, own_loss_ms: float) -> bytes:
        raise NotImplementedError


@dataclasses.dataclass(frozen=True, kw_only=True)
class TpuLayout(Layout):
    """Two chips to a host."""

    slow: Literal["input", "chip", "callback"] = "input"
    # Tiny programs before each step's main one, as for a learning rate, and the chips that run them.
    small_programs: int = 0
    small_on: tuple[int, ...] = (0, 1)
    # The name and category of the op in which a chip waits for its peers.
    wait: tuple[str, str] = ("all-reduce.5", "all-reduce")
    steps_line: Literal["runs", "gapless", "absent"] = "runs"

    def _trace(self, rank: int, own_loss_ms: float) -> bytes:
        host, jitter = Host(), random.Random(rank)
        chips = [Tpu(host, number) for number in range(2)]
        late = own_loss_ms if self.slow == "input" else 0
        for step in range(self.steps):
            dispatch, start = self._dispatch_ms(step, 0.3), self._start_ms(step) + late
            host.marker(1000 + step, dispatch, late + 0.25)
            if late:
                host.add("python", "load_batch", dispatch, late)
            for number, chip in enumerate(chips):
                launch = dispatch + late + 0.01 + 0.1 * number
                for n in range(self.small_programs if number in self.small_on else 0):
                    op = Op(f"fusion.{n}", "loop fusion", start + 0.07 * n + jitter.uniform(0, 0.02), 0.004)
                    chip.run(f"jit_small{n}", n + 1, [op], launch + 0.01 * n)
                ops = self._main_ops(start + 0.5, self._start_ms(step + 1) - 0.5, own_loss_ms)
                chip.run(*MAIN, ops, launch + 0.05)
        for chip in chips if self.steps_line != "absent" else []:
            chip.add_steps_line(gapless=self.steps_line == "gapless")
        return b"".join(bytes(plane) for plane in [*chips, host])

    def _main_ops(self, at: float, end: float, own_loss_ms: float) -> list[Op]:
        """A chip waits for a late peer in `barrier-cores`, and for a slow one in the collective."""
        parts = [
            ("barrier-cores", "barrier", 0.002 + (self.lost_ms - own_loss_ms) * (self.slow == "input")),
            ("fusion.9", "convolution fusion", COMPUTE_MS + own_loss_ms * (self.slow == "chip")),
        ]
        if self.slow == "callback":
            parts.append(("recv-done.1", "host recv-done", own_loss_ms + 0.01))
        ops = []
        for name, category, length in parts:
            ops.append(Op(name, category, at, length))
            at += length
        return [*ops, Op(*self.wait, at, end - at)]


@dataclasses.dataclass(frozen=True, kw_only=True)
class GpuLayout(Layout):
    steps: int = 40
    markers: bool = True
    # Steps that pass before w-1's device tracer runs.
    unrecorded_steps: int = 0

    def _trace(self, rank: int, own_loss_ms: float) -> bytes:
        chip = Gpu(host := Host())
        for step in range(self.steps):
            dispatch, start, work = self._dispatch_ms(step, 2), self._start_ms(step), COMPUTE_MS + own_loss_ms
            if self.markers:
                host.marker(1000 + step, dispatch, 2)
            host.add("python", "PjitFunction(train_step)", dispatch + 0.1, 1.8)
            if rank != 1 or step >= self.unrecorded_steps:
                wait = Op("all-reduce-start", "all-reduce", start + work, self.step_ms - work - 0.01)
                chip.run(*MAIN, [Op("dot.1", "dot", start, work), wait])
        return bytes(chip) + bytes(host)


LAYOUTS: dict[str, Layout] = {
    "tpu_one_program": TpuLayout(),
    "tpu_two_programs": TpuLayout(small_programs=1),
    "tpu_three_programs": TpuLayout(small_programs=2),
    "tpu_more_programs_on_one_chip": TpuLayout(small_programs=2, small_on=(0,)),
    "tpu_three_programs_healthy": TpuLayout(small_programs=2, lost_ms=0),
    "tpu_three_programs_slow_chip": TpuLayout(small_programs=2, slow="chip"),
    "tpu_gapless_steps": TpuLayout(small_programs=2, steps_line="gapless"),
    "tpu_gapless_steps_healthy": TpuLayout(small_programs=2, steps_line="gapless", lost_ms=0),
    "tpu_gapless_steps_slow_chip": TpuLayout(small_programs=2, steps_line="gapless", slow="chip"),
    "tpu_all_reduce": TpuLayout(slow="chip"),
    "tpu_async_collective": TpuLayout(slow="chip", wait=("async-collective-done.3", "custom fusion")),
    "tpu_sparsecore_collective": TpuLayout(
        slow="chip", wait=("all-gather.3.cloned.1.call-done", "async-done")
    ),
    "tpu_host_callback": TpuLayout(slow="callback"),
    "tpu_no_steps_line_run_ahead": TpuLayout(slow="chip", steps_line="absent", wait_every=10, steps=40),
    "gpu_waits_every_step": GpuLayout(),
    "gpu_waits_every_tenth": GpuLayout(wait_every=10),
    "gpu_waits_every_tenth_short": GpuLayout(wait_every=10, steps=20),
    "gpu_unmarked": GpuLayout(markers=False),
    "gpu_late_tracer_healthy": GpuLayout(lost_ms=0, transfer_ms=100, steps=12, unrecorded_steps=3),
}
