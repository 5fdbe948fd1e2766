"""A stand-in device tracer behind XLA's real plugin interface, where libtpu's and CUDA's are.

A job calls `install` before it starts its profiler server. Every call of the
interface takes a struct of words, the first of which is the struct's size, and returns an error or null.
"""

import ctypes
import importlib
import time
from collections.abc import Callable
from typing import Any

from harness.made_up import Plane, field

Call = ctypes.CFUNCTYPE(ctypes.c_size_t, ctypes.POINTER(ctypes.c_size_t))
FAILURE = ctypes.create_string_buffer(b"device tracer would not start")
INVALID_ARGUMENT = 3
PROFILER_EXTENSION = 1
# ProfileOptions with device_tracer_level 1.
DEVICE_ON = b"\x18\x01"
OP_MS = 10

# For a `LoneJob`: its setup, and what makes it take the tracer's faults from a file as each step begins.
INSTALL = """
    import json
    from harness.device_tracer import Tracer, install
    install(tracer := Tracer())
    jax.profiler.start_server(port)
    """
FOLLOW_FAULTS = """
    if os.path.exists("faults"):
        with open("faults") as faults:
            tracer.plant(**json.load(faults))
        os.remove("faults")
    """

# XLA holds bare pointers to these.
_kept: list[object] = []


class Tracer:
    """Records one op every 10 ms on `/device:TPU:0`, from `idle_secs` after it has started.

    One that `drops` events keeps only the first three.
    """

    def __init__(self, **faults: Any) -> None:
        self.is_on, self.started_ns, self.stopped_ns = False, 0, 0
        self.plant(**faults)

    def plant(
        self,
        *,
        fails: bool = False,
        start_secs: float = 0,
        stop_secs: float = 0,
        idle_secs: float = 0,
        drops: bool = False,
    ) -> None:
        self.fails, self.drops = fails, drops
        self.start_secs, self.stop_secs, self.idle_secs = start_secs, stop_secs, idle_secs

    def create(self, args: Any) -> int:
        self.is_on = DEVICE_ON in ctypes.string_at(args[1], args[2])[:8]
        args[3] = 1
        return 0

    def start(self, args: Any) -> int:
        if self.is_on and self.fails:
            self.is_on = False
            return 1
        time.sleep(self.start_secs if self.is_on else 0)
        self.started_ns = time.time_ns()
        return 0

    def stop(self, args: Any) -> int:
        self.stopped_ns = time.time_ns()
        time.sleep(self.stop_secs if self.is_on else 0)
        return 0

    def collect(self, args: Any) -> int:
        xspace = self._xspace() if self.is_on else b""
        self.buffer = ctypes.create_string_buffer(xspace)
        args[2], args[3] = ctypes.addressof(self.buffer), len(xspace)
        return 0

    def _xspace(self) -> bytes:
        plane = Plane("/device:TPU:0")
        last_ms = (self.stopped_ns - self.started_ns) // 10**6 - OP_MS
        starts = range(round(self.idle_secs * 1000), 3 * OP_MS if self.drops else last_ms, OP_MS)
        events = b"".join(plane.event("%fusion.1 = x", start, OP_MS - 1) for start in starts)
        plane.body += field(3, field(1, 1) + field(2, "XLA Ops") + field(3, self.started_ns) + events)
        warning = field(3, "5000 events dropped") if self.drops else b""
        return bytes(plane) + warning


def _error_message(args: Any) -> int:
    args[3], args[4] = ctypes.addressof(FAILURE), len(FAILURE.value)
    return 0


def _error_code(args: Any) -> int:
    args[3] = INVALID_ARGUMENT
    return 0


def _destroy(args: Any) -> int:
    return 0


def _struct(words: int, *fields: int) -> int:
    struct = (ctypes.c_size_t * words)(words * ctypes.sizeof(ctypes.c_size_t), *fields)
    _kept.append(struct)
    return ctypes.addressof(struct)


def install(tracer: Tracer) -> None:
    functions: list[Callable[[Any], int]] = [_destroy, _error_message, _error_code]
    functions += [tracer.create, _destroy, tracer.start, tracer.stop, tracer.collect]
    calls, name = [Call(function) for function in functions], b"pjrt_c_api"
    _kept.extend([calls, name])
    profiler_api = _struct(10, 0, *(ctypes.cast(call, ctypes.c_void_p).value or 0 for call in calls))
    pjrt_api = _struct(200, _struct(5, PROFILER_EXTENSION, 0, profiler_api))
    capsule = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)
    new_capsule = capsule(("PyCapsule_New", ctypes.pythonapi))
    profiler = importlib.import_module("jax._src.lib")._profiler
    profiler.register_plugin_profiler(new_capsule(pjrt_api, name, None))
