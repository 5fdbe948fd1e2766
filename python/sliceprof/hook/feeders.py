"""Finds the thread that another one waits for, where the standard library leaves no doubt which it is."""

import contextlib
import queue
import sys
import threading
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

from .frames import variables

MAX_QUEUES = 256


class Feeders:
    def __init__(self) -> None:
        # The thread that last put an item, by the id of the queue.
        self.putters: dict[int, int] = {}
        self._get = _code("queue", "Queue", "get")
        self._result = _code("concurrent.futures._base", "Future", "result")
        self._work = _code("concurrent.futures.thread", "_WorkItem", "run")

    def find(self, top: FrameType, frames: dict[int, FrameType]) -> FrameType | None:
        """The top frame of the thread that will end the wait at `top`."""
        # Both wait in a condition, one call further in.
        waiter = top.f_back
        if waiter is not None and waiter.f_code is self._get:
            return frames.get(self.putters.get(id(variables(waiter).get("self")), 0))
        if waiter is not None and waiter.f_code is self._result:
            future = variables(waiter).get("self")
            return next((other for other in frames.values() if self._works_on(other, future)), None)
        return None

    def _works_on(self, frame: FrameType | None, future: object) -> bool:
        while frame is not None and frame.f_code is not self._work:
            frame = frame.f_back
        return frame is not None and getattr(variables(frame).get("self"), "future", self) is future


@contextlib.contextmanager
def watching() -> Iterator[Feeders]:
    """A slow feeder is seldom seen in `put`, so each `put` leaves a note."""
    feeders, queues = Feeders(), queue.Queue
    putters, put = feeders.putters, queues._put

    def noting_put(self: Any, item: Any) -> None:
        if len(putters) >= MAX_QUEUES:
            putters.clear()
        putters[id(self)] = threading.get_ident()
        put(self, item)

    queues._put = noting_put  # type: ignore[method-assign]
    try:
        yield feeders
    finally:
        if queues._put is noting_put:
            queues._put = put  # type: ignore[method-assign]


def _code(module: str, owner: str, method: str) -> CodeType | None:
    function = getattr(getattr(sys.modules.get(module), owner, None), method, None)
    return getattr(function, "__code__", None)
