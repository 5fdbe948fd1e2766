"""Looks at the process at each tick, and says whose time it is: the devices', or the host's and where.

crates/core/src/ledger/meter.rs adds the looks up. Every decision is made there.
"""

from __future__ import annotations

import gc
import threading
from time import monotonic_ns

from . import link
from .adapter import Adapter, Doing
from .causes import cause_of
from .completions import Completions
from .frames import Frame, current_frames, place, walk
from .steps import loop

# Looks go to the agent in batches, since a message costs more than a look.
LOOKS_PER_NOTICE = 3
# The place of a shorter wait for the devices is of no interest, and a stack costs more than all else here.
LONG_WAIT_NS = 1_000_000_000
MEMORY_EVERY_NS = 5_000_000_000
FROZEN = "the process did not run: it was stopped, or had no CPU"


class Collections:
    """Adds up garbage collections. They keep the GIL, so no look can see one."""

    def __init__(self) -> None:
        self._began_ns = self._total_ns = 0

    def on_phase(self, phase: str, _: object) -> None:
        now = monotonic_ns()
        if phase != "start" and self._began_ns:
            self._total_ns += now - self._began_ns
        self._began_ns = now if phase == "start" else 0

    def take(self, now: int) -> int:
        """The hook's thread may get the GIL before the job's has said that a collection is over."""
        if began_ns := self._began_ns:
            self._total_ns, self._began_ns = self._total_ns + max(now - began_ns, 0), now
        total_ns, self._total_ns = self._total_ns, 0
        return total_ns


class Looker:
    def __init__(self, adapter: Adapter) -> None:
        self.completions, self.collections = Completions(loop, adapter.has_ended), Collections()
        self._adapter, self._looking, self._has_stopped = adapter, threading.Lock(), False
        self._last: link.Message = {"at_ns": monotonic_ns(), "active_ns": loop.active_ns}
        self._unsent = [self._last]
        self._memory_ns = 0

    def tick(self) -> link.Message | None:
        with self._looking:
            if not self._has_stopped:
                self._look()
            return self._take() if len(self._unsent) >= LOOKS_PER_NOTICE else None

    def stop(self) -> None:
        """A daemon thread that is inside the framework when the interpreter ends aborts the process."""
        self._has_stopped = True
        # A forked child has no such thread, and may have the lock as that thread held it.
        if link.is_connected() and self._looking.acquire(timeout=link.EXIT_TIMEOUT_SECS):
            try:
                self._look()
                link.notify("looks", self._take())
            finally:
                self._looking.release()

    def _take(self) -> link.Message:
        looks, self._unsent = self._unsent, []
        return {"looks": looks}

    def _look(self) -> None:
        now, completions = monotonic_ns(), self.completions
        started, span_ns = completions.look(now), now - self._last["at_ns"]
        active_ns = max(loop.active_ns, completions.ended_ns)
        look: link.Message = {"at_ns": now, "active_ns": active_ns, "source": loop.source, "step": loop.step}
        look |= {"first_step": loop.first_step, "unseen_steps": completions.unseen_steps}
        if started and started[0] == look["source"]:
            look["started"] = started[1:]
        if self._adapter.is_recording():
            look["is_traced"] = True
        if now - self._memory_ns > MEMORY_EVERY_NS:
            self._memory_ns, memory = now, self._adapter.device_memory()
            look["device_memory"] = memory and {"used": memory[0], "free": memory[1]}

        if run := completions.running:
            if run.program:
                run.program.device_ns += span_ns
                is_aside = not run.is_main or loop.marks_training
                look["cause"] = "evaluation" if run.program.is_evaluation and is_aside else "training"
            if completions.are_hidden or now - active_ns > LONG_WAIT_NS:
                doing, frames = self._sample()
                look["place"] = place(frames)
                if completions.are_hidden and doing in ("computing", "waiting"):
                    completions.waited_ns = now
        else:
            look |= _owner(self._adapter, *self._sample())
        self._add_interruption(now, span_ns, look.get("place"))
        self._unsent.append(look)
        self._last = look

    def _add_interruption(self, now: int, span_ns: int, where: str | None) -> None:
        """It came before whatever the loop has done since, even if the job's thread ran first after it."""
        frozen_ns, collected_ns = link.take_frozen_ns(), self.collections.take(now)
        if frozen_ns:
            found = {"cause": "stalled", "place": FROZEN}
        elif collected_ns * 2 > span_ns and not self.completions.running:
            found = {
                "cause": "host",
                "place": f"garbage collection in {where}" if where else "garbage collection",
            }
        else:
            return
        at_ns = self._last["at_ns"] + min(frozen_ns or collected_ns, span_ns)
        self._unsent.append(self._last | found | {"at_ns": at_ns, "is_own": True, "started": None})

    def _sample(self) -> tuple[Doing, list[Frame]]:
        with current_frames() as tops:
            top = tops.get(loop.thread or 0) or tops.get(threading.main_thread().ident or 0)
            # Our own frame leads to these variables, which would make a cycle.
            tops.clear()
            frames = walk(top)
            return self._adapter.doing(top, frames) if top and frames else "computing", frames


def _owner(adapter: Adapter, doing: Doing, frames: list[Frame]) -> link.Message:
    if doing == "compiling":
        return {"cause": "compilation", "is_own": True, "place": f"compiling in {place(frames)}"}
    cause = cause_of(adapter.outside_model(frames), loop.functions)
    if doing == "computing" and cause in ("host", "input"):
        cause = "training"
    return {"cause": cause, "is_own": doing == "own", "place": place(frames)}


looker: Looker | None = None


def install(adapter: Adapter) -> Looker:
    global looker
    looker = Looker(adapter)
    gc.callbacks.append(looker.collections.on_phase)
    link.on_tick("looks", looker.tick)
    return looker
