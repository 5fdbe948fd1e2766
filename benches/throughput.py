"""A 1 GiB trace from profiler to logdir, beside a plain copy of as many bytes."""

import os
import shutil
import socket
import threading
import time
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from statistics import median

from harness import Coordinator, Lab, StandIn
from measure import Row, timed

GIB, MIB = 1 << 30, 1 << 20
RUNS = 3
WINDOW_MS = 50


def plain_copy(file: Path) -> float:
    """Seconds to send 1 GiB over loopback, write it, and fsync."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        sender = socket.create_connection(listener.getsockname())
        receiver, _ = listener.accept()
    block, buffer = os.urandom(MIB), memoryview(bytearray(MIB))

    def send() -> None:
        with sender:
            for _ in range(GIB // MIB):
                sender.sendall(block)

    began = time.monotonic()
    threading.Thread(target=send).start()
    with receiver, file.open("wb", buffering=0) as sink:
        while count := receiver.recv_into(buffer, MIB, socket.MSG_WAITALL):
            sink.write(buffer[:count])
        os.fsync(sink.fileno())
    seconds = time.monotonic() - began
    file.unlink()
    return seconds


def one_large_trace(lab: Lab) -> Iterator[Row]:
    profiler, coordinator = StandIn(lab, "--bytes", GIB), Coordinator(lab)
    (agent,) = coordinator.agents([profiler.address])
    modes = [
        ("direct", 2, ["--service_addr", profiler.address, "--logdir", "logs"], []),
        (
            "relayed",
            4,
            ["--job", "train", "--coordinator", coordinator.url],
            [coordinator.process, agent.process],
        ),
    ]
    for mode, divisor, flags, services in modes:
        ours, wholes, baselines, peaks = [], [], [], []
        for _ in range(RUNS):
            os.sync()
            baselines.append(plain_copy(lab.folder / "copy"))
            os.sync()
            run = timed(lab.start("capture", *flags, "--duration_ms", WINDOW_MS, "--json"), watch_memory=True)
            # The file's inode last changes when it gets its name, after its fsync.
            (stored,) = run.outcome.session.glob("*.xplane.pb")
            began = datetime.fromisoformat(run.outcome.json["window"]["start"]).timestamp()
            ours.append(stored.stat().st_ctime - began - WINDOW_MS / 1000)
            wholes.append(run.seconds - WINDOW_MS / 1000)
            peaks += [run.peak_mib, *(service.memory_mib("VmHWM") for service in services)]
            shutil.rmtree(run.outcome.session)
        share = median(baselines) / median(ours)
        yield Row(
            f"A 1 GiB trace from profiler to logdir, checked and hashed, {mode}",
            f"1/{divisor} of the baseline's rate; 64 MiB",
            f"{1024 / median(ours):.0f} MiB/s, {share:.2f} of it; peak {max(peaks):.0f} MiB. "
            f"With its summary and the finding: {1024 / median(wholes):.0f} MiB/s",
            f"loopback copy with fsync: {1024 / median(baselines):.0f} MiB/s",
            share >= 1 / divisor and max(peaks) <= 64,
        )
