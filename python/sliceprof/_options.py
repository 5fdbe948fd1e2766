"""Settings, checked where they are written so that a mistake shows at start-up and not hours into the run."""

import dataclasses
from collections.abc import Mapping
from typing import Any

MAX_SECS = 365 * 86_400


def check_count(name: str, value: int, least: int = 1, most: int = 2**31) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or not least <= value <= most:
        raise ValueError(f"{name} is {value!r}; give a whole number from {least} to {most}")


def check_secs(name: str, value: float, least: float = 0.001) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float) or not least <= value <= MAX_SECS:
        raise ValueError(f"{name} is {value!r}; give a number of seconds from {least} to {MAX_SECS}")


def check_one_of(**pair: object) -> None:
    first, second = pair
    if (pair[first] is None) == (pair[second] is None):
        which = (
            f"neither {first} nor {second} is" if pair[first] is None else f"both {first} and {second} are"
        )
        raise ValueError(f"{which} given; give one")


def nanos(seconds: float | None) -> int | None:
    return None if seconds is None else round(seconds * 1e9)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tracer:
    """The XLA profiler's options. The Python tracer is off by default: it can slow a job threefold."""

    host_level: int = 2
    python_level: int = 0
    hlo_protos: bool = True
    advanced: Mapping[str, str | bool | int] = dataclasses.field(default_factory=dict)
    """XLA's advanced configuration, such as `{"tpu_trace_mode": "TRACE_COMPUTE"}`."""
    freeze_immune: bool = False
    """For a capture of JAX 0.5 to 0.8: even the processes without this package are immune to the freeze."""
    keep_constants: bool = False
    """Store the programs' constants over 1 KiB too, such as the arrays that a jitted function closes over."""

    def __post_init__(self) -> None:
        check_count("host_level", self.host_level, 0, 3)
        check_count("python_level", self.python_level, 0, 1)
        for key, value in self.advanced.items():
            if not (isinstance(key, str) and key and isinstance(value, str | bool | int)):
                raise ValueError(f"the advanced setting {key!r} is {value!r}; give a name a str, bool or int")

    def _json(self) -> dict[str, Any]:
        return {**vars(self), "advanced": dict(self.advanced)}


@dataclasses.dataclass(frozen=True, kw_only=True)
class SlowSteps:
    """Captures the job when steps take `factor` times as long as at its best, for `sustain` laps in a row.

    A lap is one step, or as many as fill half a second.
    """

    factor: float = 2.0
    sustain: int = 5
    cooldown_secs: float = 600
    """The least time from one such capture to the next."""
    budget: int = 3
    """The most such captures in any 24 hours."""
    duration_secs: float | None = None
    """The window. By default five of the slow steps, and from 0.1 s to a minute."""

    def __post_init__(self) -> None:
        if not (isinstance(self.factor, int | float) and 1 < self.factor < float("inf")):
            raise ValueError(f"factor is {self.factor!r}; give a number above 1")
        check_count("sustain", self.sustain, most=1000)
        check_count("budget", self.budget, most=1000)
        check_secs("cooldown_secs", self.cooldown_secs, least=0)
        if self.duration_secs is not None:
            check_secs("duration_secs", self.duration_secs)

    def _json(self) -> dict[str, Any]:
        return {
            "factor": self.factor,
            "sustain": self.sustain,
            "cooldown_ns": nanos(self.cooldown_secs),
            "budget": self.budget,
            "window_ns": nanos(self.duration_secs),
        }
