"""What the hook asks of a framework."""

from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any, Literal, NamedTuple

from .frames import Frame

# What the thread that steps is doing while no run is known to be queued.
#   computing: the step itself, or a wait for it
#   waiting:   perhaps for another rank, so the time is lost but nobody is blamed
#   own:       work of its own, for which its devices wait
Doing = Literal["computing", "compiling", "waiting", "own"]


class Adapter(NamedTuple):
    """These are called on the hook's thread, and must not block."""

    doing: Callable[[FrameType, Sequence[Frame]], Doing]
    has_ended: Callable[[Any], bool | None] = lambda _: None
    """Of a run's witness, as given to `Loop.dispatched`. `None` if that cannot be seen."""
    is_recording: Callable[[], bool] = lambda: False
    """Whether a profiler is."""
    device_memory: Callable[[], tuple[int, int] | None] = lambda: None
    """The bytes in use and free on the fullest device."""
    outside_model: Callable[[Sequence[Frame]], Sequence[Frame]] = lambda frames: frames
    """The frames whose names say what the loop is doing."""
