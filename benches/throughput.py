"""A 1 GiB trace from profiler to logdir, beside a plain copy of as many bytes."""

import os
import shutil
import socket
import subprocess
import threading
import time
from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from statistics import median

from harness import Coordinator, Lab, StandIn, need
from harness.services import S3
from measure import Row, spread, timed

GIB, MIB = 1 << 30, 1 << 20
RUNS = 3
WINDOW_MS = 50
# A sample counts for the first whose text is in the name of its thread or function.
PARTS = {"the summary": "summary", "the check": "xspace::", "SHA-256": "sha256", "the rest": ""}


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


def to_bucket(bucket: S3, file: Path) -> float:
    """Seconds for curl to upload 1 GiB, which it neither hashes nor reads back."""
    file.write_bytes(os.urandom(MIB) * (GIB // MIB))
    os.sync()
    began = time.monotonic()
    subprocess.run(bucket.curl("--upload-file", file, path="copy"), check=True)
    return time.monotonic() - began


def one_large_trace(lab: Lab) -> Iterator[Row]:
    profiler, bucket = StandIn(lab, "--bytes", GIB), S3(lab)
    writer = StandIn(lab, "--bytes", GIB, "--shares-disk")
    coordinator = Coordinator(lab, "--logdir-root", bucket.url, env=bucket.env)
    (agent,) = coordinator.agents([profiler.address], envs=[bucket.env])
    served, services = (
        ["--job", "train", "--coordinator", coordinator.url],
        [coordinator.process, agent.process],
    )
    copy = "loopback copy with fsync", partial(plain_copy, lab.folder / "copy")
    upload = "curl to the same MinIO", partial(to_bucket, bucket, lab.folder / "copy")
    modes = [
        ("direct", ["--service_addr", profiler.address, "--logdir", "logs"], [], copy),
        ("direct, by file", ["--service_addr", writer.address, "--logdir", "logs"], [], copy),
        ("relayed to a disk", served, services, copy),
        ("from an agent to MinIO", [*served, "--logdir", bucket.url], services, upload),
    ]
    for mode, flags, helpers, (baseline, time_baseline) in modes:
        ours, baselines, peaks = [], [], []
        for _ in range(RUNS):
            os.sync()
            baselines.append(time_baseline())
            os.sync()
            run = timed(lab.start("capture", *flags, "--duration_ms", WINDOW_MS, "--json"), watch_memory=True)
            ours.append(run.seconds - WINDOW_MS / 1000)
            peaks += [run.peak_mib, *(helper.memory_mib("VmHWM") for helper in helpers)]
            shutil.rmtree(run.outcome.session, ignore_errors=True)
        share = median(baselines) / median(ours)
        yield Row(
            f"A 1 GiB trace to the command's end, {mode}",
            "0.6 of the baseline's rate",
            f"{spread([1024 / one for one in ours], '{:.0f} MiB/s')}, {share:.2f} of it; "
            f"peak {max(peaks):.0f} MiB",
            f"{baseline}: {spread([1024 / one for one in baselines], '{:.0f} MiB/s')}",
            share >= 0.6,
        )


def where_its_time_goes(lab: Lab) -> Iterator[Row]:
    perf, samples, profiler = need("perf"), lab.folder / "perf.data", StandIn(lab, "--bytes", GIB)
    flags = f"--service_addr {profiler.address} --logdir logs --duration_ms {WINDOW_MS}".split()
    timed(lab.spawn("perf", perf, "record", "-o", samples, lab.binaries / "sliceprof", "capture", *flags))
    lines = timed(lab.spawn("perf", perf, "script", "-i", samples, "-F", "comm,ip,sym")).outcome.stdout
    counts = Counter(
        next(part for part, text in PARTS.items() if text in line) for line in lines.splitlines()
    )
    shares = ", ".join(f"{part} {count / counts.total():.0%}" for part, count in counts.most_common())
    yield Row("The CPU time of a direct capture of 1 GiB", "", shares, "", True)
