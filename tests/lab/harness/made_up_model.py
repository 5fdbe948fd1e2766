"""Made-up GPU traces that carry their HLO, for a model whose times and costs are known exactly."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from harness.made_up import START, Host, Recorder, environment, field

PROGRAM, DEVICES, BF16 = 7, 4, 16
# An H100 SXM, whose data sheet gives 989 TFLOP/s at 1.83 GHz, and 3.35 TB/s.
H100 = {"compute_cap_major": 9, "core_count": 132, "clock_rate": 1_830_000, "memory_bandwidth": 3350 * 10**9}
WIDTH = 4096


class Op(NamedTuple):
    """Its operands and its result are square matrices of `WIDTH`."""

    opcode: str
    op_name: str
    line: int
    ms: float
    # When it starts, for one that runs beside the others.
    at_ms: float | None = None


class _Gpu(Recorder):
    def __init__(self, capabilities: dict[str, int]) -> None:
        super().__init__("/device:GPU:0")
        for stat in capabilities.items():
            self._plane.stat(*stat)


def _hlo(ops: Sequence[Op], names: Sequence[str]) -> bytes:
    """Each op takes the result of the one before."""
    shape = field(3, field(2, BF16) + field(3, WIDTH) + field(3, WIDTH))
    body = field(2, field(1, "x") + field(2, "parameter") + shape + field(35, 0))
    for index, (op, name) in enumerate(zip(ops, names, strict=True)):
        metadata = field(2, f"jit(step)/{op.op_name}") + field(3, "/src/model.py") + field(4, op.line)
        fields = field(1, name) + field(2, op.opcode) + shape + field(7, metadata) + field(35, index + 1)
        fields += field(36, index) * (2 if op.opcode in ("dot", "add") else 1) + field(30, field(1, 1))
        if op.opcode == "all-gather":
            fields += b"".join(field(49, field(1, first) + field(1, first + 2)) for first in (0, 1))
        body += field(2, fields)
    devices = field(15, field(3, b"".join(field(1, device) for device in range(DEVICES))))
    proto = field(1, field(1, "jit_step") + field(3, body) + devices)
    program = field(1, 1) + field(2, f"jit_step({PROGRAM})") + field(5, field(1, 1) + field(6, proto))
    stat = field(1, 1) + field(2, "Hlo Proto")
    entries = field(4, field(1, 1) + field(2, program)) + field(5, field(1, 1) + field(2, stat))
    return field(1, field(2, "/host:metadata") + entries)


def job(
    folder: Path,
    ops: Sequence[Op],
    *,
    first_number: int = 1,
    in_graph: bool = False,
    chip: dict[str, int] = H100,
    slow_op: int | None = None,
) -> Path:
    """Four hosts of one GPU, for twelve steps. Host 2 takes twice as long over `slow_op`."""
    folder.mkdir(parents=True)
    names = [f"{op.opcode}.{number}" for number, op in enumerate(ops, first_number)]
    step_ms = sum(op.ms for op in ops if op.at_ms is None) + (0 if slow_op is None else ops[slow_op].ms)
    for rank in range(DEVICES):
        host, gpu = Host(), _Gpu(chip)
        for step in range(12):
            at = begin = 1 + step * (step_ms + 0.05)
            host.marker(100 + step, at - 0.04, 0.03)
            host.add("python", "PjitFunction(step)", at - 0.03, 0.01)
            for index, (op, name) in enumerate(zip(ops, names, strict=True)):
                ms = op.ms * (2 if (rank, index) == (2, slow_op) else 1)
                ms = begin + step_ms - at if index == len(ops) - 1 else ms
                is_collective = op.opcode.startswith("all-")
                kernel = (
                    "ncclDevKernel_Generic" if is_collective else name.replace(".", "_").replace("-", "_")
                )
                hlo_op = "command_buffer_0" if in_graph and not is_collective else name
                start = at if op.at_ms is None else begin + op.at_ms
                line = f"Stream #{int(is_collective)}"
                gpu.add(line, kernel, start, ms, hlo_op=hlo_op, hlo_module="jit_step", program_id=PROGRAM)
                at += ms if op.at_ms is None else 0
        trace = _hlo(ops, names) + bytes(gpu) + bytes(host) + environment(START)
        (folder / f"w-{rank}.xplane.pb").write_bytes(trace)
    return folder


def transformer_ops(
    mlp_ms: float = 10, remat_ms: float = 0, gather_ms: float = 6, lines: int = 0
) -> list[Op]:
    """Two layers, which take 90 ms a step as they stand. `lines` were added at the top of the file."""
    ops = []
    for layer in range(2):
        ops.append(Op("dot", f"jvp(layers_{layer})/attention/qk/dot_general", 7 + lines, 3))
        ops.append(Op("dot", f"jvp(layers_{layer})/mlp/dot_general", 12 + lines, mlp_ms))
    for layer in (1, 0):
        backward = f"transpose(jvp(layers_{layer}))/checkpoint"
        if remat_ms:
            ops.append(
                Op("dot", f"{backward}/rematted_computation/mlp/dot_general", 12 + lines, remat_ms / 2)
            )
        ops.append(Op("dot", f"{backward}/mlp/dot_general", 12 + lines, 2 * mlp_ms))
        ops.append(Op("dot", f"{backward}/attention/qk/dot_general", 7 + lines, 6))
    return [*ops, Op("add", "add", 30 + lines, 6), Op("all-gather", "all_gather", 31 + lines, gather_ms)]


def transformer(folder: Path) -> Path:
    return job(folder, transformer_ops())
