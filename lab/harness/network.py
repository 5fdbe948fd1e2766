"""A loopback TCP proxy that balances over several ports, and can be made to stall."""

import contextlib
import itertools
import socket
import threading
from collections.abc import Sequence

from harness.lab import free_port


class Proxy:
    def __init__(self, ports: Sequence[int], stall_after_bytes: float = float("inf")) -> None:
        self.address = f"127.0.0.1:{(port := free_port())}"
        self.stalled, self._healed = threading.Event(), threading.Event()
        self._ports, self._budget = itertools.cycle(ports), stall_after_bytes
        self._listener = socket.create_server(("127.0.0.1", port))
        threading.Thread(target=self._accept, daemon=True).start()

    def heal(self) -> None:
        """Breaks the connections that stalled, and lets new ones through."""
        self._budget = float("inf")
        self._healed.set()

    def _accept(self) -> None:
        while True:
            caller, _ = self._listener.accept()
            try:
                server = socket.create_connection(("127.0.0.1", next(self._ports)))
            except OSError:
                caller.close()
                continue
            for pair in ((caller, server), (server, caller)):
                threading.Thread(target=self._pump, args=pair, daemon=True).start()

    def _pump(self, source: socket.socket, sink: socket.socket) -> None:
        with contextlib.suppress(OSError):
            while chunk := source.recv(1 << 16):
                self._budget -= len(chunk)
                if self._budget < 0:
                    self.stalled.set()
                    self._healed.wait(300)
                    break
                sink.sendall(chunk)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)
