"""Made-up XSpace files, for what cannot be recorded here: TPUs, GPUs, thousands of hosts, odd names.

The planes, lines and stats are laid out as in real traces of each kind.
"""

import json
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

MS = 10**9  # in picoseconds
START = 1_800_000_000 * 10**9

Stat = int | str
# A step's number and start, and its time to load, to compute and to wait, in ms.
Step = tuple[int, float, float, float, float]


def varint(value: int) -> bytes:
    value &= 2**64 - 1
    out = bytearray()
    while value >= 0x80:
        out.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes(out + bytes([value]))


def field(number: int, value: int | str | bytes) -> bytes:
    if isinstance(value, int):
        return varint(number << 3) + varint(value)
    body = value.encode() if isinstance(value, str) else value
    return varint(number << 3 | 2) + varint(len(body)) + body


class Plane:
    def __init__(self, name: str) -> None:
        self.body = field(2, name)
        self.kinds: dict[str, tuple[int, bytes]] = {}
        self.stats: dict[str, int] = {}

    def stat(self, number: int, name: str, value: Stat) -> bytes:
        key = self.stats.setdefault(name, len(self.stats) + 1)
        return field(number, field(1, key) + field(5 if isinstance(value, str) else 4, value))

    def event(
        self,
        name: str,
        start_ms: float,
        length_ms: float,
        shared: Mapping[str, Stat] | None = None,
        /,
        **stats: Stat,
    ) -> bytes:
        if name not in self.kinds:
            self.kinds[name] = len(self.kinds) + 1, b"".join(self.stat(5, *s) for s in (shared or {}).items())
        times = field(2, round(start_ms * MS)) + field(3, round(length_ms * MS))
        return field(
            4, field(1, self.kinds[name][0]) + times + b"".join(self.stat(4, *s) for s in stats.items())
        )

    def line(self, name: str, events: Iterable[bytes]) -> None:
        self.body += field(3, field(1, len(self.body)) + field(2, name) + b"".join(events))

    def __bytes__(self) -> bytes:
        def entry(number: int, key: int, name: str, rest: bytes = b"") -> bytes:
            return field(number, field(1, key) + field(2, field(1, key) + field(2, name) + rest))

        kinds = b"".join(entry(4, key, name, shared) for name, (key, shared) in self.kinds.items())
        return field(1, self.body + kinds + b"".join(entry(5, key, name) for name, key in self.stats.items()))


def environment(start_ns: int) -> bytes:
    plane = Plane("Task Environment")
    plane.body += plane.stat(6, "profile_start_time", start_ns)
    return bytes(plane)


def trace(
    device: str,
    steps: Iterable[Step],
    load: str = "load_batch",
    markers: bool = True,
    recorded: int | None = None,
) -> bytes:
    """One host. A GPU records only its first `recorded` steps."""
    host, chip = Plane("/host:CPU"), Plane(f"/device:{device.upper()}:0")
    thread, ops, collectives, marks, runs = [], [], [], [], []
    for number, at, loading, compute, wait in steps:
        if markers:
            thread.append(host.event("train", at, loading + compute + wait, _r=1, step_num=number))
            marks.append(chip.event(str(number), at, loading + compute + wait))
        thread.append(host.event(load, at, loading))
        work, sync = (at + loading, compute), (at + loading + compute, wait)
        module: dict[str, Stat] = {"hlo_module": "jit_step", "program_id": 7}
        if device == "cpu":
            ops += [
                host.event(op, *span, hlo_op=op, **module) for op, span in [("dot.1", work), ("psum.2", sync)]
            ]
        elif device == "gpu":
            ops.append(chip.event("sm90_gemm", *work, hlo_op="dot.1", **module))
            collectives.append(
                chip.event("ncclDevKernel_AllReduce", *sync, hlo_op="all-reduce-start", **module)
            )
        else:
            runs.append(chip.event("jit_step(7)", work[0], compute + wait))
            for op, span, category in [
                ("while.3", (work[0], compute + wait), "while"),
                ("dot.1", work, "convolution"),
                ("fusion.2", sync, "all-reduce"),
            ]:
                ops.append(
                    chip.event(f"%{op} = f32[8] …", *span, {"hlo_category": category, "program_id": 7})
                )
    host.line("python", thread)
    if device == "cpu":
        host.line("tf_XLAPjRtCpuClient/1", ops)
        return bytes(host)
    lines = {"Stream #1(Compute)": ops[:recorded], "Stream #2(Compute)": collectives[:recorded]}
    for name, events in (
        lines if device == "gpu" else {"Steps": marks, "XLA Modules": runs, "XLA Ops": ops}
    ).items():
        chip.line(name, events)
    return bytes(chip) + bytes(host)


def session(
    folder: Path,
    hosts: int = 4,
    steps: int = 12,
    *,
    load: Callable[[int, int], float] = lambda *_: 0,
    compute: Callable[[int, int], float] = lambda *_: 0,
    device: str = "cpu",
    holds: Callable[[int], range] | None = None,
    name: str = "w-{}",
    event: str = "load_batch",
    markers: bool = True,
) -> Path:
    """A synchronous job whose hosts load for 20 ms and compute for 70, plus what the functions give.

    `load` and `compute` take a host and a step; `holds` gives the steps that a host recorded.
    """
    folder.mkdir(parents=True)
    rows: list[list[Step]] = [[] for _ in range(hosts)]
    at = 1.0
    for step in range(steps):
        needs = [(20 + load(h, step), 70 + compute(h, step)) for h in range(hosts)]
        length = max(map(sum, needs)) + 10
        for row, need in zip(rows, needs, strict=True):
            row.append((100 + step, at, *need, length - sum(need)))
        at += length
    for host, row in enumerate(rows):
        body = trace(device, [row[step] for step in holds(host)] if holds else row, event, markers)
        (folder / f"{name.format(host)}.xplane.pb").write_bytes(
            body + environment(START) + field(4, f"node-{host}")
        )
    return folder


def manifest(folder: Path, targets: list[dict[str, Any]]) -> None:
    """Makes a session one of sliceprof's own. Targets are captured unless they say otherwise."""
    for rank, target in enumerate(targets):
        target.setdefault("rank", rank)
        if target.setdefault("outcome", "captured") == "captured":
            target.setdefault("file", f"{target['name']}.xplane.pb")
    (folder / "manifest.json").write_text(json.dumps({"format": 1, "state": "succeeded", "targets": targets}))
