"""The hook's one thread, and its connection to the agent: lines of JSON over a Unix socket.

The agent sends `{"id", "ask", …}`. The hook sends `{"notice", …}`, and answers an ask with the notice
`reply`. agent/src/hooks/message.rs lists both kinds.
"""

import _thread
import contextlib
import json
import os
import select
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from . import descriptors
from .faults import Suppress, is_own, say_once
from .native import resource

# The job's thread never wakes this one: that would cost it a system call a step.
TICK_SECS = 0.04
GOLDEN_RATIO = 0.618034
LOCK_TIMEOUT_SECS = 0.2
# How long an exit waits for a thread of the hook to leave the framework.
EXIT_TIMEOUT_SECS = 2.0
MIN_FROZEN_NS = 100_000_000

Message = dict[str, Any]

_handlers: dict[str, Callable[[Message], object]] = {}
_tickers: list[tuple[str, Callable[[], Message | None]]] = []
_socket: socket.socket | None = None
_sending = threading.RLock()
_frozen_ns = 0
# The identities of the hook's threads.
threads: set[int] = set()


def on_ask(name: str, handler: Callable[[Message], object]) -> None:
    """`handler` gets the request, on the hook's thread, and returns the reply."""
    _handlers[name] = handler


def on_tick(notice: str, ticker: Callable[[], Message | None]) -> None:
    """`ticker` is called every tick, on the hook's thread. What it returns is sent as that notice."""
    _tickers.append((notice, ticker))


def notify(notice: str, fields: Message) -> bool:
    """Sends a short notice from any thread, unless that would make it wait. Says whether it did."""
    connection = _socket
    if connection is None or not _sending.acquire(timeout=LOCK_TIMEOUT_SECS):
        return False
    try:
        connection.send(_line({"notice": notice, **fields}), socket.MSG_NOSIGNAL | socket.MSG_DONTWAIT)
    except OSError as error:
        if not is_own(error):
            raise
        return False
    finally:
        _sending.release()
    return True


def hand_over(connection: socket.socket) -> None:
    """Gives the agent a copy of a connection to the profiler server."""
    if _socket is not None:
        with _sending:
            socket.send_fds(_socket, [_line({"notice": "server"})], [connection.fileno()])


def spawn(function: Callable[[], None]) -> None:
    """Starts a daemon thread that `threading` does not list, since a job may join all that it does.

    `function` must not call `threading.current_thread`, which would list it.
    """

    def run() -> None:
        # A signal that came to this thread would not interrupt the job's system call.
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - {signal.SIGSEGV, signal.SIGBUS})
        threads.add(_thread.get_ident())
        try:
            function()
        finally:
            threads.discard(_thread.get_ident())

    _thread.start_new_thread(run, ())


def take_frozen_ns() -> int:
    """For how long the whole process has not run since the last call, if that was noticeable."""
    global _frozen_ns
    frozen_ns, _frozen_ns = _frozen_ns, 0
    return frozen_ns


def context_switches() -> int:
    """A thread that waits for the GIL wakes once every switch interval. One that lacks a CPU does not."""
    return resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw


def is_connected() -> bool:
    return _socket is not None


def connect(first: Message) -> socket.socket:
    """A new connection to the agent, which its first line tells what it is for."""
    with descriptors.placed_high():
        connection = socket.socket(socket.AF_UNIX)
    try:
        connection.settimeout(LOCK_TIMEOUT_SECS)
        with descriptors.in_run_folder("agent.sock") as path:
            connection.connect(path)
        connection.sendall(_line(first), socket.MSG_NOSIGNAL)
        connection.settimeout(None)
    except BaseException:
        connection.close()
        raise
    return connection


def start(hello: Message) -> bool:
    """Sends `hello`, and connects first if need be. Says whether the agent was there."""
    global _socket
    if (connection := _socket) is not None:
        with Suppress(OSError):
            _send(connection, _line(hello))
            return True
        return False
    try:
        connection = connect(hello)
    except OSError as error:
        if not is_own(error):
            raise
        _lose_agent(error)
        return False
    _socket = connection
    os.register_at_fork(after_in_child=_leave_to_parent)
    spawn(lambda: _run(connection))
    return True


def _run(connection: socket.socket) -> None:
    poll, unread, next_tick, phase = select.poll(), b"", 0.0, 0.0
    poll.register(connection, select.POLLIN)
    try:
        while True:
            if _wait(poll, max(next_tick - time.monotonic(), 0)):
                if not (received := connection.recv(1 << 16)):
                    raise EOFError("it closed the connection")
                *lines, unread = (unread + received).split(b"\n")
                for line in lines:
                    _send(connection, _answer(json.loads(line)))
            if time.monotonic() >= next_tick:
                _tick(connection)
                # Even gaps could keep step with the job's loop, and always meet it at the same line.
                phase = (phase + GOLDEN_RATIO) % 1
                next_tick = time.monotonic() + TICK_SECS * (0.5 + phase)
    except Exception as error:
        _lose_agent(error)
        # If the job has closed it, its number may be that of a file of the job's by now.
        connection.detach()


def _wait(poll: "select.poll", seconds: float) -> bool:
    """Only here is lateness a freeze. Elsewhere this thread may wait for a lock while the job runs."""
    global _frozen_ns
    began_ns, switches = time.monotonic_ns(), context_switches()
    is_readable = bool(poll.poll(seconds * 1000))
    late_ns = time.monotonic_ns() - began_ns - int(seconds * 1e9)
    # Some sandboxes count no switches.
    waits_for_gil = late_ns / 1e9 / sys.getswitchinterval()
    if late_ns >= MIN_FROZEN_NS and 0 < context_switches() - switches <= 2 + waits_for_gil / 4:
        _frozen_ns += late_ns
    return is_readable


def _answer(request: Message) -> bytes:
    try:
        return _line({"notice": "reply", "id": request["id"], "reply": _handlers[request["ask"]](request)})
    except Exception as error:
        return _line({"notice": "reply", "id": request["id"], "error": repr(error)})


def _tick(connection: socket.socket) -> None:
    for notice, ticker in _tickers.copy():
        try:
            fields = ticker()
            line = None if fields is None else _line({"notice": notice, **fields})
        except Exception as error:
            say_once(notice, f"the hook cannot report {notice} ({error!r}); the job runs on")
        else:
            if line:
                _send(connection, line)


def _send(connection: socket.socket, line: bytes) -> None:
    with _sending:
        connection.sendall(line, socket.MSG_NOSIGNAL)


def _line(message: Message) -> bytes:
    # Paths may hold lone surrogates, which the agent's parser would refuse.
    return json.dumps(message, ensure_ascii=False).encode(errors="replace") + b"\n"


def _lose_agent(error: Exception) -> None:
    global _socket
    _socket = None
    say_once("agent", f"the agent has gone ({error}); the job runs on, unwatched")


def _leave_to_parent() -> None:
    """A forked data loader must neither speak for its parent nor keep the connection open after it."""
    global _socket
    if _socket is not None:
        with contextlib.suppress(OSError):
            os.close(_socket.detach())
    _socket = None
