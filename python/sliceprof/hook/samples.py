"""Samples of the stepping thread's stack, as nested events: one for each stay of a frame at a line."""

import os
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any

from .feeders import Feeders
from .frames import Frame, current_frames, installed_job, walk
from .link import context_switches
from .steps import loop

MAX_DEPTH, MAX_WALK = 12, 512
# An event that has not ended when the window closes is lost, so all of them are begun anew this often.
RENEW_NS = 100_000_000
LATE_NS = 30_000_000
HOOK = os.path.dirname(__file__) + os.sep
# A frame of these says how the job waits, and not for what.
PLUMBING = {"jax", "numpy", "absl", "torch", "torch_xla"}


class Files(dict[str, str]):
    """How a file is shown: the job's own by name, a library's with its package, plumbing not at all."""

    def __init__(self) -> None:
        with current_frames() as frames:
            # That one leads to this call's variables, which would make a cycle.
            frames.pop(threading.get_ident(), None)
            self._job = installed_job(walk(frames.get(threading.main_thread().ident or 0)))

    def __missing__(self, path: str) -> str:
        frame, shown = Frame("", path, 0), os.path.basename(path)
        if (
            path.startswith(HOOK)
            or frame.is_jax
            or frame.is_torch
            or frame.is_standard
            or frame.package in PLUMBING
        ):
            shown = ""
        elif frame.package not in ("", self._job):
            shown = f"{frame.package}/{shown}"
        self[path] = shown
        return shown


class Sampler:
    def __init__(self, begin: Callable[..., Any], feeders: Feeders) -> None:
        self._begin, self._feeders, self._files = begin, feeders, Files()
        self._open: list[tuple[str, Any]] = []
        self._sampled_ns = self._renewed_ns = time.monotonic_ns()
        self._switches = context_switches()
        self._glimpse: tuple[int, list[str]] = (0, [])

    def glimpse(self) -> None:
        """For the hook's other thread. If that gets the GIL first, the job may run on before the sample."""
        now = time.monotonic_ns()
        if now - self._sampled_ns > LATE_NS:
            self._glimpse = (now, self._look())

    def sample(self) -> None:
        now, (glimpsed_ns, names) = time.monotonic_ns(), self._glimpse
        if glimpsed_ns <= self._sampled_ns or now - glimpsed_ns > LATE_NS:
            names = self._look()
        gap, self._sampled_ns = now - self._sampled_ns, now
        before, self._switches = self._switches, context_switches()
        if gap > LATE_NS and self._switches - before >= max(4, gap / 1e9 / sys.getswitchinterval() / 4):
            names = [*names, "a call that keeps the GIL"]
        self._show(names, now, gap)

    def _show(self, names: list[str], now: int, gap: int) -> None:
        # A call that keeps the GIL is seen only as it returns, and an event cannot begin in the past. So the
        # events say by how much their edge is late.
        is_late = gap > LATE_NS
        kept = 0
        if now - self._renewed_ns >= RENEW_NS:
            self._renewed_ns = now
        else:
            while kept < min(len(names), len(self._open)) and names[kept] == self._open[kept][0]:
                kept += 1
        while len(self._open) > kept:
            _, event = self._open.pop()
            if is_late:
                event.set_metadata(ended_late_ns=gap)
            event.__exit__(None, None, None)
        for name in names[kept:]:
            event = self._begin(name, began_late_ns=gap) if is_late else self._begin(name)
            self._open.append((name, event))

    def _look(self) -> list[str]:
        """No frame outlives this call: it would keep the job's arrays alive."""
        with current_frames() as frames:
            # That one leads to this call's variables, which would make a cycle.
            frames.pop(threading.get_ident(), None)
            top = frames.get(loop.thread or threading.main_thread().ident or 0)
            if top is None:
                return []
            names, feeder = self._sites(top), self._sites(self._feeders.find(top, frames))
        own = [site for site in feeder if "/" not in site]
        return names + [f"waiting for {site}" for site in (own or feeder)[-1:]]

    def _sites(self, frame: FrameType | None) -> list[str]:
        """Outermost first. Of a library's frames in a row, only the innermost."""
        sites, last_package = [], ""
        for _ in range(MAX_WALK):
            if frame is None:
                break
            code = frame.f_code
            if file := self._files[code.co_filename]:
                package = file.rpartition("/")[0]
                if not package or package != last_package:
                    sites.append(f"{code.co_name} ({file}:{frame.f_lineno or code.co_firstlineno})")
                last_package = package
            frame = frame.f_back
        sites.reverse()
        del sites[MAX_DEPTH - 1 : -1]
        return sites
