"""A rank under `sliceprof run` that speaks for its own hook, and so needs no JAX.

    python -S pretender.py RANK SIZE ORDERS

It steps while the file ORDERS is empty. With `hang NAME` there, the last rank blocks in a function of that
name and the others wait for it. With `pause`, all save a checkpoint. It prints the steps that its agent has
read.
"""

import fcntl
import json
import os
import select
import socket
import sys
import termios
import time
from pathlib import Path
from typing import Any


def stacks(order: str, is_culprit: bool) -> dict[str, Any]:
    function, line, activity = "save_checkpoint", 90, "outside_jax"
    if order.startswith("hang "):
        blocked = (order.removeprefix("hang "), 41, "outside_jax")
        function, line, activity = blocked if is_culprit else ("train_loop", 212, "waiting_on_jax")
    frames = [{"function": function, "file": "/app/train.py", "line": line}]
    frames.append({"function": "main", "file": "/app/train.py", "line": 300})
    thread = {"name": "MainThread", "is_stepping": True, "activity": activity, "frames": frames}
    return {"platform": "tpu", "threads": [thread]}


def main(rank: int, size: int, orders: Path) -> None:
    os.chdir(os.environ["SLICEPROF_HOOK_DIR"])
    agent = socket.socket(socket.AF_UNIX)
    agent.connect("agent.sock")

    def send(**message: Any) -> None:
        agent.sendall(json.dumps(message).encode() + b"\n")

    send(pid=os.getpid(), rank=rank, size=size, platform="tpu", is_helper=False)
    began, active, step, unread = time.monotonic_ns(), 0, 0, b""
    while True:
        order, now = orders.read_text(), time.monotonic_ns() - began
        if not any(fcntl.ioctl(agent, termios.TIOCOUTQ, bytes(4))):
            print(step, flush=True)
        if not order:
            active, step = now, step + 1
        look = {"at_ns": now, "active_ns": active, "source": 1, "step": step, "started": [step, active]}
        send(notice="looks", looks=[look])
        if select.select([agent], [], [], 0.1)[0]:
            *requests, unread = (unread + (agent.recv(1 << 16) or sys.exit())).split(b"\n")
            for request in map(json.loads, requests):
                answers: dict[str, Any] = {
                    "stacks": {"reply": stacks(order, rank == size - 1)},
                    "serve": {"error": "no profiler"},
                }
                send(notice="reply", id=request["id"], **answers.get(request["ask"], {}))


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3]))
