"""What `sliceprof run` loads into the job's Python. It is no public API.

The binary carries a copy, which it unpacks as `_sliceprof_hook`. So this package uses only the standard
library and relative imports.

The hook only looks. It runs none of the job's code and starts no work on its devices. No exception of its own
may reach the job, and none of the job's may be lost. tests/test_run_differential.py checks that.

Every Python process of the job runs this file and the two that it imports. `ports` comes with `socket`, and
the other modules only with a framework. They know none: all of that is in `adapters`.
"""

from __future__ import annotations

import atexit
import sys

from .faults import say_once, shielded
from .wrappers import watch_exits, watched

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

BRIDGE, TORCH, TORCH_XLA, SOCKET = "jax._src.xla_bridge", "torch", "torch_xla", "socket"

# Emptied by the first framework to come up. PyTorch/XLA may use JAX on the side.
_unstarted = {"hook": True}


def install() -> None:
    """Waits for a framework to be imported."""
    watch_exits()
    # Handlers run last to first, so this follows a framework's own, which waits for the other ranks.
    atexit.register(shielded(_leave, "cannot wait for the job's summary"))
    for name in (SOCKET, TORCH):
        if name in sys.modules:
            _watch(sys.modules[name])
    if BRIDGE in sys.modules:
        _watch(sys.modules[BRIDGE])
    elif not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        # It stays for good: an import on another thread would skip a finder if the list became shorter.
        sys.meta_path.insert(0, _Finder())


def _leave() -> None:
    if exits := sys.modules.get(f"{__name__}.exits"):
        exits.leave()


def claim_process() -> bool:
    """True only for the first framework to ask."""
    return _unstarted.pop("hook", False)


class _Finder:
    """Finds nothing by itself. It only adds a step to the import of a framework's backend, or of `socket`."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in (BRIDGE, TORCH, TORCH_XLA, SOCKET) or self not in sys.meta_path:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                if hasattr(spec.loader, "exec_module"):
                    spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
                return spec
        return None


class _Loader:
    def __init__(self, loader: Any) -> None:
        def step_aside(module: Any) -> None:
            module.__loader__ = module.__spec__.loader = loader

        self._loader = loader
        self.exec_module = watched(loader.exec_module, step_aside, lambda _, module: _watch(module))

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_loader"), name)


def _watch(module: Any) -> None:
    """A first return is the earliest safe moment: ranks are known, and the backend's lock is free."""
    if module.__name__ == SOCKET:
        shielded(_share_ports, "cannot give way on its port")(module)
    elif module.__name__ == TORCH:
        shielded(_watch_torch, "does not know this PyTorch, and cannot watch it")(module)
    elif module.__name__ == BRIDGE:
        _after_first_call(module, "backends", _load_for_jax)
        shielded(_watch_rendezvous, "cannot watch the job's rendezvous")(module)
    else:
        _after_first_call(getattr(module, "_XLAC", None), "_xla_step_marker", _load_for_pytorch)


def _share_ports(socket: Any) -> None:
    """Any process of the job may want the profiler's port, whether or not it has a backend."""
    from . import ports

    ports.install(socket)


def _watch_rendezvous(bridge: Any) -> None:
    from .adapters import jax_rendezvous

    # Without one, the agent says that the ranks have no rendezvous that it knows.
    if distributed := vars(bridge).get("distributed"):
        jax_rendezvous.watch(distributed)


def _watch_torch(torch: Any) -> None:
    from .adapters import torch_import

    torch_import.watch(torch)


def _load_for_jax() -> Callable[[Any], None]:
    from .adapters import jax

    return jax.start


def _load_for_pytorch() -> Callable[[Any], None]:
    from .adapters import torch_xla

    return torch_xla.start


def _after_first_call(owner: Any, name: str, load: Callable[[], Callable[[Any], None]]) -> None:
    original = getattr(owner, name, None)
    if original is None:
        return say_once("start", "this JAX or PyTorch/XLA is unknown to the hook; the job runs on, unwatched")

    def start_once(*_: Any, **__: Any) -> None:
        # Loading takes most of the time. If a signal interrupts it, the next call tries again.
        if _unstarted:
            start = load()
            if claim_process():
                start(owner)

    setattr(owner, name, watched(original, after=shielded(start_once, "did not start")))
