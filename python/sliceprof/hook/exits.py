"""Tells the agent how the program ends. A process that goes without a word was killed, or crashed."""

from __future__ import annotations

import atexit
import dis
import sys
import threading
from types import FrameType, TracebackType
from typing import Any, NamedTuple

from . import link, looks
from .activity import FRAMEWORK, at_instruction
from .faults import Suppress, is_ours, shielded
from .frames import Frame, place
from .steps import loop
from .wrappers import os_exit, sys_exit

FAILURE = "cannot report the job's end"
# As shells report an end by SIGINT and by SIGTERM.
STATUSES_OF_A_STOP = (130, 143)
LEAVE_TIMEOUT_SECS = 3.0

# The kinds are those of `EndKind` in crates/core/src/ledger/report.rs.
End = tuple[str, str]
FINISHED: End = ("finished", "came to its end")

_requested: End = FINISHED
# The main thread's outermost frame. Once it has ended, it shows whether it returned.
_program: list[FrameType] = []
_is_installed = _has_told = _was_told_to_end = False


class Raised(NamedTuple):
    frames: list[Frame]
    is_from_framework: bool
    is_timeout: bool = False


def install() -> None:
    global _is_installed
    if _is_installed:
        return
    _is_installed = True
    if threading.get_ident() == threading.main_thread().ident:
        frame = sys._getframe()
        while frame.f_back is not None:
            frame = frame.f_back
        _program.append(frame)
        del frame
    sys_exit.before = shielded(_note_request, FAILURE)
    os_exit.before = shielded(_exit_at_once, FAILURE)
    # Handlers run last to first, so this precedes JAX's own, which waits for the other ranks.
    atexit.register(shielded(_at_exit, FAILURE))
    link.on_tick("exit", _check_main_thread)


def note_preemption() -> None:
    """The job has learnt that it must end, so an orderly end is a stop."""
    global _was_told_to_end
    _was_told_to_end = True


def last_exception() -> Raised | None:
    """Where the last uncaught exception came from."""
    return _origin(getattr(sys, "last_value", None), getattr(sys, "last_traceback", None))


def _origin(error: BaseException | None, entry: TracebackType | None) -> Raised | None:
    entries = []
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
    if "torch" in FRAMEWORK:
        return Raised(frames, *_of_collective(error))
    # JAX hides its own frames from a traceback, and reports some failed collectives as a ValueError.
    is_from_jax = (
        frames[0].is_jax
        or type(error).__module__.startswith("jax")
        or at_instruction(entries[-1].tb_frame, entries[-1].tb_lasti) == "waiting_on_jax"
    )
    return Raised(frames, is_from_jax)


def leave() -> None:
    """Waits while the agent writes the job's summary and record: Slurm and containers end it with the job."""
    if _has_told and link.is_connected():
        with Suppress(OSError), link.connect({"notice": "leaving"}) as agent:
            agent.settimeout(LEAVE_TIMEOUT_SECS)
            agent.recv(1)


def _exit_at_once(*args: Any, **kwargs: Any) -> None:
    _tell(_of_request(_of_status(*args, *kwargs.values())))
    leave()


def _of_collective(error: BaseException | None) -> tuple[bool, bool]:
    """Whether PyTorch failed to reach a peer, and by a timeout. Gloo's errors have no class of their own."""
    args = BaseException.args.__get__(error) if issubclass(type(error), RuntimeError) else ()  # type: ignore[attr-defined]
    text = args[0].lower() if args and type(args[0]) is str else ""
    is_gloos = "gloo/transport/" in text or "caused pair closure" in text
    is_lost = is_gloos or type(error).__module__ == "torch.distributed"
    return is_lost, is_lost and ("timed out" in text or "timeout" in text)


def _of_exception(error: BaseException, raised: Raised | None) -> End:
    what = f"raised {type(error).__name__}" + (f" in {place(raised.frames)}" if raised else "")
    if raised and raised.is_from_framework:
        return "timed_out" if raised.is_timeout else "aborted", what
    return "failed", what


def _note_request(*args: Any, **_: Any) -> None:
    """`torch.multiprocessing.spawn` catches a rank's exception and exits, and then `multiprocessing` does."""
    global _requested
    if threading.get_ident() == threading.main_thread().ident:
        _requested = _of_request(_of_status(*args))


def _of_request(end: End) -> End:
    _, error, entry = sys.exc_info()
    if end[0] != "failed":
        return end
    if (
        error is not None
        and entry
        and entry.tb_frame.f_code.co_filename.endswith("/torch/multiprocessing/spawn.py")
    ):
        return _of_exception(error, _origin(error, entry))
    return _requested if _requested[1].startswith("raised") else end


def _check_main_thread() -> None:
    """Other threads, and the job's own exit handlers, may take long after the program's last line."""
    # `is_alive` would take a lock that the main thread, as it ends, asserts to be free.
    if loop.thread == threading.main_thread().ident and vars(threading).get("_SHUTTING_DOWN"):
        _at_exit()


def _at_exit() -> None:
    has_returned = any(
        dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN") for frame in _program
    )
    _program.clear()
    error = getattr(sys, "last_value", None)
    if has_returned or error is None:
        # A `raise SystemExit` shows only in the exit status, which the agent reads.
        _tell(FINISHED if has_returned else _requested)
    elif type(error) is KeyboardInterrupt:
        _tell(("stopped", "was interrupted"))
    else:
        _tell(_of_exception(error, last_exception()))


def _of_status(status: Any = None, *_: object) -> End:
    number = 0 if status is None else int.__int__(status) if issubclass(type(status), int) else 1
    kind = "stopped" if number in STATUSES_OF_A_STOP else "failed"
    return (kind, f"exited with status {number}") if number else FINISHED


def _tell(end: End) -> None:
    global _has_told
    if not _has_told:
        _has_told = True
        if looks.looker:
            looks.looker.stop()
        kind, what = ("preempted", "ended at a preemption") if _was_told_to_end and end is FINISHED else end
        link.notify("exit", {"kind": kind, "what": what})
