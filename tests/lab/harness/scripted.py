"""Real agents whose hooks are played by the test, so that it decides how long everything took."""

import contextlib
import json
import os
import socket
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from harness.lab import Arg, free_port, wait_for
from harness.product import Coordinator


class ScriptedHook:
    """Speaks as python/sliceprof/hook/link.py does."""

    def __init__(self, path: Path, hello: dict[str, Any]) -> None:
        self.stacks: Any = None
        self.answers = True
        self._connection, self._sending = socket.socket(socket.AF_UNIX), threading.Lock()
        # By its descriptor the folder's path is short enough for a socket.
        folder = os.open(path.parent, os.O_PATH)
        wait_for(lambda: not self._connection.connect_ex(f"/proc/self/fd/{folder}/{path.name}"), "the agent")
        os.close(folder)
        self.send(hello)
        threading.Thread(target=self._answer, daemon=True).start()

    def send(self, message: dict[str, Any]) -> None:
        with self._sending:
            self._connection.sendall(json.dumps(message).encode() + b"\n")

    def end(self) -> None:
        """As a process that is killed."""
        with contextlib.suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)

    def _answer(self) -> None:
        with contextlib.suppress(OSError), self._connection, self._connection.makefile() as requests:
            for request in (json.loads(line) for line in requests if self.answers):
                answers = {"stacks": {"reply": self.stacks}, "serve": {"error": "it has no profiler"}}
                self.send({"notice": "reply", "id": request["id"], **answers.get(request["ask"], {})})


def scripted_hooks(coordinator: Coordinator, size: int) -> Sequence[ScriptedHook]:
    """The ranks of the job `train`."""
    lab, folder = coordinator.lab, coordinator.lab.folder / "agents"
    addresses = ",".join(f"127.0.0.1:{free_port()}" for _ in range(size))
    job: list[Arg] = ["--job", "train", "--addresses", addresses, "--state-dir", folder]
    folder.mkdir()
    lab.spawn("swarm", lab.standin, "swarm", "--hooked", *coordinator.reach, *job)
    hooks = [
        ScriptedHook(
            folder / f"{rank}.sock",
            {"pid": os.getpid(), "rank": rank, "size": size, "platform": "cpu", "is_helper": False},
        )
        for rank in range(size)
    ]
    coordinator.wait_for_agents(size)
    return hooks
