"""Lends the agent the key-value store through which the job's ranks met, so that its agents find each other.

Only an address, public keys and a name go there. agent/src/hooks/rendezvous.rs is the other end.
"""

import atexit
import json
import os
import socket
import threading
from collections.abc import Callable
from typing import NamedTuple

from . import link
from .faults import Suppress

_in_store = threading.Lock()
# The process that has offered a store, until it exits.
_owner: int | None = None


class Store(NamedTuple):
    """These are called on a thread of their own, for the first moments after the rendezvous."""

    put: Callable[[str, str], object]
    get: Callable[[str], str | None]
    """Does not wait for a key that is absent."""


def offer(store: Store, rank: int, size: int, host: str) -> None:
    """Call once every rank has met, and before `startup.start`. `host` is where the store is."""
    global _owner
    if size > 1 and link.is_connected():
        with Suppress(OSError):
            agent = link.connect({"notice": "store", "rank": rank, "size": size, "host": host})
            _owner = os.getpid()
            atexit.register(_withdraw)
            link.spawn(lambda: _serve(agent, store))


def was_offered() -> bool:
    return _owner == os.getpid()


def _serve(agent: socket.socket, store: Store) -> None:
    try:
        with agent.makefile("rb") as requests:
            for line in requests:
                if (answer := _answer(store, line)) is None:
                    break
                agent.sendall(json.dumps(answer).encode() + b"\n", socket.MSG_NOSIGNAL)
        agent.close()
    except OSError:
        # If the job has closed it, its number may be that of a file of the job's by now.
        agent.detach()


def _answer(store: Store, line: bytes) -> link.Message | None:
    request = json.loads(line)
    with _in_store:
        try:
            if not was_offered():
                return None
            if "get" in request:
                return {"reply": [store.get(key) if was_offered() else None for key in request["get"]]}
            store.put(request["put"], request["value"])
            return {"reply": None}
        except Exception as error:
            return {"error": str(error).partition("\n")[0][:200]}


def _withdraw() -> None:
    """A thread that is in the framework's native code when the interpreter ends aborts the process."""
    global _owner
    if was_offered():
        _owner = None
        if _in_store.acquire(timeout=link.EXIT_TIMEOUT_SECS):
            _in_store.release()
