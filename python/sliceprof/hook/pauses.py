"""Finds where the loop was in a pause that ends before any capture could open.

While the thread that steps is overdue, each tick samples it into a ring. When it goes on, the time that it
did not spend waiting on JAX is reported. A long wait for its devices is reported as such, and blames nobody.
"""

from __future__ import annotations

import collections
import gc
import threading
import time
from time import monotonic_ns
from typing import NamedTuple

from . import link
from .activity import activity
from .frames import current_frames, place, walk
from .steps import loop

MIN_PAUSE_NS = 300_000_000
OVERDUE_STEPS = 1.5
MIN_WAIT_NS, MIN_WAIT_STEPS = 2_000_000_000, 5
RING_SAMPLES = 64
FROZEN = "the process did not run: it was stopped, or had no CPU"


class Sample(NamedTuple):
    place: str
    is_own: bool
    """The thread was not waiting on JAX."""
    time_ns: int
    cpu_ns: int


class Collections:
    """Adds up garbage collections. They keep the GIL, so no sample can see one."""

    def __init__(self) -> None:
        self._began_ns = self._total_ns = 0
        # The loop's last activity before a collection, and the total at that time.
        self._mark = (0, 0)

    def on_phase(self, phase: str, _: object) -> None:
        if phase == "start":
            self._began_ns = monotonic_ns()
            if self._mark[0] != loop.active_ns:
                self._mark = (loop.active_ns, self._total_ns)
        elif self._began_ns:
            self._total_ns, self._began_ns = self._total_ns + monotonic_ns() - self._began_ns, 0

    def total_at(self, active_ns: int) -> int:
        """The hook's thread may see that activity only after a later collection has given up the GIL."""
        began, total, (marked_ns, marked_total) = self._began_ns, self._total_ns, self._mark
        if marked_ns == active_ns:
            return marked_total
        return total + monotonic_ns() - began if began else total


class Gap:
    """The time since the loop's last step or dispatch."""

    def __init__(self, began_ns: int, collected_ns: int) -> None:
        self.began_ns, self.collected_ns = began_ns, collected_ns
        self.own_ns = 0
        # Before this, the time is accounted for.
        self.open_from_ns = began_ns
        # The longest that runs were queued and none ended.
        self.waited_ns = 0
        self.last: Sample | None = None
        # Since that sample.
        self.frozen_ns = 0
        self.ring: collections.deque[tuple[str, int]] = collections.deque(maxlen=RING_SAMPLES)

    def add(self, sample: Sample, step_ns: int) -> None:
        last, self.last, self.frozen_ns = self.last, sample, 0
        if not sample.is_own:
            return
        if last is None:
            # Up to a step of the time before was the loop's usual work or wait.
            own_ns = max(sample.time_ns - self.open_from_ns - step_ns, 0)
        elif last.is_own:
            own_ns = sample.time_ns - last.time_ns
        else:
            # The wait may have ended just now, however late this sample is. Only work is sure to be no wait.
            own_ns = max(sample.cpu_ns - last.cpu_ns, 0)
        self.own_ns += own_ns
        self.ring.append((sample.place, own_ns))

    def pause(self, ended_ns: int, collected_ns: int, least_ns: int) -> link.Message | None:
        # The hook's thread may get the GIL only after the loop has gone on.
        collected_ns -= self.collected_ns
        tail_ns = ended_ns - self.last.time_ns if self.last and self.last.is_own else 0
        own_ns = self.own_ns + min(max(tail_ns, 0), int(link.TICK_SECS * 1e9) + self.frozen_ns)
        duration_ns = min(max(own_ns, collected_ns), ended_ns - self.began_ns)
        if duration_ns < least_ns:
            return None
        weights = collections.Counter[str]()
        for where, weight in self.ring:
            weights[where] += weight
        where = weights.most_common(1)[0][0] if weights else ""
        if collected_ns * 2 > duration_ns:
            where = f"garbage collection in {where}" if where else "garbage collection"
        return _notice(ended_ns, duration_ns, where)

    def wait(self, ended_ns: int, least_ns: int) -> link.Message | None:
        if self.last is None or self.waited_ns < least_ns:
            return None
        return _notice(ended_ns, self.waited_ns, self.last.place) | {"is_wait": True}


def _notice(ended_ns: int, duration_ns: int, where: str) -> link.Message:
    return {"age_ns": max(monotonic_ns() - ended_ns, 0), "duration_ns": duration_ns, "place": where}


class Pauses:
    def __init__(self) -> None:
        self.collections = Collections()
        self._gap = Gap(loop.active_ns, 0)

    def tick(self) -> link.Message | None:
        active_ns, step_ns, gap = loop.active_ns, loop.step_time_ns, self._gap
        # In a pause of the rank's own, being frozen only makes that longer.
        if (frozen_ns := link.take_frozen_ns()) and not (gap.last and gap.last.is_own):
            self._gap = Gap(active_ns, self.collections.total_at(active_ns))
            self._gap.open_from_ns = now = monotonic_ns()
            return _notice(now, frozen_ns, FROZEN) if step_ns and frozen_ns >= step_ns else None
        gap.frozen_ns += frozen_ns
        if active_ns != gap.began_ns:
            self._gap = Gap(active_ns, self.collections.total_at(active_ns))
            if step_ns is None:
                return None
            own = gap.pause(active_ns, self._gap.collected_ns, max(MIN_PAUSE_NS, step_ns))
            return own or gap.wait(
                active_ns, max(MIN_WAIT_NS, MIN_WAIT_STEPS * step_ns, 2 * loop.usual_idle_ns)
            )
        is_overdue = step_ns and monotonic_ns() - active_ns > max(MIN_PAUSE_NS, OVERDUE_STEPS * step_ns)
        if step_ns and is_overdue and (sample := _sample()) and loop.active_ns == active_ns:
            gap.add(sample, step_ns)
            if loop.queued:
                gap.waited_ns = max(gap.waited_ns, loop.idle_ns(sample.time_ns))
        return None


def _sample() -> Sample | None:
    ident = loop.thread or 0
    with current_frames() as tops:
        if ident not in tops:
            return None
        frames = walk(tops[ident])
        doing = activity(tops[ident], frames)
        # A thread that feeds the loop may be the one that waits.
        if doing == "waiting_on_thread" and any(
            activity(top, walk(top)) == "waiting_on_jax"
            for other, top in tops.items()
            if other not in (ident, threading.get_ident())
        ):
            doing = "waiting_on_jax"
    where = f"compiling in {place(frames)}" if doing == "compiling" else place(frames)
    is_own = doing not in ("waiting_on_jax", "exiting") and (doing != "unknown" or _is_running(ident))
    return Sample(where, is_own, monotonic_ns(), _cpu_ns(ident))


def _native_id(ident: int) -> int:
    return getattr(vars(threading)["_active"].get(ident), "native_id", None) or 0


def _cpu_ns(ident: int) -> int:
    """By Linux's id for a thread's clock. `pthread_getcpuclockid` can crash on a thread that has ended."""
    try:
        return time.clock_gettime_ns(~_native_id(ident) << 3 | 6)
    except OSError:
        return 0


def _is_running(ident: int) -> bool:
    try:
        with open(f"/proc/self/task/{_native_id(ident)}/stat", "rb") as stat:
            return stat.read().rpartition(b") ")[2].startswith(b"R")
    except OSError:
        return False


def install() -> None:
    pauses = Pauses()
    gc.callbacks.append(pauses.collections.on_phase)
    link.on_tick("pause", pauses.tick)
