"""Made-up XSpace files, for what cannot be recorded here: TPUs, GPUs, thousands of hosts, odd names.

They are laid out as raw traces are, before XProf has grouped them: after real single-host traces, and for a
TPU's `Steps` line after XProf's `group_events.cc`.
"""

import itertools
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from harness.xplane import XLine, XPlane, XSpace, encode

MS = 10**9  # in picoseconds
START = 1_800_000_000 * 10**9
DISPATCH_MS = 0.25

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
    """One field of any message, for bytes that no profiler would write."""
    if isinstance(value, int):
        return varint(number << 3) + varint(value)
    body = value.encode() if isinstance(value, str) else value
    return varint(number << 3 | 2) + varint(len(body)) + body


class Plane:
    def __init__(self, name: str, number: int = 0) -> None:
        self.body = encode(XPlane(id=number, name=name))
        self._metadata = XPlane()
        self._event_ids: dict[str, int] = {}
        self._stat_ids: dict[str, int] = {}

    def _stats(self, stats: Mapping[str, Stat]) -> list[dict[str, Stat]]:
        def stat(name: str, value: Stat) -> dict[str, Stat]:
            if name not in self._stat_ids:
                key = self._stat_ids[name] = len(self._stat_ids) + 1
                self._metadata.MergeFrom(XPlane(stat_metadata={key: {"id": key, "name": name}}))
            kind = (
                "str_value" if isinstance(value, str) else "int64_value" if value < 2**63 else "uint64_value"
            )
            return {"metadata_id": self._stat_ids[name], kind: value}

        return [stat(*pair) for pair in stats.items()]

    def stat(self, name: str, value: Stat) -> None:
        self.body += encode(XPlane(stats=self._stats({name: value})))

    def event(
        self,
        name: str,
        start_ms: float,
        length_ms: float,
        shared: Mapping[str, Stat] | None = None,
        /,
        **stats: Stat,
    ) -> bytes:
        """A piece of a line. The `shared` stats go in the metadata of the first event of this name."""
        if name not in self._event_ids:
            key = self._event_ids[name] = len(self._event_ids) + 1
            metadata = {"id": key, "name": name, "stats": self._stats(shared or {})}
            self._metadata.MergeFrom(XPlane(event_metadata={key: metadata}))
        event = {"metadata_id": self._event_ids[name], "stats": self._stats(stats)}
        return encode(
            XLine(events=[event | {"offset_ps": round(start_ms * MS), "duration_ps": round(length_ms * MS)}])
        )

    def line(self, name: str, events: Iterable[bytes]) -> None:
        line = XLine(id=len(self.body), name=name)
        line.MergeFromString(b"".join(events))
        self.body += encode(XPlane(lines=[line]))

    def __bytes__(self) -> bytes:
        return encode(XSpace(planes=[XPlane.FromString(self.body + encode(self._metadata))]))


def environment(start_ns: int, stop_ns: int | None = None) -> bytes:
    plane = Plane("Task Environment")
    plane.stat("profile_start_time", start_ns)
    if stop_ns is not None:
        plane.stat("profile_stop_time", stop_ns)
    return bytes(plane)


def hostname(name: str) -> bytes:
    return encode(XSpace(hostnames=[name]))


class Op(NamedTuple):
    name: str
    # As a TPU's compiler gives it. On a GPU, `all-reduce` makes the op an NCCL kernel.
    category: str
    start_ms: float
    length_ms: float


class Recorder:
    """A plane whose lines are filled in any order."""

    def __init__(self, name: str, number: int = 0) -> None:
        self._plane = Plane(name, number)
        self._lines: dict[str, list[tuple[float, bytes]]] = {}

    def add(
        self,
        line: str,
        name: str,
        start_ms: float,
        length_ms: float,
        shared: Mapping[str, Stat] | None = None,
        /,
        **stats: Stat,
    ) -> None:
        event = self._plane.event(name, start_ms, length_ms, shared, **stats)
        self._lines.setdefault(line, []).append((start_ms, event))

    def __bytes__(self) -> bytes:
        while self._lines:
            events = self._lines.pop(name := next(iter(self._lines)))
            self._plane.line(name, [event for _, event in sorted(events, key=lambda pair: pair[0])])
        return bytes(self._plane)


class Host(Recorder):
    """Also plays XLA's CPU device, whose ops lie on a host thread. Nothing links them to their launch."""

    def __init__(self) -> None:
        super().__init__("/host:CPU", 701)
        self.ids = itertools.count(1)

    def marker(self, number: int, start_ms: float, length_ms: float) -> None:
        self.add("python", "train", start_ms, length_ms, _r=1, step_num=number)

    def run(self, module: str, program_id: int, ops: Sequence[Op], launch_ms: float | None = None) -> None:
        stats: dict[str, Stat] = {"hlo_module": module, "program_id": program_id, "run_id": next(self.ids)}
        for name, _, start_ms, length_ms in ops:
            self.add("tf_XLAPjRtCpuClient/1", name, start_ms, length_ms, None, hlo_op=name, **stats)


