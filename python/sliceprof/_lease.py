"""The agent's word that none of its captures will touch this process's profiler."""

import os
import weakref

from sliceprof import _agent
from sliceprof._agent import Agent, BusyError, Error, log

# The job is waiting.
WAIT_SECS = 1.0

_held: "weakref.WeakSet[Lease]" = weakref.WeakSet()


class Lease:
    """Held for as long as a connection is open, so it ends with the process however that dies.

    Raises `BusyError` if a capture has the profiler. With no agent to ask, it is granted.
    """

    def __init__(self) -> None:
        self._agent: Agent | None = None
        if not _agent.is_configured():
            return
        try:
            self._agent = Agent(WAIT_SECS)
            self._reply = self._agent.send("POST", "/v1/lease")
        except BusyError:
            raise
        except Error as fault:
            log.warning("tracing without a lease: %s", fault)
        else:
            _held.add(self)

    def release(self) -> None:
        if self._agent and self in _held:
            self._agent.hang_up()
            self._let_go()

    def _let_go(self) -> None:
        if self._agent:
            self._agent.close()
        self._reply.close()
        _held.discard(self)


def _disown_all() -> None:
    """A forked data loader that outlived its parent must not keep the lease alive."""
    for lease in list(_held):
        lease._let_go()


os.register_at_fork(after_in_child=_disown_all)
