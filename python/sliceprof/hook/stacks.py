"""Answers the agent's request for every thread's stack. It gives no variable and no exception's message."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

from . import BRIDGE, exits, link, looks
from .activity import Activity, activity
from .frames import Frame, current_frames, walk
from .steps import loop

# The agent keeps fewer of both.
MAX_THREADS = 512
MAX_FRAMES = 400
PR_SET_PTRACER = 0x59616D61

Classifier = Callable[[FrameType, Sequence[Frame]], Activity]


def install(classify: Classifier = activity, facts: Callable[[], link.Message] = dict) -> None:
    """`facts` gives the fields that the adapter knows better."""
    link.on_ask("stacks", lambda _: _answer(classify) | facts())
    link.on_ask("allow_reader", _allow_reader)


def _answer(classify: Classifier) -> link.Message:
    main = threading.main_thread()
    # `threading.enumerate` takes a lock that a stuck thread may hold.
    started = dict(vars(threading)["_active"])
    threads = []
    own_frames: list[Frame] = []
    with current_frames() as tops:
        stepping = loop.thread if loop.thread in tops else main.ident
        for ident in sorted(tops, key=lambda ident: ident != stepping)[:MAX_THREADS]:
            thread = started.get(ident)
            if thread is not None and type(thread).__name__ == "_DummyThread":
                thread = None
            if ident in link.threads or (thread is not None and thread.name.startswith("sliceprof")):
                continue
            frames = walk(tops[ident])
            own_frames = frames if ident == stepping else own_frames
            threads.append(
                {
                    "name": thread and thread.name,
                    "id": thread and thread.native_id,
                    "is_stepping": ident == stepping,
                    "activity": classify(tops[ident], frames).replace("native", "unknown"),
                    "frames": _encode(frames),
                    "omitted_frames": max(len(frames) - MAX_FRAMES, 0),
                }
            )
    backend = getattr(sys.modules.get(BRIDGE), "_default_backend", None)
    raised, completions = exits.last_exception(), looks.looker and looks.looker.completions
    return {
        "threads": threads,
        "platform": getattr(backend, "platform", None),
        "unfinished_runs": completions and completions.unfinished,
        "running": _running(own_frames),
        "failure": raised and {"is_from_jax": raised.is_from_framework, "frames": _encode(raised.frames)},
    }


def _running(frames: Sequence[Frame]) -> link.Message | None:
    """What the rank's devices are at, if that is certain."""
    completions = looks.looker and looks.looker.completions
    if not completions or completions.unseen_steps or completions.is_blind:
        return None
    if run := completions.running:
        return {"is_main": run.is_main, "main_runs": run.main_runs}
    # Nothing is queued. If it waits all the same, outside its loop's functions, that is for something else.
    is_elsewhere = any(not frame.is_jax and frame[:2] not in loop.functions for frame in frames)
    return {"is_main": False, "main_runs": loop.main_runs} if is_elsewhere else None


def _encode(frames: Sequence[Frame]) -> list[dict[str, Any]]:
    if len(frames) > MAX_FRAMES:
        frames = [*frames[: MAX_FRAMES // 2], *frames[-MAX_FRAMES // 2 :]]
    return [frame._asdict() for frame in frames]


def _allow_reader(request: link.Message) -> None:
    """Yama lets only ancestors read a process, and whom it names. The agent is no ancestor."""
    with contextlib.suppress(OSError), open("/proc/sys/kernel/yama/ptrace_scope") as scope:
        if scope.read().strip() == "1":
            import ctypes

            ctypes.CDLL(None).prctl(PR_SET_PTRACER, *map(ctypes.c_ulong, (request["pid"], 0, 0, 0)))
