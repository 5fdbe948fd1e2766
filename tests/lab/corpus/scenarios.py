"""Faults sized to cost a chosen share of a job's time, each with the finding that it should get."""

import dataclasses
from dataclasses import replace

from corpus.plan import RANKS, Fault, Plan
from corpus.programs import LARGE_BYTES
from corpus.shapes import SHAPES

PAUSE_EVERY, ROTATE_EVERY = 8, 3
HEAVY_STAGE = (2, 3)

# Each fault, and its kind of finding.
KINDS = {
    "slow_device": "slow_host",
    "slow_input": "slow_host",
    "slow_in_stage": "slow_host",
    "checkpoint": "pause",
    "gc": "pause",
    "recompile": "pause",
    "rotating": "rotating_pauses",
    "starved": "host_bound",
    "uneven": "uneven_stages",
    "slow_link": "slow_link",
    "hang_read": "hang",
    "hang_lock": "hang",
}


@dataclasses.dataclass(frozen=True)
class Scenario:
    plan: Plan
    # The same job with the fault mended.
    mended: Plan
    kind: str | None
    ranks: tuple[int, ...] = ()
    # The rate that the connections of `ranks[0]` are held to, in bits a second.
    link_rate: int | None = None

    @property
    def is_planted(self) -> bool:
        return self.plan != self.mended or self.link_rate is not None

    @property
    def planted_loss_ms(self) -> float | None:
        """What a step loses, where nothing can hide a part of the fault. Elsewhere it must be measured."""
        shape = SHAPES[self.plan.shape]
        if self.plan.fault == "device" and shape.kind is None:
            return self.plan.fault_ms
        if self.plan.fault == "input" and shape.serial_input:
            return self.plan.fault_ms - shape.input_ms
        return None

    @property
    def cycle(self) -> int:
        """Steps after which the job's rhythm repeats, pauses included."""
        turns = RANKS if self.plan.fault == "rotating" else 1
        return max(SHAPES[self.plan.shape].cycle, self.plan.every * turns)


def healthy(shape: str, device_ms: float | None = None) -> Scenario:
    plan = Plan(shape, device_ms or SHAPES[shape].device_ms)
    return Scenario(plan, plan, SHAPES[shape].kind)


def planted(
    base: Plan, fault: Fault, kind: str | None, rank: int | None, ms: float = 0, every: int = 0
) -> Scenario:
    plan = replace(base, fault=fault, rank=rank, fault_ms=ms, every=every)
    return Scenario(plan, base, kind, () if rank is None else (rank,))


def sized(fault: str, base: Plan, step_ms: float, share: float, rank: int) -> Scenario:
    """Plants one of `KINDS` in a job whose steps take `step_ms`. The true loss is measured afterwards."""
    shape, kind = SHAPES[base.shape], KINDS[fault]
    lost = step_ms * share / (1 - share)
    # A reader that runs beside the device costs nothing until it needs more than a step.
    read_ms = lost + (shape.input_ms if shape.serial_input else step_ms)
    # Nor does a pause, until the device has run out of queued steps.
    slack = (shape.queued or 0) * step_ms
    match fault:
        case "slow_device":
            return planted(base, "device", kind, rank, lost)
        case "slow_in_stage":
            return planted(base, "device", kind, HEAVY_STAGE[rank % 2], lost)
        case "slow_input":
            return planted(base, "input", kind, rank, read_ms)
        case "starved":
            return planted(base, "input", kind, None, read_ms)
        case "checkpoint" | "gc" | "recompile":
            return planted(base, fault, kind, rank, lost * PAUSE_EVERY + slack, PAUSE_EVERY)
        case "rotating":
            return planted(base, "rotating", kind, None, lost * ROTATE_EVERY + slack, ROTATE_EVERY)
        case "uneven":
            return Scenario(replace(base, imbalance_ms=min(lost, base.device_ms)), base, kind, HEAVY_STAGE)
        case "slow_link":
            # Two sums, in each of which the rank sends and receives the whole array.
            return Scenario(base, base, kind, (rank,), round(4 * LARGE_BYTES * 8 / (lost / 1000)))
        case _:
            return planted(base, "hang-read" if fault == "hang_read" else "hang-lock", kind, rank)


def shapes_for(fault: str) -> list[str]:
    """The shapes on which a fault can be given a chosen cost. The slowest is left out, to save time."""
    usual = {name: shape for name, shape in SHAPES.items() if shape.device_ms < 1000 and not shape.kind}
    match KINDS[fault]:
        case _ if fault in ("uneven", "slow_in_stage"):
            return ["pipeline"]
        case "slow_link":
            return ["large_collectives"]
        case "pause" | "rotating_pauses" | "hang":
            return [name for name, shape in usual.items() if shape.queued is not None]
        case _:
            return list(usual)
