"""Thousands of made-up ranks that speak the link themselves, for a coordinator's views at scale."""

import json
import queue
import re
import time
from typing import Any

import grpc

from harness.lab import ROOT
from harness.made_up import field

RANKS_PER_AGENT = 256
(LINK_VERSION,) = re.findall(r"const VERSION: u32 = (\d+)", (ROOT / "proto/src/link_version.rs").read_text())


def _duration(seconds: float) -> dict[str, int]:
    return {"secs": int(seconds), "nanos": int(seconds % 1 * 1e9)}


class MadeUpJob:
    """It steps at `pace`. `shares` gives the ranks that keep their devices waiting."""

    def __init__(self, channel: grpc.Channel, name: str, size: int, pace: float = 0.5) -> None:
        self.size, self.pace, self.began = size, pace, time.monotonic()
        self.shares: dict[int, float] = {}
        self._links: list[queue.SimpleQueue[bytes | None]] = []
        self._calls = []
        for first in range(0, size, RANKS_PER_AGENT):
            agent = f"{name}-{first}"
            hello = field(1, agent) + field(2, agent) + field(6, field(1, name) + field(2, agent))
            for rank in range(first, min(size, first + RANKS_PER_AGENT)):
                target = field(1, name) + field(2, rank) + field(3, size) + field(5, "127.0.0.1:9")
                hello += field(4, target + field(6, f"tpu-{rank}-rank{rank}"))
            link: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
            self._links.append(link)
            link.put(field(1, hello))
            attach = channel.stream_stream("/sliceprof.link.v1.Link/Attach")
            self._calls.append(attach(iter(link.get, None), metadata=[("sliceprof-link", LINK_VERSION)]))

    def report(self, ranks: range | None = None) -> None:
        age = time.monotonic() - self.began
        steps = int(age / self.pace) + 1
        for rank in range(self.size) if ranks is None else ranks:
            share = self.shares.get(rank, 0.02)
            load = {"span": _duration(60), "share": share, "place": "read (input.py:41)"}
            reading: dict[str, Any] = {"source": 1, "step": steps, "steps": steps, "recent": load}
            reading |= {"pace": _duration(self.pace), "seconds": {"input": age * share}}
            stage = {"Rank": {"rank": rank, "size": self.size}}
            report = {"process": rank + 1, "age": _duration(age), "stage": stage, "reading": reading}
            self._links[rank // RANKS_PER_AGENT].put(field(6, json.dumps(report)))

    def close(self) -> None:
        for link in self._links:
            link.put(None)
