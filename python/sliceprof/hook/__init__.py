"""What `sliceprof run` loads into the job's Python. It is no public API.

The binary carries a copy, which it unpacks as `_sliceprof_hook`. So this package uses only the standard
library and relative imports. No exception of its own may reach the job.

Every Python process of the job runs this file. The other modules are loaded only once a backend is up.
"""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

BRIDGE, TORCH_XLA = "jax._src.xla_bridge", "torch_xla"

_said: set[str] = set()
# Popped by the first framework to come up. PyTorch/XLA may use JAX on the side.
_unstarted = [True]


def install() -> None:
    """Waits for JAX or PyTorch/XLA to be imported. A second call does nothing."""
    if BRIDGE in sys.modules:
        _watch(sys.modules[BRIDGE])
    elif not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Finder())


def say_once(kind: str, text: str) -> None:
    """Writes one line on stderr, the first time that this kind of fault occurs."""
    if kind not in _said:
        _said.add(kind)
        try:
            # Unlike `sys.stderr`, this takes no lock that the job's thread could be holding.
            import os

            os.write(2, f"sliceprof: {' '.join(text.split())}\n".encode(errors="replace"))
        except OSError:
            pass


class _Finder:
    """Finds nothing by itself. It only adds a step to the import of a framework's backend."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in (BRIDGE, TORCH_XLA):
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None and spec.loader is not None:
                spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
                return spec
        return None


class _Loader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        _watch(module)


def _watch(module: Any) -> None:
    """These first returns are the earliest safe moments: ranks are known, and the backend's lock is free."""
    if module.__name__ == BRIDGE:
        _after_first_call(module, "backends", _start_jax)
    else:
        _after_first_call(getattr(module, "_XLAC", None), "_xla_step_marker", _start_pytorch)


def _start_jax(bridge: Any) -> None:
    from . import startup

    startup.start_jax(bridge)


def _start_pytorch(native: Any) -> None:
    from . import pytorch

    pytorch.start(native)


def _after_first_call(owner: Any, name: str, start: Callable[[Any], None]) -> None:
    original = getattr(owner, name, None)
    if original is None:
        return say_once("start", "this JAX or PyTorch/XLA is unknown to the hook; the job runs on, unwatched")

    def call(*args: Any, **kwargs: Any) -> Any:
        found = original(*args, **kwargs)
        try:
            _unstarted.pop()
        except IndexError:
            return found
        setattr(owner, name, original)
        try:
            start(owner)
        except Exception as error:
            say_once("start", f"the hook did not start ({error!r}); the job runs on, unwatched")
        return found

    setattr(owner, name, call)
