"""Tells from a stack whether PyTorch is at work, or waits for the job's own code."""

import dis
from collections.abc import Sequence
from time import monotonic_ns
from types import FrameType

from ...activity import Activity, activity
from ...adapter import Doing
from ...causes import cause_of
from ...frames import Frame
from ...steps import loop
from . import collectives
from .devices import Devices

_COMPILERS = ("/torch/_dynamo/convert_frame.py", "/torch/_inductor/compile_fx.py")
# PyTorch's code that works for the host.
_CHORES = ("/torch/utils/data/", "/torch/serialization.py", "/torch/utils/tensorboard/", "/torch/hub.py")
_CHECKPOINTS, _DISTRIBUTED = "/torch/distributed/checkpoint/", "/torch/distributed/"
# What a step consists of.
_MODEL = (
    "/torch/nn/modules/module.py",
    "/torch/autograd/",
    "/torch/optim/optimizer.py",
    "/_dynamo/eval_frame.py",
)


def outside_model(frames: Sequence[Frame]) -> Sequence[Frame]:
    """A model's own names say nothing of what the loop is doing: `batch_norm`, or `checkpoint`."""
    inside = [index for index, frame in enumerate(frames) if _is_in(frame, _MODEL)]
    return frames[inside[-1] + 1 :] if inside else frames


class Observer:
    def __init__(self, devices: Devices) -> None:
        self._devices = devices
        self._progress: object = None

    def doing(self, top: FrameType, frames: Sequence[Frame]) -> Doing:
        found, outer = _activity(top, frames), outside_model(frames)
        if self._devices.is_overdue():
            self._note_progress(frames)
        if found == "compiling":
            return "compiling"
        if frames[0].function in ("barrier", "monitored_barrier") and frames[0].is_torch:
            return "waiting"
        if found in ("outside_jax", "waiting_on_thread"):
            is_own = True
        elif len(outer) < len(frames) or _DISTRIBUTED in frames[0].file:
            is_own = False
        elif found == "native" and not dis.opname[top.f_code.co_code[top.f_lasti]].startswith("BINARY"):
            is_own = True
        else:
            # Tensors' operations are the step, unless they make its batch.
            is_own = cause_of(frames, loop.functions) == "input"
        return "own" if is_own and self._devices.wait_for_host() else "computing"

    def classify(self, top: FrameType, frames: Sequence[Frame]) -> Activity:
        """For the stacks. A rank with no collective under way waits for no other, whatever its stack."""
        found = _activity(top, frames)
        if found in ("waiting_on_jax", "native", "unknown") and frames and _DISTRIBUTED not in frames[0].file:
            unfinished = collectives.unfinished()
            return found if unfinished is None else "waiting_on_jax" if unfinished else "unknown"
        return found

    def _note_progress(self, frames: Sequence[Frame]) -> None:
        """With no steps, as in an evaluation, the loop lives if it calls other modules or collectives end."""
        calls = [index for index, frame in enumerate(frames) if frame.is_torch and _is_in(frame, _MODEL)]
        progress = (frames[calls[0] + 1 :] if calls else None, [ended for _, ended in collectives.counters()])
        if progress != self._progress:
            self._progress, loop.active_ns = progress, monotonic_ns()


def _activity(top: FrameType, frames: Sequence[Frame]) -> Activity:
    in_torch = [frame for frame in frames if frame.is_torch]
    if any(frame.file.endswith(_COMPILERS) and frame.function != "<module>" for frame in in_torch):
        return "compiling"
    is_innermost = bool(frames) and frames[0].is_torch
    if is_innermost and _DISTRIBUTED in frames[0].file and _CHECKPOINTS not in frames[0].file:
        return "exiting" if frames[0].function == "destroy_process_group" else "waiting_on_jax"
    found = "waiting_on_jax" if is_innermost else activity(top, frames)
    is_chore = any(_is_in(frame, (*_CHORES, _CHECKPOINTS)) for frame in in_torch)
    return "outside_jax" if is_chore and found != "waiting_on_thread" else found


def _is_in(frame: Frame, places: Sequence[str]) -> bool:
    return any(place in frame.file for place in places)
