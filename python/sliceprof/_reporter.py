"""Tells the agent of the job's steps, from a thread of its own."""

import collections
import contextlib
import operator
import sys
import threading
import time
from typing import SupportsIndex

from sliceprof import _immunity, _jax
from sliceprof._agent import Agent, Error, log
from sliceprof._options import SlowSteps

# The loop never wakes the thread: that would cost it a system call.
POLL_SECS = 0.025
RETRY_SECS = 1.0
MAX_BACKLOG = 1024


class StepReporter:
    """Reports steps, for step schedules and for `slow_steps`. With no agent it only warns, once."""

    def __init__(self, slow_steps: SlowSteps | None = None) -> None:
        self._rule = slow_steps._json() if slow_steps else None
        self._begun: collections.deque[tuple[SupportsIndex, int]] = collections.deque(maxlen=MAX_BACKLOG)
        self._closed = threading.Event()
        self._previous: tuple[int, int] | None = None
        self._traced_at = 0
        self._has_warned = False
        _immunity.ensure()
        try:
            agent = Agent()
        except Error as error:
            log.warning("steps are not reported: %s", error)
        else:
            threading.Thread(target=self._run, args=[agent], name="sliceprof-steps", daemon=True).start()

    def step(self, number: SupportsIndex) -> None:
        """Call as step `number` begins. It never blocks and never raises."""
        self._begun.append((number, time.monotonic_ns()))

    def close(self) -> None:
        """Ends the reporting thread. A job that is exiting need not."""
        self._closed.set()

    def _run(self, agent: Agent) -> None:
        with contextlib.closing(agent):
            while not self._closed.wait(POLL_SECS):
                try:
                    pause_secs = self._report(agent)
                except Exception as error:
                    if not self._has_warned:
                        log.warning("steps are not reported, and will be again when this passes: %s", error)
                    self._has_warned, pause_secs = True, RETRY_SECS
                if pause_secs:
                    agent.close()
                    self._closed.wait(pause_secs)
                    self._forget_backlog()

    def _report(self, agent: Agent) -> float:
        if _jax.is_tracing():
            self._traced_at = time.monotonic_ns()
        steps = [self._timed(*self._begun.popleft()) for _ in range(len(self._begun))]
        if not steps:
            return 0
        report = {"steps": steps, "slow_steps": self._rule, "platform": _platform()}
        reply = agent.call("POST", "/v1/steps", report)
        self._has_warned = False
        for note in reply["notes"]:
            log.warning("%s", note)
        return float(reply["pause_ms"]) / 1000

    def _timed(self, step: SupportsIndex, began: int) -> tuple[int, int | None]:
        """The step's number and the time of the one before it. A job may report only every so many."""
        number = operator.index(step)
        previous, self._previous = self._previous, (number, began)
        if previous is None or previous[0] >= number or previous[1] <= self._traced_at:
            return number, None
        return number, (began - previous[1]) // (number - previous[0])

    def _forget_backlog(self) -> None:
        """A slowdown that has passed is not worth a capture, and one that has not will show again."""
        for _ in range(len(self._begun) - 1):
            self._begun.popleft()
        self._previous = None


def _platform() -> str:
    """That of JAX's devices, without starting its backend."""
    backend = getattr(sys.modules.get("jax._src.xla_bridge"), "_default_backend", None)
    return str(getattr(backend, "platform", ""))
