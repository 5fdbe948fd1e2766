"""Answers the agent's request for every thread's stack. It gives no variable and no exception's message."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

from . import BRIDGE, link
from .activity import Activity, activity, at_instruction
from .faults import is_ours
from .frames import Frame, current_frames, walk
from .steps import loop

# The agent keeps fewer of both.
MAX_THREADS = 512
MAX_FRAMES = 400
PR_SET_PTRACER = 0x59616D61

Classifier = Callable[[FrameType, Sequence[Frame]], Activity]


def install(classify: Classifier = activity) -> None:
    link.on_ask("stacks", lambda _: _answer(classify))
    link.on_ask("allow_reader", _allow_reader)


def _answer(classify: Classifier) -> link.Message:
    main = threading.main_thread()
    # `threading.enumerate` takes a lock that a stuck thread may hold.
    started = dict(vars(threading)["_active"])
    threads = []
    with current_frames() as tops:
        stepping = loop.thread if loop.thread in tops else main.ident
        for ident in sorted(tops, key=lambda ident: ident != stepping)[:MAX_THREADS]:
            thread = started.get(ident)
            if thread is not None and type(thread).__name__ == "_DummyThread":
                thread = None
            if ident in link.threads or (thread is not None and thread.name.startswith("sliceprof")):
                continue
            frames = walk(tops[ident])
            threads.append(
                {
                    "name": thread and thread.name,
                    "id": thread and thread.native_id,
                    "is_stepping": ident == stepping,
                    "activity": classify(tops[ident], frames),
                    "frames": _encode(frames),
                    "omitted_frames": max(len(frames) - MAX_FRAMES, 0),
                }
            )
    backend = getattr(sys.modules.get(BRIDGE), "_default_backend", None)
    return {
        "threads": threads,
        "platform": getattr(backend, "platform", None),
        "unfinished_runs": loop.queued,
        "failure": _last_exception(),
    }


def _encode(frames: Sequence[Frame]) -> list[dict[str, Any]]:
    if len(frames) > MAX_FRAMES:
        frames = [*frames[: MAX_FRAMES // 2], *frames[-MAX_FRAMES // 2 :]]
    return [frame._asdict() for frame in frames]


def _last_exception() -> link.Message | None:
    """Where the last uncaught exception came from. The agent knows whether it ended the program."""
    entry, entries = getattr(sys, "last_traceback", None), []
    while entry is not None:
        if not is_ours(entry.tb_frame):
            entries.append(entry)
        entry = entry.tb_next
    if not entries:
        return None
    frames = [
        Frame(entry.tb_frame.f_code.co_name, entry.tb_frame.f_code.co_filename, entry.tb_lineno or 0)
        for entry in reversed(entries)
    ]
    # JAX hides its own frames from a traceback, and reports some failed collectives as a ValueError.
    is_from_jax = (
        frames[0].is_jax
        or type(sys.last_value).__module__.startswith("jax")
        or at_instruction(entries[-1].tb_frame, entries[-1].tb_lasti) == "waiting_on_jax"
    )
    return {"is_from_jax": is_from_jax, "frames": _encode(frames)}


def _allow_reader(request: link.Message) -> None:
    """Yama lets only ancestors read a process, and whom it names. The agent is no ancestor."""
    with contextlib.suppress(OSError), open("/proc/sys/kernel/yama/ptrace_scope") as scope:
        if scope.read().strip() == "1":
            import ctypes

            ctypes.CDLL(None).prctl(PR_SET_PTRACER, *map(ctypes.c_ulong, (request["pid"], 0, 0, 0)))
