"""An HTTP client for this process's agent."""

import contextlib
import http.client
import json
import logging
import os
import socket
import time
import urllib.parse
import weakref
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

log = logging.getLogger("sliceprof")

AGENT_VARIABLE = "SLICEPROF_AGENT"
PORT_VARIABLE = "SLICEPROF_PORT"
# Longer than the agent waits for the coordinator, so that the agent's own error arrives.
CALL_TIMEOUT_SECS = 40.0
TCP_LISTEN = "0A"

T = TypeVar("T")


class Error(RuntimeError):
    """A request was refused or could not be made. The message gives the cause and the remedy."""


class UnavailableError(Error):
    """The agent or the coordinator is down; the same request may work later."""


class BusyError(Error):
    """Somebody else is using the profiler."""


def is_configured() -> bool:
    return bool(os.environ.get(AGENT_VARIABLE, "").strip())


class Agent:
    """One connection, opened when it is first needed. Use it from one thread at a time."""

    def __init__(self, timeout_secs: float = CALL_TIMEOUT_SECS) -> None:
        self._address = os.environ.get(AGENT_VARIABLE, "").strip()
        # Unlike urllib, this never goes through a proxy named in the environment.
        self._connection = http.client.HTTPConnection(
            *_host_and_port(self._address), timeout=timeout_secs, blocksize=1 << 20
        )
        self._ports = ""
        _agents.add(self)

    def call(self, method: str, path: str, body: Mapping[str, Any] | None = None) -> Any:
        with self._errors():
            return json.load(self.send(method, path, json.dumps(body).encode() if body else None))

    def upload(self, path: str, query: Mapping[str, Any], file: BinaryIO) -> Any:
        size = os.fstat(file.fileno()).st_size
        path += "?" + urllib.parse.urlencode({**query, "bytes": size})
        with self._errors():
            return json.load(self.send("PUT", path, file, {"Content-Length": str(size)}))

    def send(
        self, method: str, path: str, body: bytes | BinaryIO | None = None, headers: Mapping[str, str] = {}
    ) -> http.client.HTTPResponse:
        """Returns the reply unread, unless it is an error."""
        with self._errors():
            if self._connection.sock is None:
                self._ports = os.environ.get(PORT_VARIABLE) or ",".join(map(str, _listening_ports()))
                self._connection.connect()
            identity = {"Sliceprof-Ports": self._ports, "Sliceprof-Pid": str(os.getpid())}
            headers = {"Content-Type": "application/json", **identity, **headers}
            # The agent may refuse an upload before it has all of it, and its reply says why.
            with contextlib.suppress(BrokenPipeError, ConnectionResetError):
                self._connection.request(method, path, body, headers)
            reply = self._connection.getresponse()
            if reply.status != http.HTTPStatus.OK:
                raise self._error_in(reply)
            return reply

    def close(self) -> None:
        """Ends the connection even if a child that C code forked has a copy of it."""
        if self._connection.sock is not None:
            with contextlib.suppress(OSError):
                self._connection.sock.shutdown(socket.SHUT_RDWR)
        self._connection.close()

    @contextlib.contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except Error:
            self.close()
            raise
        except (OSError, ValueError, http.client.HTTPException) as cause:
            self.close()
            raise UnavailableError(
                f"no answer from the agent at {self._address} ({cause}); check that it runs with --listen"
            ) from cause

    def _error_in(self, reply: http.client.HTTPResponse) -> Error:
        text = reply.read(8192).decode(errors="replace")
        try:
            message = str(json.loads(text)["error"])
        except (ValueError, KeyError, TypeError):
            message = (
                f"{self._address} answered {reply.status} {text[:300]!r}; "
                "check the arguments, and that it is an agent of this package's release"
            )
        return {409: BusyError, 503: UnavailableError}.get(reply.status, Error)(message)


_agents: "weakref.WeakSet[Agent]" = weakref.WeakSet()


def _close_inherited_sockets() -> None:
    """A forked data loader must not keep its parent's lease alive. Closing as usual could wait on a lock."""
    for agent in list(_agents):
        if agent._connection.sock is not None:
            with contextlib.suppress(OSError):
                os.close(agent._connection.sock.detach())


os.register_at_fork(after_in_child=_close_inherited_sockets)


def ask(
    method: str, path: str, body: Mapping[str, Any] | None = None, timeout_secs: float = CALL_TIMEOUT_SECS
) -> Any:
    with contextlib.closing(Agent(timeout_secs)) as agent:
        return agent.call(method, path, body)


def retry(attempt: Callable[[], T], timeout_secs: float) -> T:
    """Repeats `attempt` while the agent or the coordinator is down."""
    deadline, pause = time.monotonic() + timeout_secs, 0.1
    while True:
        try:
            return attempt()
        except UnavailableError:
            if time.monotonic() + pause > deadline:
                raise
        time.sleep(pause)
        pause = min(pause * 2, 5)


def _host_and_port(address: str) -> tuple[str, int]:
    if not address:
        raise Error(f"{AGENT_VARIABLE} is not set; set it to the HOST:PORT that the agent has as --listen")
    bare = address.removeprefix("http://").rstrip("/")
    # Kubernetes writes $(HOST_IP):7451 with no brackets around an IPv6 address.
    host, _, port = bare.rpartition(":")
    is_port = port.isascii() and port.isdigit() and len(port) <= 5 and 0 < int(port) < 65536
    if not (is_port and host and all(char.isalnum() or char in ".-_:[]%" for char in host)):
        raise Error(f"{AGENT_VARIABLE} is {address!r}; write HOST:PORT, as in 127.0.0.1:7451")
    return host.strip("[]"), int(port)


def _listening_ports() -> list[int]:
    """One of them is the profiler server's, which tells the agent which of its targets this process is."""
    own, ports = set(), set()
    for descriptor in Path("/proc/self/fd").glob("*"):
        with contextlib.suppress(OSError):
            own.add(os.readlink(descriptor))
    for table in ("tcp", "tcp6"):
        with contextlib.suppress(OSError), open(f"/proc/self/net/{table}") as rows:
            for _, local, _, state, _, _, _, _, _, inode, *_ in map(str.split, rows):
                if state == TCP_LISTEN and f"socket:[{inode}]" in own:
                    ports.add(int(local.rpartition(":")[2], 16))
    return sorted(ports)
