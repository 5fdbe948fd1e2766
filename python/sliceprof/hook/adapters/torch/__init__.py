"""The hook's parts for PyTorch, on any device. A step ends when an optimizer's does."""

import os
import sys
import weakref
from collections.abc import Callable
from time import monotonic_ns
from typing import Any

from ... import activity, rendezvous, stacks, startup
from ...adapter import Adapter
from ...steps import ENDED, loop
from . import collectives, tpu
from .devices import Devices, is_on_tpu
from .doing import Observer, outside_model
from .kineto import Kineto

MAX_OPTIMIZERS = 1 << 16


class Steps:
    """Follows one optimizer. A job may have two, or one for each parameter."""

    def __init__(self, devices: Devices, kineto: Kineto) -> None:
        self._devices, self._kineto = devices, kineto
        self._followed: Callable[[], object] = lambda: None
        # Those that have stepped since the followed one did.
        self._others: set[int] = set()
        self._count = 0

    def after(self, optimizer: Any) -> None:
        if (followed := self._followed()) is not optimizer:
            is_first_turn = id(optimizer) not in self._others and len(self._others) < MAX_OPTIMIZERS
            if followed is not None and is_first_turn:
                return self._others.add(id(optimizer))
            self._followed = weakref.ref(optimizer)
        self._others.clear()
        self._count += 1
        loop.stepped(self, self._count, ENDED)
        if self._devices.end_step(monotonic_ns()):
            self._kineto.between_steps(self._count)


def start(rank: int, size: int) -> Callable[[Any], None]:
    """Gives what to call after each optimizer's step."""
    torch = sys.modules["torch"]
    activity.FRAMEWORK[:] = ["torch"]
    platform, devices = _platform(torch), Devices(torch)
    kineto, observer = Kineto(torch, devices), Observer(devices)

    def facts() -> dict[str, Any]:
        return {"platform": platform, **collectives.describe(devices.is_overdue())}

    parts: startup.Parts = {
        "captures": kineto.install,
        "stacks": lambda: stacks.install(observer.classify, facts),
    }
    adapter = Adapter(observer.doing, is_recording=kineto.is_recording, outside_model=outside_model)
    profiler = tpu.profiler() if platform == "tpu" else None
    startup.start(adapter, profiler, parts, rank, size, platform=platform, has_kineto=True)
    return Steps(devices, kineto).after


def offer_store(rank: int, size: int) -> None:
    """The store is looked up for each call, so that `destroy_process_group` frees it as usual."""
    c10d = sys.modules.get("torch.distributed.distributed_c10d")
    if size == 1 or c10d is None or not c10d.is_initialized():
        return

    def get(key: str) -> str | None:
        store = c10d._get_default_store()
        return store.get(key).decode() if store.check([key]) else None

    inner = c10d._get_default_store()
    while hasattr(inner, "underlying_store"):
        inner = inner.underlying_store
    is_one_host = os.environ.get("LOCAL_WORLD_SIZE") == str(size)
    host = "127.0.0.1" if is_one_host else getattr(inner, "host", "")
    startup.joining(rank, size, None)
    store = rendezvous.Store(lambda key, value: c10d._get_default_store().set(key, value), get)
    rendezvous.offer(store, rank, size, host)


def _platform(torch: Any) -> str:
    """To ask PyTorch whether it has a GPU would start the driver, and then no fork could use it."""
    if is_on_tpu(torch):
        return "tpu"
    has_driver = any(map(os.path.exists, ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")))
    return "gpu" if has_driver and (torch.version.cuda or torch.version.hip) else "cpu"
