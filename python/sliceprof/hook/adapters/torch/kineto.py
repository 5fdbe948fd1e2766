"""Takes the agent's orders for a trace, and carries them out between steps.

PyTorch's profiler must begin and end on one thread, and sees only that thread's work. So the hook's thread
only notes an order, and the thread that steps does the rest. agent/src/backend/kineto is the other end.
"""

import atexit
import ctypes
import os
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any

from ... import link
from ... import window as sampling
from ...faults import is_ours, shielded
from ...frames import walk
from .. import torch_profilers
from .devices import Devices
from .session import MAX_GROWTH_BYTES, Sample, Session

FAILURE = "cannot record a trace"
# The agent repeats its order ten times a second.
ORDER_SECS = 10.0
HANDOVER_SECS, POLL_SECS = 5.0, 0.01
TOO_LARGE = (
    f"the process grew by {MAX_GROWTH_BYTES >> 20} MiB, and the trace's export takes several times that"
)
# Within any other code of PyTorch's, its thread's state may be about to be replaced.
_PLAIN = ("/nn/modules/", "/nn/functional.py", "/nn/parallel/", "/utils/", "/multiprocessing/", "/elastic/")


class Interruption:
    """Python calls `__bool__` on the main thread, once this is given to `Py_AddPendingCall`.

    A callback of ctypes would swallow the exception of a signal handler. This passes it on.
    """

    def __init__(self, function: Callable[[FrameType | None], None]) -> None:
        self._function, self._is_pending = shielded(function, FAILURE), False

    def request(self) -> None:
        if not self._is_pending:
            self._is_pending = True
            signature = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.py_object)
            is_true = ctypes.cast(ctypes.pythonapi.PyObject_IsTrue, ctypes.c_void_p)
            if signature(("Py_AddPendingCall", ctypes.pythonapi))(is_true, self):
                self._is_pending = False

    def __bool__(self) -> bool:
        self._is_pending = False
        self._function(sys._getframe().f_back)
        return False


class Kineto:
    def __init__(self, torch: Any, devices: Devices) -> None:
        self._torch, self._devices = torch, devices
        self._order: link.Message | None = None
        self._session: Session | None = None
        # Of the last order that was taken up, so that none is twice.
        self._folder = ""
        self._interruption = Interruption(self._interrupt)

    def install(self) -> None:
        link.on_ask("kineto", self._answer)
        link.on_tick("kineto", self._watch)
        link.on_tick("window", sampling.Recorder(self._sample, self.is_recording).tick)
        torch_profilers.on_claim.append(self._give_way)
        atexit.register(shielded(lambda: self._end_here("the job is exiting"), FAILURE))
        os.register_at_fork(after_in_child=self._leave_to_parent)

    def is_recording(self) -> bool:
        session = self._session
        return session is not None and session.state == "recording"

    def between_steps(self, step: int) -> None:
        """`step` is about to begin."""
        order, session = self._order, self._session
        if order is None:
            return
        first, last = (step if order[edge] is None else order[edge] for edge in ("first", "last"))
        is_over = order["is_over"] or step > last or self._is_forgotten(order)
        if session is not None:
            if session.thread != threading.get_ident():
                return
            if is_over or session.folder != order["folder"]:
                return self._end(session, None, is_mid_step=False)
            if torch_profilers.is_taken or session.has_grown():
                cause = "the job began a trace of its own" if torch_profilers.is_taken else TOO_LARGE
                return self._end(session, cause, is_mid_step=False)
        elif is_over:
            self._folder = order["folder"]
        # The profiler gets one step to warm up.
        elif order["folder"] != self._folder and step >= first - 1:
            self._session = session = Session(self._torch, order, self._devices.accelerator())
            self._folder = session.folder
            # Only now, so that a claim from another thread sees the session, or else is seen here.
            if torch_profilers.is_taken or not session.prepare():
                self._session = session = None
        if session is not None and step >= first and not session.begin_step(step):
            self._end(session, None, is_mid_step=True)

    def _answer(self, request: link.Message) -> str:
        order, session = request["order"], self._session
        if order is not None:
            self._order = order | {"heard": time.monotonic()}
        if session is not None:
            return session.state
        if torch_profilers.is_taken:
            return "taken"
        return "free" if order is None or order["is_over"] or order["folder"] == self._folder else "waiting"

    def _is_forgotten(self, order: link.Message) -> bool:
        return bool(time.monotonic() - order["heard"] > ORDER_SECS)

    def _sample(self, name: str, **args: int) -> Any:
        session = self._session
        return Sample(session.samples if session else [], name, args)

    def _end(self, session: Session, cause: str | None, is_mid_step: bool) -> None:
        try:
            session.end(cause, is_mid_step)
        finally:
            self._session = None

    def _end_here(self, cause: str) -> None:
        session = self._session
        if session is not None and session.thread == threading.get_ident() and session.state != "exporting":
            self._end(session, cause, is_mid_step=True)

    def _give_way(self) -> bool:
        """Another thread can only wait for the one that steps, which may be waiting for it in turn."""
        self._end_here("the job began a trace of its own")
        deadline = time.monotonic() + HANDOVER_SECS
        while (session := self._session) and (session.state == "exporting" or time.monotonic() < deadline):
            time.sleep(POLL_SECS)
        return self._session is None

    def _watch(self) -> None:
        """A window must end even if steps have, as in a long evaluation."""
        session = self._session
        if session is not None and session.thread == threading.main_thread().ident and self._why_interrupt():
            self._interruption.request()

    def _why_interrupt(self) -> str | None:
        order, session = self._order, self._session
        if order is None or session is None or session.state == "exporting" or not self._devices.is_overdue():
            return None
        if torch_profilers.is_taken:
            return "the job began a trace of its own"
        if order["is_overdue"] or self._is_forgotten(order):
            return "its last step did not end"
        return TOO_LARGE if session.has_grown() else None

    def _interrupt(self, frame: FrameType | None) -> None:
        """On the main thread, between any two of its instructions. `frame` is the one that it was in."""
        is_plain = all(any(part in it.file for part in _PLAIN) for it in walk(frame) if it.is_torch)
        while frame is not None and not is_ours(frame):
            frame = frame.f_back
        if (
            is_plain
            and frame is None
            and not self._devices.is_capturing()
            and (cause := self._why_interrupt())
        ):
            self._end_here(cause)

    def _leave_to_parent(self) -> None:
        """A loader's worker inherits the session, and would fill its memory with events that nobody takes."""
        if self._session is not None:
            self._torch.autograd._enable_record_function(False)
        self._order = self._session = None
