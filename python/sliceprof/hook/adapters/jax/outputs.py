"""Reads the arrays that a program takes and returns, and finds one that shows when a run has ended.

None of the job's code runs here: no `tree_flatten`, `__getitem__` or property. Indexing an array would start
a computation, which on a sharded one is a collective that no other rank joins.
"""

import functools
import gc
import sys
import weakref
from collections.abc import Iterator
from typing import Any

from ...faults import Suppress, is_own

# A larger output is held only weakly, so that its memory is freed when it would be alone.
MAX_KEPT_BYTES = 1024
MAX_SEARCHES = 8

# At each level, the place among the container's children.
Path = tuple[int, ...]


class Witnesses:
    """Picks one output of each run of a program: if it can, a small one that the next run is not given."""

    def __init__(self) -> None:
        self._paths: list[Path] = []
        self._searches = 0
        self._last: Any = None
        # The last one's abstract value, and whether that is small. Asking for a size costs a microsecond.
        self._aval: object = None
        self._is_small = False

    def pick(self, output: Any) -> Any:
        if len(self._paths) > 1 and (last := self._last and self._last()) is not None and last.is_deleted():
            del self._paths[0]
        array = _follow(output, self._paths[0]) if self._paths else None
        if array is None:
            # A function may return other shapes next time.
            self._searches += 1
            self._paths = _candidates(output) if self._searches <= MAX_SEARCHES else []
            if not self._paths:
                return None
            array = _follow(output, self._paths[0])
        if array.aval is not self._aval:
            self._aval, self._is_small = array.aval, array.nbytes <= MAX_KEPT_BYTES
        self._last = weakref.ref(array)
        return array if self._is_small else self._last


def has_ended(witness: Any) -> bool | None:
    array = witness() if type(witness) is weakref.ref else witness
    if array is not None and not array.is_deleted():
        with Suppress(RuntimeError):
            is_ready: bool = array.is_ready()
            # One that the job has donated meanwhile looks ready.
            return None if array.is_deleted() else is_ready
    return None


def arrays(tree: Any) -> Iterator[tuple[Path, Any]]:
    """A pytree's arrays, the last first."""
    nodes = vars(sys.modules["jax._src.tree_util"]).get("_registry", ())
    leaves = (_array_type(), sys.modules["numpy"].ndarray)
    seen: set[int] = set()
    unseen: list[tuple[Path, Any]] = [((), tree)]
    while unseen:
        path, item = unseen.pop()
        if (kind := type(item)) in leaves:
            yield path, item
        elif id(item) not in seen and (issubclass(kind, tuple | list | dict) or kind in nodes):
            seen.add(id(item))
            unseen += [((*path, index), child) for index, child in enumerate(_children(item))]


def _children(node: Any) -> Any:
    """The garbage collector knows a node's children without asking it."""
    return node if type(node) in (tuple, list) else gc.get_referents(node)


def _follow(node: Any, path: Path) -> Any:
    try:
        for index in path:
            node = (node if type(node) is tuple else _children(node))[index]
    except IndexError as error:
        if not is_own(error):
            raise
        return None
    return node if type(node) is _array_type() else None


def _candidates(output: Any) -> list[Path]:
    """Metrics come first or last, and lie less deep than the state."""
    found = [(path, array.nbytes) for path, array in arrays(output) if type(array) is _array_type()]
    small = [path for path, size in found if size <= MAX_KEPT_BYTES]
    ends = sorted(dict.fromkeys([*small[:2], *small[-2:], *sorted(small, key=len)[:2]]), key=len)
    return ends or [path for path, _ in found[:1]]


@functools.cache
def _array_type() -> Any:
    return sys.modules["jax._src.array"].ArrayImpl