class Gpu(Recorder):
    """A raw GPU plane has only streams of kernels: no steps, and nothing that bounds a program's run."""

    def __init__(self, host: Host, number: int = 0) -> None:
        super().__init__(f"/device:GPU:{number}", number)
        self._host = host

    def run(self, module: str, program_id: int, ops: Sequence[Op], launch_ms: float | None = None) -> None:
        """Without `launch_ms` the trace lacks the driver's calls."""
        for index, (name, category, start_ms, length_ms) in enumerate(ops):
            stats: dict[str, Stat] = {"hlo_op": name, "hlo_module": module, "program_id": program_id}
            if launch_ms is not None:
                stats["correlation_id"] = next(self._host.ids)
                self._host.add("python", "cuLaunchKernel", launch_ms + 0.002 * index, 0.001, None, **stats)
            stream, kernel = (2, "ncclDevKernel_AllReduce") if category == "all-reduce" else (1, "sm90_gemm")
            self.add(f"Stream #{stream}(Compute)", kernel, start_ms, length_ms, None, **stats)


class Tpu(Recorder):
    """A raw `Steps` line has an event for each program run, named from 0. XProf groups them later."""

    def __init__(self, host: Host, number: int = 0) -> None:
        super().__init__(f"/device:TPU:{number}", number)
        self._host = host
        self._runs: list[tuple[float, float]] = []

    def run(self, module: str, program_id: int, ops: Sequence[Op], launch_ms: float | None = None) -> None:
        """An op of the category `barrier` is the chips' wait for each other, which is no HLO."""
        start_ms, end_ms = ops[0].start_ms, max(op.start_ms + op.length_ms for op in ops)
        self._runs.append((start_ms, end_ms))
        run = next(self._host.ids)
        if launch_ms is not None:
            self._host.add("python", "DoEnqueueProgram", launch_ms, 0.001, run_id=run, _pt=12, _p=run)
        name = f"{module}({program_id})"
        self.add("XLA Modules", name, start_ms, end_ms - start_ms, run_id=run, _ct=12, _c=run)
        for op in ops:
            if op.category == "barrier":
                self.add("XLA TraceMe", op.name, op.start_ms, op.length_ms)
            else:
                shared: dict[str, Stat] = {"hlo_category": op.category, "program_id": program_id}
                self.add("XLA Ops", f"%{op.name} = f32[8] …", op.start_ms, op.length_ms, shared)

    def add_steps_line(self, gapless: bool = False) -> None:
        """With `gapless`, each event lasts until the next begins."""
        for number, (start_ms, end_ms) in enumerate(self._runs):
            if gapless and number + 1 < len(self._runs):
                end_ms = self._runs[number + 1][0]
            self.add("Steps", str(number), start_ms, end_ms - start_ms)


def trace(
    device: str,
    steps: Iterable[Step],
    load: str = "load_batch",
    markers: bool = True,
    recorded: int | None = None,
) -> bytes:
    """One host. Its marker holds the load and the dispatch, and it waits for the result outside the marker.

    Its device records only the first `recorded` steps.
    """
    host = Host()
    chip: Host | Gpu | Tpu = Gpu(host) if device == "gpu" else Tpu(host) if device == "tpu" else host
    collective = {"cpu": "psum.2", "gpu": "all-reduce-start", "tpu": "fusion.2"}[device]
    for index, (number, at, loading, compute, wait) in enumerate(steps):
        launch = at + loading
        if markers:
            host.marker(number, at, loading + DISPATCH_MS)
        host.add("python", load, at, loading)
        host.add("python", "PjitFunction(step)", launch, DISPATCH_MS)
        host.add("python", "np.asarray(jax.Array)", launch + DISPATCH_MS, compute + wait - DISPATCH_MS)
        ops = [Op("while.3", "while", launch, compute + wait)] if device == "tpu" else []
        ops += [
            Op("dot.1", "convolution", launch, compute),
            Op(collective, "all-reduce", launch + compute, wait),
        ]
        if recorded is None or index < recorded:
            chip.run("jit_step", 7, ops, launch)
    if isinstance(chip, Tpu):
        chip.add_steps_line()
    return (b"" if chip is host else bytes(chip)) + bytes(host)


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
            body + environment(START) + hostname(f"node-{host}")
        )
    return folder


def many_ops(folder: Path, op_ms: Sequence[Sequence[float]]) -> Path:
    """Twelve steps on CPU, given the time of each op on each host. Each has its own id for the program."""
    folder.mkdir(parents=True)
    length = max(map(sum, op_ms)) + 1
    for rank, times in enumerate(op_ms):
        host = Host()
        for step in range(12):
            at = 1 + step * (length + DISPATCH_MS)
            host.marker(step, at, DISPATCH_MS)
            *starts, end = itertools.accumulate(times, initial=at)
            ops = [Op(f"op.{op}", "", *span) for op, span in enumerate(zip(starts, times, strict=True))]
            host.run("jit_step", 7 + rank, [*ops, Op("psum.2", "all-reduce", end, at + length - end)])
        (folder / f"w-{rank}.xplane.pb").write_bytes(bytes(host) + environment(START))
    return folder


def manifest(folder: Path, targets: list[dict[str, Any]]) -> None:
    """Makes a session one of sliceprof's own. Targets are captured unless they say otherwise."""
    for rank, target in enumerate(targets):
        target.setdefault("rank", rank)
        if target.setdefault("outcome", "captured") == "captured":
            target.setdefault("file", f"{target['name']}.xplane.pb")
    (folder / "manifest.json").write_text(json.dumps({"format": 1, "state": "succeeded", "targets": targets}))
