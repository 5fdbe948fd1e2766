"""A loopback TCP proxy that balances over several ports, and can be made slow, deaf or stalled."""

import contextlib
import itertools
import socket
import threading
import time
import weakref
from collections.abc import Sequence

from harness.lab import free_port


class Proxy:
    def __init__(
        self,
        ports: Sequence[int],
        stall_after_bytes: float = float("inf"),
        bytes_per_second: float = float("inf"),
        opens_after_seconds: float = 0,
    ) -> None:
        self._opens_after_seconds = opens_after_seconds
        # Of each connection, each way. Replies are held back while `answering` is clear.
        self.bytes_per_second, self.answering = bytes_per_second, threading.Event()
        self.answering.set()
        self.address = f"127.0.0.1:{(port := free_port())}"
        self.stalled, self._healed = threading.Event(), threading.Event()
        self._ports, self._budget = itertools.cycle(ports), stall_after_bytes
        self._is_cut, self.connections = False, 0
        self._callers = weakref.WeakSet[socket.socket]()
        self._listener = socket.create_server(("127.0.0.1", port))
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self) -> None:
        """Breaks every connection, and refuses new ones until `heal`."""
        self._is_cut = True
        for caller in list(self._callers):
            with contextlib.suppress(OSError):
                caller.shutdown(socket.SHUT_RDWR)

    def heal(self) -> None:
        """Breaks the connections that stalled, and lets new ones through."""
        self._is_cut = False
        self._budget = float("inf")
        self._healed.set()

    def _accept(self) -> None:
        while True:
            caller, _ = self._listener.accept()
            self._callers.add(caller)
            self.connections += 1
            try:
                if self._is_cut:
                    raise ConnectionRefusedError
                server = socket.create_connection(("127.0.0.1", next(self._ports)))
            except OSError:
                caller.close()
                continue
            for pair in ((caller, server, False), (server, caller, True)):
                threading.Thread(target=self._pump, args=pair, daemon=True).start()

    def _pump(self, source: socket.socket, sink: socket.socket, is_reply: bool) -> None:
        time.sleep(self._opens_after_seconds)
        with contextlib.suppress(OSError):
            while chunk := source.recv(int(min(1 << 16, self.bytes_per_second / 10))):
                time.sleep(len(chunk) / self.bytes_per_second)
                if is_reply:
                    self.answering.wait(300)
                self._budget -= len(chunk)
                if self._budget < 0:
                    self.stalled.set()
                    self._healed.wait(300)
                    break
                sink.sendall(chunk)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)
