"""What differs between the releases of JAX, from 0.4.30 on."""

import contextlib
import importlib
import re
import sys
import time
from typing import Any

from sliceprof._agent import log
from sliceprof._options import Tracer

# With this advanced setting JAX writes chunks in another format, and no whole trace.
CONTINUOUS = "enable_continuous_profiling"
DEVICE_TIMEOUT_SECS = 300.0
DEVICE_POLL_SECS = 0.001


def module() -> Any:
    return importlib.import_module("jax")


def version() -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", module().__version__)[:3]))


def profiler() -> Any:
    """jaxlib's own profiler, which takes options in every release and starts no backend."""
    lib = importlib.import_module("jax._src.lib")
    return getattr(lib, "_profiler", None) or lib.xla_client.profiler


def profile_state() -> Any:
    return getattr(sys.modules.get("jax._src.profiler"), "_profile_state", None)


def is_tracing() -> bool:
    """Whether JAX is tracing this process, for us or for the job's own `jax.profiler.start_trace`."""
    # Later releases renamed the field.
    return any(getattr(profile_state(), name, None) is not None for name in ("profile_session", "session"))


def is_on_pathways() -> bool:
    return "proxy" in (module().config.jax_platforms or "")


def is_in_use() -> bool:
    """Many jobs merely import JAX. Asking it about devices starts its backend, which takes their memory."""
    bridge = sys.modules.get("jax._src.xla_bridge")
    return bool(bridge and (bridge.backends_are_initialized() or bridge.distributed.global_state.client))


def options(tracer: Tracer) -> Any:
    made = profiler().ProfileOptions()
    made.host_tracer_level = tracer.host_level
    made.python_tracer_level = tracer.python_level
    made.enable_hlo_proto = tracer.hlo_protos
    advanced = dict(tracer.advanced)
    if advanced.pop(CONTINUOUS, False):
        log.warning("%s is left off: with it JAX writes no whole trace", CONTINUOUS)
    if advanced and hasattr(made, "advanced_configuration"):
        made.advanced_configuration = advanced
    elif advanced:
        log.warning("tracing without the advanced settings, which need JAX 0.6.1")
    return made


def start_trace(folder: str, tracer: Tracer) -> None:
    jax = module()
    if hasattr(jax.profiler, "ProfileOptions"):
        jax.profiler.start_trace(folder, profiler_options=options(tracer))
        return
    # Before 0.6.1 `start_trace` takes no options, and has the Python tracer on.
    jax.devices()
    with (state := profile_state()).lock:
        if state.profile_session is not None:
            raise RuntimeError("the job's own trace has already been started")
        state.profile_session, state.log_dir = profiler().ProfilerSession(options(tracer)), folder


def wait_for_devices() -> None:
    """Waits for the work dispatched so far. Any error in that work is left for the job to meet."""
    deadline = time.monotonic() + DEVICE_TIMEOUT_SECS
    with contextlib.suppress(Exception):
        pending = [array for array in module().live_arrays() if _is_pending(array)] if is_in_use() else []
        # Unlike blocking, polling has a deadline, and does not mind another thread donating the array.
        while pending and time.monotonic() < deadline:
            if _is_pending(pending[-1]):
                time.sleep(DEVICE_POLL_SECS)
            else:
                pending.pop()


def _is_pending(array: Any) -> bool:
    try:
        return not (array.is_deleted() or array.is_ready())
    except Exception:
        return False
