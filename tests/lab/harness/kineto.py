"""Made-up Kineto traces of a GPU job, in which each layer computes and then all-reduces."""

import json
import random
from collections.abc import Callable
from pathlib import Path
from typing import Any

EPOCH_US = 1_700_000_000_000_000
TRANSFER_US = 300
# Milliseconds by rank and layer.
Delay = Callable[[int, int], float]


def none(_rank: int, _layer: int) -> float:
    return 0


def job(
    folder: Path,
    *,
    ranks: int = 8,
    group_size: int = 8,
    steps: range = range(5, 6),
    layers: int = 40,
    host: Delay = none,
    device: Delay = none,
    names_groups: bool = False,
    clock_ms: Callable[[int], float] = lambda _: 0,
    seed: int = 0,
) -> Path:
    """Layers reduce within groups of neighbours. Every fourth also reduces across the groups."""
    rng, now = random.Random(seed), [0.0] * ranks
    events: list[list[dict[str, Any]]] = [[] for _ in range(ranks)]

    def add(rank: int, category: str, name: str, stream: int, start: float, end: float, **args: Any) -> None:
        place = {"pid": 0, "tid": stream} if stream else {"pid": 77, "tid": 77}
        times = {"ts": EPOCH_US + round(1000 * clock_ms(rank)) + int(start), "dur": int(end) - int(start)}
        events[rank].append({"ph": "X", "cat": category, "name": name, **place, **times, "args": args})

    def kernel(rank: int, name: str, stream: int, end: float, **args: Any) -> None:
        correlation = len(events[rank])
        add(rank, "cuda_runtime", "cudaLaunchKernel", 0, now[rank], now[rank] + 3, correlation=correlation)
        add(rank, "kernel", name, stream, now[rank], end, correlation=correlation, **args)
        now[rank] = end

    def all_reduce(members: range, stream: int, number: int) -> None:
        end = max(now[rank] for rank in members) + TRANSFER_US
        stated = {"Process Group Name": str(stream), "Process Group Ranks": str(list(members)), "Seq": number}
        for rank in members if len(members) > 1 else []:
            args = stated if names_groups else {}
            kernel(rank, "ncclDevKernel_AllReduce_Sum_f32_RING_LL", stream, end + rng.uniform(0, 20), **args)

    for step in steps:
        began = list(now)
        for layer in range(layers):
            for rank in range(ranks):
                if stall := 1000 * host(rank, layer):
                    add(rank, "user_annotation", "tokenize", 0, now[rank], now[rank] + stall)
                    now[rank] += stall
                kernel(rank, "gemm", 7, now[rank] + rng.uniform(4900, 5100) + 1000 * device(rank, layer))
            for first in range(0, ranks, group_size):
                all_reduce(range(first, first + group_size), 20, step * layers + layer)
            for first in range(group_size if layer % 4 == 3 else 0):
                all_reduce(range(first, ranks, group_size), 24, (step * layers + layer) // 4)
        for rank in range(ranks):
            add(rank, "user_annotation", f"ProfilerStep#{step}", 0, began[rank], now[rank])

    folder.mkdir(exist_ok=True)
    for rank in range(ranks):
        info = {"backend": "nccl", "rank": rank, "world_size": ranks}
        trace = {"schemaVersion": 1, "distributedInfo": info, "traceEvents": events[rank]}
        (folder / f"w{rank}.{steps[0]}.pt.trace.json").write_text(json.dumps(trace))
    return folder
