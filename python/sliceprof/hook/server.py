"""Starts XLA's profiler server, on a port that no other process has.

The server binds with SO_REUSEPORT and reports no failure, so two processes on one port would share its
connections in silence. Hooks therefore claim a port first, with an abstract Unix socket of its number.
"""

import contextlib
import importlib
import os
import re
import socket
import sys
from typing import Any

from . import link

PORTS_TRIED = 1000
MAX_MOVES = 64
FREEZING_FROM, FREEZING_UNTIL = (0, 5), (0, 9)


def jax_profiler() -> Any:
    """jaxlib's own profiler. Unlike `jax.profiler`, it lets the job start a server as well."""
    lib = importlib.import_module("jax._src.lib")
    return getattr(lib, "_profiler", None) or lib.xla_client.profiler


def install(profiler: Any, is_wanted: bool) -> int | None:
    """Gives the port. A server that is not wanted yet starts when the agent asks."""
    server = _Server(profiler.start_server)
    profiler.start_server = server.start_for_the_job
    link.on_ask("serve", lambda _: server.port or server.start())
    link.on_tick("moved", server.give_way)
    return server.start() if is_wanted else None


def immunize(profiler: Any) -> None:
    """In these releases a host tracer that first runs on the server's thread deadlocks on the GIL."""
    version = tuple(map(int, re.findall(r"\d+", sys.modules["jax.version"].__version__)[:2]))
    if FREEZING_FROM <= version < FREEZING_UNTIL:
        options = profiler.ProfileOptions()
        options.host_tracer_level, options.python_tracer_level, options.enable_hlo_proto = 1, 0, False
        profiler.ProfilerSession(options).stop()


class _Server:
    def __init__(self, start_server: Any) -> None:
        self._start_server = start_server
        self._claim: socket.socket | None = None
        self._running: object = None
        self._moves = 0
        self.port: int | None = None

    def start(self) -> int:
        first = int(os.environ["SLICEPROF_RUN_PORT"])
        for port in range(first, min(first + PORTS_TRIED, 1 << 16)):
            if claim := _claim(port):
                if self._claim:
                    self._claim.close()
                self._claim, self._running, self.port = claim, self._start_server(port), port
                return port
        raise OSError(f"no port is free from {first} on; choose another --port")

    def start_for_the_job(self, port: int, *args: Any, **kwargs: Any) -> Any:
        """The job's choice of port comes first, so the hook of another process that has it must move."""
        started = self._start_server(port, *args, **kwargs)
        if port != self.port:
            with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as caller:
                caller.sendto(b"move", socket.MSG_DONTWAIT, _claim_name(port))
        return started

    def give_way(self) -> link.Message | None:
        if self._claim is None or self._moves >= MAX_MOVES:
            return None
        try:
            self._claim.recv(16)
        except BlockingIOError:
            return None
        self._moves += 1
        return {"port": self.start()}


def _claim_name(port: int) -> str:
    return f"\0sliceprof-port-{port}"


def _claim(port: int) -> socket.socket | None:
    claim = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    try:
        claim.setblocking(False)
        claim.bind(_claim_name(port))
        with socket.socket() as probe:
            # Connections that linger from an earlier run do not count.
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind(("", port))
    except OSError:
        claim.close()
        return None
    return claim
