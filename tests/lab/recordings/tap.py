"""Runs the script that TAP_SCRIPT names, and logs its hook's looks in TAP_FOLDER."""

import json
import os
import runpy
import socket
import sys
import time
from typing import Any


def main() -> None:
    rank, send = sys.argv[sys.argv.index("--rank") + 1], socket.socket.sendall
    with open(f"{os.environ['TAP_FOLDER']}/notices-{rank}.jsonl", "w", buffering=1) as log:

        def sendall(connection: socket.socket, data: bytes, *flags: Any) -> None:
            if data.startswith(b'{"notice": "looks"'):
                log.write(json.dumps([time.time_ns(), json.loads(data)]) + "\n")
            send(connection, data, *flags)

        socket.socket.sendall = sendall  # type: ignore[method-assign, assignment]
        runpy.run_path(os.environ["TAP_SCRIPT"], run_name="__main__")


if __name__ == "__main__":
    main()
