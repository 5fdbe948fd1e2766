"""Reads the arrays that a program takes and returns, and sees its runs end.

None of the job's code runs here: no `tree_flatten`, `__getitem__` or property. Indexing an array would start
a computation, which on a sharded one is a collective that no other rank joins.
"""

import collections
import gc
import sys
from typing import Any

from .faults import Suppress, is_own

MAX_RESULTS = 64
MAX_RESULT_BYTES = 1024
MAX_RESULT_DEPTH = 3
MAX_RESULT_WIDTH = 8

# At each level: the container's type, the built-in function that reads such a one, and the key.
Path = tuple[tuple[type, Any, int | str], ...]


class Results:
    """One small output, such as the loss, of each of the main program's latest runs."""

    def __init__(self) -> None:
        self._pending: collections.deque[Any] = collections.deque(maxlen=MAX_RESULTS)
        # The type and the abstract value of the last one. Asking for a size costs a microsecond.
        self._kind: Any = None
        self._aval: object = None

    def add(self, output: Any, path: Path) -> bool:
        """Says whether there was a small array at `path`. A function may return other shapes next time."""
        for kind, read, key in path:
            if type(output) is not kind:
                return False
            try:
                output = read(output, key)
            except IndexError as error:
                if not is_own(error):
                    raise
                return False
        if not (type(output) is self._kind and output.aval is self._aval):
            if type(output) is not _array_type() or output.size > MAX_RESULT_BYTES:
                return False
            self._kind, self._aval = type(output), output.aval
        self._pending.append(output)
        return True

    def poll(self) -> tuple[int, int]:
        """Lets go of those that have become ready. Says how many they are, and how many have not."""
        finished = 0
        with Suppress(IndexError):
            while True:
                oldest = self._pending[0]
                with Suppress(RuntimeError):
                    if not oldest.is_deleted():
                        if not oldest.is_ready():
                            break
                        finished += 1
                self._pending.popleft()
        return finished, len(self._pending)

    def clear(self) -> None:
        self._pending.clear()


def size_of(tree: Any) -> int:
    """The bytes of a pytree's arrays. The garbage collector knows a node's children without asking it."""
    nodes = vars(sys.modules["jax._src.tree_util"]).get("_registry", ())
    array, host_array = _array_type(), sys.modules["numpy"].ndarray
    total, seen, unseen = 0, set(), [tree]
    while unseen:
        item = unseen.pop()
        if (kind := type(item)) is array or kind is host_array:
            total += item.nbytes
        elif id(item) not in seen and (issubclass(kind, tuple | list | dict) or kind in nodes):
            seen.add(id(item))
            unseen += gc.get_referents(item)
    return total


def path_to_small_array(tree: Any, depth: int = MAX_RESULT_DEPTH) -> Path | None:
    """Looks from the end, where metrics are. The state before them is donated to the next run."""
    if type(tree) is _array_type():
        return () if tree.nbytes <= MAX_RESULT_BYTES else None
    container: Any = next((kind for kind in (tuple, list, dict) if issubclass(type(tree), kind)), None)
    if depth and container:
        items = dict.items(tree) if container is dict else enumerate(container.__iter__(tree))
        for key, item in reversed(list(items)[-MAX_RESULT_WIDTH:]):
            if type(key) in (int, str) and (rest := path_to_small_array(item, depth - 1)) is not None:
                read = dict.get if container is dict else container.__getitem__
                return ((type(tree), read, key), *rest)
    return None


def _array_type() -> Any:
    return sys.modules["jax._src.array"].ArrayImpl
