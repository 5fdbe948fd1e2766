"""Sees each program that JAX dispatches, by jaxlib's post-call hook.

JAX puts its own check there under `jax_debug_nans` and `jax_debug_infs`, for the process or for one thread.
The slot is shared: JAX's check runs exactly when it would alone.
"""

import importlib
import sys
from collections.abc import Callable
from typing import Any

from ... import BRIDGE, link
from ...faults import shielded
from ...wrappers import watched

# It takes the function, its arguments and keywords, and its output.
Hook = Callable[[Any, Any, Any, Any], None]


class _SharedSlot:
    """Stands for the slot in JAX's Python, and fills it where JAX would empty it."""

    def __init__(self, slot: Any, shared: dict[Hook | None, Hook]) -> None:
        self._slot, self._shared = slot, shared
        self.set_global(slot.get_global())
        # A thread's own value hides the global one for good, so set it only where JAX has.
        if slot.value is not slot.get_global():
            self.set_local(slot.value)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._slot, name)

    def set_global(self, theirs: Hook | None) -> None:
        self._slot.set_global(self._shared.get(theirs, theirs))

    def set_local(self, theirs: Hook | None) -> None:
        self._slot.set_local(self._shared.get(theirs, theirs))


def watch(ours: Hook) -> None:
    api: Any = importlib.import_module("jax._src.api")
    check = api._nan_check_posthook
    api._nan_check_posthook = watched(check, after=lambda _, *call: ours(*call))
    shared = {None: ours, check: api._nan_check_posthook}
    if hasattr(api, "_post_hook_state"):
        api._post_hook_state = _SharedSlot(api._post_hook_state, shared)
    else:
        _share_plain_slot(sys.modules["jax._src.lib"].jax_jit, shared)

    # A program's first run, and every run of one with host callbacks, go through Python and miss the slot.
    executable = importlib.import_module("jax._src.interpreters.pxla").ExecuteReplicated
    executable.__call__ = watched(
        executable.__call__, after=lambda output, program, *args: ours(program, args, None, output)
    )


def _share_plain_slot(jax_jit: Any, shared: dict[Hook | None, Hook]) -> None:
    """In older releases it is an attribute, and a thread's empty slot falls back on the global one."""
    state, local, ours = jax_jit.global_state(), jax_jit.thread_local_state(), shared[None]
    state.post_hook = shared.get(state.post_hook, state.post_hook)
    local.post_hook = local.post_hook and shared.get(local.post_hook, local.post_hook)

    def refill() -> None:
        if state.post_hook is None:
            state.post_hook = ours

    link.on_tick("dispatches", refill)


def release_when_asked(release: Callable[[bool], object]) -> None:
    """The job must not find the hook's results among its arrays, nor a backend kept alive by them.

    `release` is told whether to let go of those that are not ready too.
    """
    bridge: Any = sys.modules[BRIDGE]
    client, failure = type(bridge._default_backend), "cannot let go of the job's results"
    for name in ("live_arrays", "heap_profile"):
        setattr(client, name, watched(getattr(client, name), shielded(lambda _: release(False), failure)))
    bridge._clear_backends = watched(bridge._clear_backends, shielded(lambda: release(True), failure))
