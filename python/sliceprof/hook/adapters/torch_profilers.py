"""Follows the job's own use of PyTorch's profiler. Two sessions that overlap end the process with SIGSEGV."""

from __future__ import annotations

import sys
from _thread import get_ident

from ..faults import hide_hook, say_once, shielded
from ..wrappers import named_after

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

# Every Python entry to the profiler calls these, by their names in its own module.
_ENTRIES = {
    "torch.autograd.profiler": ("_prepare_profiler", "_enable_profiler", "_disable_profiler"),
    "torch.autograd.profiler_legacy": ("_enable_profiler_legacy", "_disable_profiler_legacy"),
}
FAILURE = "cannot give the profiler to the job"

is_taken = False
"""The job has a session, if only one that is warming up."""
own_thread: int | None = None
"""The thread, while it makes the hook's own calls."""
on_claim: list[Callable[[], bool]] = []
"""Each ends a capture, and says whether the profiler is now free."""
on_release: list[Callable[[], None]] = []
_is_refused = False


class _NoResult:
    """What a session gives that never ran."""

    def save(self, path: str) -> None:
        with open(path, "w") as file:
            file.write('{"traceEvents": []}\n')

    def __getattr__(self, name: str) -> Callable[[], object]:
        return int if name.startswith("trace_start") else list


def watch() -> None:
    for module, names in _ENTRIES.items():
        functions = vars(sys.modules[module]) if module in sys.modules else {}
        for name in filter(functions.__contains__, names):
            functions[name] = named_after(functions[name], _guarded(functions[name], name))


def _guarded(native: Callable[..., Any], name: str) -> Callable[..., Any]:
    is_end = name.startswith("_disable")

    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            if own_thread == get_ident():
                return native(*args, **kwargs)
            if not is_taken and not is_end:
                shielded(_claim, FAILURE)(name)
            if _is_refused:
                return (_NoResult() if name == "_disable_profiler" else []) if is_end else None
            return native(*args, **kwargs)
        except BaseException as error:
            hide_hook(error)
            raise
        finally:
            if is_end and own_thread != get_ident():
                shielded(_release, FAILURE)()

    return call


def _claim(entry: str) -> None:
    global is_taken, _is_refused
    is_taken = True
    _is_refused = False in [end_capture() for end_capture in on_claim]
    if _is_refused:
        say_once("clash", "the job's own trace is empty, because a capture had the profiler")
    elif entry == "_enable_profiler":
        # The caller has set this flag already, and the end of a capture clears it.
        sys.modules["torch.autograd.profiler"]._run_on_profiler_start()


def _release() -> None:
    global is_taken, _is_refused
    is_taken = _is_refused = False
    for released in on_release:
        released()
