"""What `sliceprof run` loads into the job's Python. It is no public API.

The binary carries a copy, which it unpacks as `_sliceprof_hook`. So this package uses only the standard
library and relative imports. No exception of its own may reach the job.

Every Python process of the job runs this file. The other modules are loaded only once a JAX backend is up.
"""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

BRIDGE = "jax._src.xla_bridge"

_said: set[str] = set()


def install() -> None:
    """Waits for JAX to be imported. A second call does nothing."""
    if BRIDGE in sys.modules:
        _watch_backends(sys.modules[BRIDGE])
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
    """Finds nothing by itself. It only adds a step to the import of JAX's backend module."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != BRIDGE:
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
        _watch_backends(module)


def _watch_backends(bridge: Any) -> None:
    """The first return of `backends` is the earliest safe moment: ranks are known, and its lock is free."""
    original = getattr(bridge, "backends", None)
    if original is None:
        return say_once("start", "this JAX is unknown to the hook; the job runs on, unwatched")
    first = [True]

    def backends(*args: Any, **kwargs: Any) -> Any:
        found = original(*args, **kwargs)
        try:
            first.pop()
        except IndexError:
            return found
        bridge.backends = original
        try:
            from . import startup

            startup.start(bridge)
        except Exception as error:
            say_once("start", f"the hook did not start ({error!r}); the job runs on, unwatched")
        return found

    bridge.backends = backends
