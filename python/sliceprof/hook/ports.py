"""Gives the job any port that it asks for, even one on which an agent serves a profiler.

An agent that holds a port also listens on an abstract Unix socket of its number, and moves when called there.
Connections that outlast its listener have a second such socket.
"""

from __future__ import annotations

import _socket

from .faults import Suppress
from .wrappers import watched

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

MOVE_TIMEOUT_SECS = 2.0
_INTERNET = (_socket.AF_INET, _socket.AF_INET6)


def install(socket_module: Any) -> None:
    def make_way(own: Any, address: Any = None, *_: Any, **__: Any) -> None:
        if isinstance(address, tuple) and len(address) > 1 and own.family in _INTERNET:
            with Suppress(OSError):
                if own.type == _socket.SOCK_STREAM:
                    vacate(address[1], bool(own.getsockopt(_socket.SOL_SOCKET, _socket.SO_REUSEADDR)))

    socket_module.socket.bind = watched(socket_module.socket.bind, make_way)


def vacate(port: object, reuses_address: bool) -> None:
    """Returns once no agent listens on `port`. Its captures go on if the job's socket can bear them."""
    if not isinstance(port, int) or port <= 0:
        return
    for name in (port, f"{port}-closing"):
        with Suppress(OSError):
            holder = _socket.socket(_socket.AF_UNIX)
            try:
                holder.settimeout(MOVE_TIMEOUT_SECS)
                holder.connect(f"\0sliceprof-port-{name}")
                holder.send(b"move" if reuses_address else b"hang up", _socket.MSG_NOSIGNAL)
                holder.recv(1)
            finally:
                holder.close()
