"""Watches `jax.distributed.initialize`, where a job that lacks a host waits before it has any device."""

from __future__ import annotations

import sys

from ..faults import shielded
from ..wrappers import watched

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

FAILURE = "cannot watch the job's rendezvous"
OLD_GET_TIMEOUT_MS = 50


def watch(distributed: Any) -> None:
    """`distributed` is `jax._src.distributed`. By the time that it makes its client, it knows the rank."""
    native = vars(distributed).get("_jax") or distributed.xla_extension

    def before_connecting(*_: Any, **__: Any) -> None:
        from .. import frames, startup

        state, where = distributed.global_state, frames.place(frames.walk(sys._getframe()))
        startup.joining(state.process_id, state.num_processes, f"jax.distributed.initialize, in {where}")

    def after_connecting(_: None, state: Any, *__: Any, **___: Any) -> None:
        from .. import startup

        startup.joining(state.process_id, state.num_processes, None)
        _offer_store(state)
        _watch_preemptions(type(state.preemption_sync_manager))

    make_client, initialize = native.get_distributed_runtime_client, distributed.State.initialize
    native.get_distributed_runtime_client = watched(make_client, after=shielded(before_connecting, FAILURE))
    distributed.State.initialize = watched(initialize, after=shielded(after_connecting, FAILURE))


def _offer_store(state: Any) -> None:
    """The client is looked up for each call, so that `jax.distributed.shutdown` frees it as usual."""
    from .. import rendezvous

    def get(key: str) -> Any:
        client = state.client
        try:
            if hasattr(client, "key_value_try_get"):
                return client.key_value_try_get(key)
            return client.blocking_key_value_get(key, OLD_GET_TIMEOUT_MS)
        except Exception as error:
            if str(error).startswith(("NOT_FOUND", "DEADLINE_EXCEEDED")):
                return None
            raise

    host = state.coordinator_address.rpartition(":")[0]
    store = rendezvous.Store(lambda key, value: state.client.key_value_set(key, value), get)
    rendezvous.offer(store, state.process_id, state.num_processes, host)


def _watch_preemptions(manager: Any) -> None:
    from .. import exits

    def note(is_reached: object, *_: Any, **__: Any) -> None:
        if is_reached is True:
            exits.note_preemption()

    if hasattr(manager, "reached_sync_point"):
        manager.reached_sync_point = watched(manager.reached_sync_point, after=note)
