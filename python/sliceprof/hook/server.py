"""Starts XLA's profiler server with no port at all.

The server listens on every interface and checks nobody. So the hook makes one connection to it, takes its
listener away, and hands that connection to the agent, which serves the public port.
"""

import contextlib
import ctypes
import importlib
import os
import re
import socket
import sys
import threading
from collections.abc import Iterator
from typing import Any

from . import descriptors, link, ports
from .wrappers import watched

FREEZING_FROM, FREEZING_UNTIL = (0, 5), (0, 9)
ACCEPT_TIMEOUT_SECS = 5.0
SERVED_TIMEOUT_SECS = 1.0
# The agent asks for another server when it loses its connection, and none is ever freed.
MAX_SERVERS = 8

_served = threading.Event()
_servers: list[object] = []


def jax_profiler() -> Any:
    """jaxlib's own profiler. Unlike `jax.profiler`, it lets the job start a server as well."""
    lib = importlib.import_module("jax._src.lib")
    return getattr(lib, "_profiler", None) or lib.xla_client.profiler


def install(profiler: Any) -> None:
    """The server starts when the agent asks, on the hook's thread: gRPC's threads then block signals too."""
    link.on_ask("served", lambda _: _served.set())
    if profiler is None:
        return
    start_server = profiler.start_server

    def make_way(port: object = None, *_: Any, **__: Any) -> None:
        ports.vacate(port, reuses_address=True)

    profiler.start_server = watched(start_server, make_way)
    link.on_ask("serve", lambda _: _serve(start_server))


def wait_until_served() -> None:
    """After this a capture finds the port open, and a job that wants that port cannot race the agent."""
    _served.wait(SERVED_TIMEOUT_SECS)


def immunize(profiler: Any) -> None:
    """In these releases a host tracer that first runs on the server's thread deadlocks on the GIL."""
    version = tuple(map(int, re.findall(r"\d+", sys.modules["jax.version"].__version__)[:2]))
    if FREEZING_FROM <= version < FREEZING_UNTIL:
        options = profiler.ProfileOptions()
        options.host_tracer_level, options.python_tracer_level, options.enable_hlo_proto = 1, 0, False
        profiler.ProfilerSession(options).stop()


def _serve(start_server: Any) -> None:
    if len(_servers) >= MAX_SERVERS:
        raise OSError(f"it has started {MAX_SERVERS} servers already")
    with (
        descriptors.placed_high(),
        _inert() as inert,
        socket.socket() as reserved,
        socket.socket() as connection,
    ):
        # The server reports neither its port nor a failure to bind, so hold a port that it can share.
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("", 0))
        port, before = reserved.getsockname()[1], descriptors.now_open()
        connection.settimeout(ACCEPT_TIMEOUT_SECS)
        _keep(start_server(port))
        try:
            connection.connect(("127.0.0.1", port))
            # The server speaks first, once it has accepted.
            connection.recv(1, socket.MSG_PEEK)
        finally:
            _seal(port, before, connection.getsockname()[1], inert)
        link.hand_over(connection)


def _keep(server: object) -> None:
    """A server that is freed waits for its calls with the GIL held, which can freeze the job or its exit."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(server))
    _servers.append(server)


@contextlib.contextmanager
def _inert() -> Iterator[socket.socket]:
    """A listener that has no name, so nothing ever happens on it. On any other socket gRPC logs an error."""
    with socket.socket(socket.AF_UNIX) as inert, descriptors.in_run_folder(os.urandom(8).hex()) as path:
        inert.bind(path)
        os.unlink(path)
        inert.listen()
        inert.setblocking(False)
        yield inert


def _seal(port: int, before: set[int], own_port: int, inert: socket.socket) -> None:
    """Closes the listener, and any connection but ours that came in the instant for which it was open.

    gRPC still holds their numbers, so each is replaced by `inert`.
    """
    for listening in (True, False):
        for descriptor in descriptors.now_open() - before:
            if _is_door(descriptor, port, own_port, listening):
                os.dup2(inert.fileno(), descriptor, inheritable=False)


def _is_door(descriptor: int, port: int, own_port: int, listening: bool) -> bool:
    with contextlib.suppress(OSError):
        # Told that it is non-blocking, Python changes nothing about a socket that may be the job's.
        view = socket.socket(socket.AF_INET6, socket.SOCK_STREAM | socket.SOCK_NONBLOCK, 0, descriptor)
        try:
            if view.getsockname()[1:2] != (port,):
                return False
            if listening:
                return bool(view.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN))
            host, peer_port = view.getpeername()[:2]
            return bool(peer_port != own_port or not host.endswith("127.0.0.1"))
        finally:
            view.detach()
    return False
