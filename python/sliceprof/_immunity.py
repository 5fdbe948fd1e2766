"""Keeps a remote capture from freezing this process, and tells the agent that it cannot.

In JAX 0.5 to 0.8, a host tracer that first runs on the profiler server's thread deadlocks on the GIL.
Once it has run on a Python thread, it never does.
"""

import contextlib
import os
import sys
import threading
import time

from sliceprof import _agent, _jax
from sliceprof._agent import Agent, Error, log
from sliceprof._options import Tracer, check_count

FREEZING_FROM, FREEZING_UNTIL = (0, 5), (0, 9)
FIRST_RETRY_SECS, MAX_RETRY_SECS = 0.25, 5.0

_lock = threading.Lock()
_is_immune = False
# Set once the agent has been told, or could not be.
_has_tried = threading.Event()
_connection: Agent | None = None
_servers: dict[int, object] = {}


def start_server(port: int) -> None:
    """Starts JAX's profiler server, in place of `jax.profiler.start_server`.

    It may come before `jax.distributed.initialize`, and no capture can then freeze JAX 0.5 to 0.8.
    """
    check_count("port", port, most=65535)
    profiler = _jax.profiler()
    _immunize()
    if port not in _servers:
        _servers[port] = profiler.start_server(port)
    ensure()


def ensure(wait_secs: float = 0) -> None:
    """Does nothing in a process that has not imported JAX, and never raises."""
    global _connection
    # The agent knows a newer JAX by itself.
    if not _immunize() or _jax.version() >= FREEZING_UNTIL:
        return
    with _lock:
        if _connection is None and _agent.is_configured():
            with contextlib.suppress(Error, RuntimeError):
                _connection = Agent()
                name = "sliceprof-immunity"
                threading.Thread(target=_declare, args=[_connection], name=name, daemon=True).start()
    if _connection is not None:
        _has_tried.wait(wait_secs)


def _immunize() -> bool:
    global _is_immune
    with _lock:
        if _is_immune or "jax" not in sys.modules:
            return _is_immune
        try:
            # The hook of `sliceprof run` has done it, and a second trace would cut a capture short.
            is_hooked = "_sliceprof_hook.guard" in sys.modules
            if FREEZING_FROM <= _jax.version() < FREEZING_UNTIL and not is_hooked:
                _jax.profiler().ProfilerSession(_jax.options(Tracer(host_level=1, hlo_protos=False))).stop()
            _is_immune = True
        except Exception as error:
            log.warning("this process is not immune to the freeze of JAX 0.5 to 0.8: %s", error)
        return _is_immune


def _declare(agent: Agent) -> None:
    """The declaration holds while the connection is open, so a later process never inherits it."""
    pause = FIRST_RETRY_SECS
    while True:
        try:
            reply = agent.send("POST", "/v1/immune")
            _has_tried.set()
            pause = FIRST_RETRY_SECS
            while reply.read(1):
                pass
        except Exception as error:
            log.debug("the agent does not know that this process is immune: %s", error)
        _has_tried.set()
        agent.close()
        time.sleep(pause)
        pause = min(pause * 2, MAX_RETRY_SECS)


def _renew_lock() -> None:
    """Another thread may have held it when the process forked."""
    global _lock
    _lock = threading.Lock()


os.register_at_fork(after_in_child=_renew_lock)
