"""An accelerator, played by XLA custom calls that sleep, so that many ranks fit on two cores.

They are no host callbacks, as those would make dispatch synchronous.
"""

# mypy: allow-untyped-calls

import ctypes
import functools
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

METADATA_EXTENSION = 1
Handler = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)


def call(target: str, x: jax.Array) -> jax.Array:
    """Runs one of a `Device`'s targets once `x` is ready, and passes `x` on."""
    like = jax.ShapeDtypeStruct(x.shape, x.dtype)
    result: jax.Array = jax.ffi.ffi_call(target, like, input_output_aliases={0: 0})(x)
    return result


class Device:
    """The target `step_end` logs the plan's serial number and the time. The others sleep."""

    SLEEPS = ("train", "eval", "stage0", "stage1")

    def __init__(self, step_log: Path) -> None:
        self._log = step_log.open("a", buffering=1)
        self._serial = 0
        self._sleep_ms: dict[str, float] = {}
        self._hurried = threading.Event()
        actions: dict[str, Callable[[], None]] = {t: functools.partial(self._sleep, t) for t in self.SLEEPS}
        actions["step_end"] = self._log_step
        # XLA keeps only their addresses.
        self._handlers = {target: _handler(action) for target, action in actions.items()}
        for target, handler in self._handlers.items():
            jax.ffi.register_ffi_target(target, jax.ffi.pycapsule(handler), platform="cpu")

    def configure(self, serial: int, sleep_ms: dict[str, float]) -> None:
        self._serial, self._sleep_ms = serial, sleep_ms
        self._hurried.clear()

    def hurry(self) -> None:
        """Lets the programs that are queued end at once, and unlogged."""
        self._hurried.set()

    def _sleep(self, target: str) -> None:
        self._hurried.wait(self._sleep_ms[target] / 1000)

    def _log_step(self) -> None:
        if not self._hurried.is_set():
            self._log.write(f"{self._serial} {time.time_ns()}\n")


def _handler(action: Callable[[], None]) -> Any:
    """An XLA_FFI_Handler. The offsets are those of xla/ffi/api/c_api.h."""

    def words(address: int) -> Any:
        return ctypes.cast(address, ctypes.POINTER(ctypes.c_uint64))

    def ints(address: int) -> Any:
        return ctypes.cast(address, ctypes.POINTER(ctypes.c_int32))

    def handle(frame: int) -> None:
        extension = words(frame)[1]
        if extension and ints(extension)[2] == METADATA_EXTENSION:
            metadata = ints(words(extension)[3])
            metadata[6], metadata[7], metadata[8] = 0, 1, 0  # API version 0.1, and no traits
        else:
            action()

    return Handler(handle)
