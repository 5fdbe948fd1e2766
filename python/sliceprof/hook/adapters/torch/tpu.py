"""TorchTPU embeds XLA's profiler server, whose traces XProf shows. It allows a process only one."""

import sys
import threading
from typing import Any

from ... import guard, ports
from ...faults import shielded
from ...wrappers import watched
from .. import torch_profilers

FAILURE = "cannot give the profiler to the job"


class Profiler:
    """Has the server for as long as the job does not want it."""

    def __init__(self, api: Any) -> None:
        self._start, self._stop = api.start_profiler_server, api.stop_profiler_server
        self._lock, self._is_serving = threading.Lock(), False
        self._is_the_jobs = api._profiler_server is not None
        api.start_profiler_server = watched(self._start, shielded(self._give_up_server, FAILURE))
        api.start_trace_backend = watched(api.start_trace_backend, shielded(self._claim, FAILURE))
        api.stop_trace_backend = watched(api.stop_trace_backend, after=shielded(self._release, FAILURE))
        # On a TPU, `torch.profiler` takes XLA's profiler too.
        torch_profilers.on_claim.append(self._claim)
        torch_profilers.on_release.append(self._release)
        guard.follow_agent()

    def start_server(self, port: int) -> None:
        with self._lock:
            if self._is_the_jobs:
                raise OSError("the job has started its own, and TorchTPU allows one")
            self._start(port)
            self._is_serving = True

    def _give_up_server(self, port: object = None) -> None:
        self._claim()
        with self._lock:
            self._is_the_jobs = True
            if self._is_serving:
                self._is_serving = False
                self._stop()
        self._release()
        ports.vacate(port, reuses_address=True)

    def _claim(self, *_: object) -> bool:
        guard.end_capture()
        return True

    def _release(self, *_: object) -> None:
        guard.allow_captures()


def profiler() -> Profiler | None:
    """`None` for a release that has none, which leaves PyTorch's own profiler."""
    api = sys.modules.get("torch_tpu._internal.profiler._impl")
    names = ("start_profiler_server", "stop_profiler_server", "start_trace_backend", "stop_trace_backend")
    return Profiler(api) if all(hasattr(api, name) for name in (*names, "_profiler_server")) else None
