"""Tells whether a thread is waiting on JAX, and so perhaps on another rank, or on something of its own.

Fetching a value and compiling show as JAX's own frames. `block_until_ready`, a dispatch that finds the queue
full and a barrier are native calls, which look like any other but for what is called.
"""

from __future__ import annotations

import functools
import types
from collections.abc import Sequence
from types import FrameType
from typing import Any, Literal

from . import callee
from .faults import is_ours
from .frames import Frame

# "native" is code that runs no program, but may wait for an array, as NumPy does.
Activity = Literal[
    "waiting_on_jax", "compiling", "exiting", "waiting_on_thread", "outside_jax", "native", "unknown"
]

# The packages whose native code may wait for another rank. An adapter sets them.
FRAMEWORK = ["jax", "jaxlib"]

_COMPILERS = ("/compiler.py", "/interpreters/partial_eval.py", "/interpreters/mlir.py")
_COMPILE_STAGES = ("lower", "compile", "_infer_params", "_resolve_and_lower")
_THREAD_WAITS = (
    "/threading.py",
    "/queue.py",
    "/concurrent/futures/_base.py",
    "/concurrent/futures/thread.py",
    "/multiprocessing/connection.py",
    "/multiprocessing/queues.py",
)
_JAX_METHODS = (
    "block_until_ready",
    "wait_at_barrier",
    "blocking_key_value_get",
    "blocking_key_value_get_bytes",
)
_OTHER_METHODS = ("acquire", "sleep", "read", "readinto", "readline", "recv", "recv_into")
# Their functions call other native code, or read an array's buffer, and either may be JAX's.
_GO_BETWEENS = (
    "builtins",
    "functools",
    "_functools",
    "itertools",
    "operator",
    "_operator",
    "numpy",
    "nanobind",
)
# No call is under way in these, or only one that takes a lock.
_PLAIN_INSTRUCTIONS = ("RESUME", "JUMP", "POP_JUMP", "BEFORE_WITH", "SETUP_WITH")

# Only the bytecode is remembered: one call site may call many things.
_instruction_at = functools.lru_cache(maxsize=256)(callee.instruction_at)


def activity(top: FrameType, frames: Sequence[Frame]) -> Activity:
    """`frames` is the walk from `top`."""
    in_jax = [frame for frame in frames if frame.is_jax]
    if any(frame.function == "shutdown" and frame.file.endswith("/distributed.py") for frame in in_jax):
        return "exiting"
    # With a shared compilation, one rank compiles and the others wait for it at the coordination service.
    if any(frame.file.endswith(_COMPILERS) or frame.function in _COMPILE_STAGES for frame in in_jax):
        is_shared = frames[0].function == "_compile_and_share_module"
        return "waiting_on_jax" if is_shared else "compiling"
    if not frames:
        return "unknown"
    if frames[0].is_jax:
        return "waiting_on_jax"
    if frames[0].is_standard and frames[0].file.endswith(_THREAD_WAITS):
        return "waiting_on_thread"
    # An event loop waits in select for its sockets and its threads alike, and so does a queue for a process.
    selects = ("/asyncio/base_events.py", "/multiprocessing/connection.py")
    if len(frames) > 1 and frames[1].file.endswith(selects) and frames[0].is_standard:
        return "waiting_on_thread"
    while is_ours(top) and top.f_back is not None:
        top = top.f_back
    return at_instruction(top, top.f_lasti)


def at_instruction(frame: FrameType, offset: int) -> Activity:
    try:
        return _examine(frame, offset)
    except Exception:  # The bytecode of a later Python, for one.
        return "unknown"


def _examine(frame: FrameType, offset: int) -> Activity:
    instruction, name = _instruction_at(frame.f_code, offset)
    if name is None:
        return "outside_jax" if instruction.startswith(_PLAIN_INSTRUCTIONS) else "native"
    method = name.attributes[-1] if name.attributes else None
    if method in _JAX_METHODS:
        return "waiting_on_jax"
    *owners, function = callee.resolve(frame, name)
    if owners and _package(type(owners[-1]).__module__) == "jaxlib":
        return "waiting_on_jax"
    found = _of_calling(function)
    return "outside_jax" if found in ("native", "unknown") and method in _OTHER_METHODS else found


def _of_calling(function: Any) -> Activity:
    # Only types are compared: isinstance would read __class__, which a proxy computes.
    kind = type(function)
    if kind is functools.partial:
        return _of_calling(function.func)
    if kind is types.MethodType or kind is staticmethod:
        return _of_calling(function.__func__)
    if function is print or function is input:
        return "outside_jax"
    if issubclass(kind, types.BuiltinFunctionType):
        module = function.__module__ or type(function.__self__).__module__
    elif kind is types.MethodDescriptorType:
        module = function.__objclass__.__module__
    elif issubclass(kind, type):
        return "native"
    else:
        call = next((vars(base)["__call__"] for base in kind.__mro__ if "__call__" in vars(base)), None)
        if type(call) is not types.WrapperDescriptorType:
            return "unknown" if call is None else _of_calling(call)
        module = call.__objclass__.__module__
    package = _package(module)
    if package in FRAMEWORK:
        return "waiting_on_jax"
    if package == "_queue":
        return "waiting_on_thread"
    return "native" if package in _GO_BETWEENS else "outside_jax"


def _package(module: object) -> str:
    return module.partition(".")[0] if type(module) is str else "builtins"
