"""Runs pathwaysutils without Pathways: `serve PORT BUCKETS_URL`, `train BUCKETS_URL FILE`, or `collect …`.

No gs:// path may reach JAX, whose writer would ask the real metadata server for a token. So JAX traces to a
temporary folder, and this script copies the files to the lab's bucket.
"""

import concurrent.futures
import importlib
import importlib.metadata
import sys
import tempfile
import time
import urllib.request
from pathlib import Path
from typing import Any
from unittest import mock

# Older servers call JAX directly, past the stubs below.
VERSION = "0.1.14"


class NoBackend:
    def __init__(self, program: str) -> None:
        print(program, flush=True)

    def call(self, **_: object) -> tuple[tuple[()], "concurrent.futures.Future[None]"]:
        done: concurrent.futures.Future[None] = concurrent.futures.Future()
        done.set_result(None)
        return (), done


def stub(buckets_url: str) -> Any:
    profiling: Any = importlib.import_module("pathwaysutils.profiling")
    start_trace, stop_trace = profiling._original_start_trace, profiling._original_stop_trace
    open_traces: list[tuple[str, Path]] = []

    def start_locally(log_dir: str, **options: object) -> None:
        folder = Path(tempfile.mkdtemp())
        start_trace(folder, **options)
        open_traces.append((log_dir.removeprefix("gs://"), folder))
        print("tracing", flush=True)

    def stop_and_copy() -> None:
        stop_trace()
        prefix, folder = open_traces.pop()
        for file in folder.glob("plugins/profile/*/*"):
            url = f"{buckets_url}{prefix}/{file.relative_to(folder)}"
            urllib.request.urlopen(urllib.request.Request(url, file.read_bytes(), method="PUT")).close()

    profiling.plugin_executable.PluginExecutable = NoBackend
    profiling._original_start_trace, profiling._original_stop_trace = start_locally, stop_and_copy
    return profiling


def train(buckets_url: str, trace_on: Path) -> None:
    """What `pathwaysutils.initialize` leaves a client with. It traces itself once `trace_on` exists."""
    profiling = stub(buckets_url)
    profiling.monkey_patch_jax()
    jax = profiling.jax
    step, weights = jax.jit(lambda weights: weights @ weights), jax.numpy.eye(64)
    while not trace_on.exists():
        weights = step(weights).block_until_ready()
        time.sleep(0.02)
    jax.profiler.start_trace(trace_on.read_text())
    jax.profiler.stop_trace()


def serve(port: int, buckets_url: str) -> None:
    profiling = stub(buckets_url)
    profiling.start_server(port)
    ones = profiling.jnp.ones((64, 64))
    while True:
        (ones @ ones).block_until_ready()
        time.sleep(0.02)


if __name__ == "__main__":
    if (found := importlib.metadata.version("pathwaysutils")) != VERSION:
        sys.exit(f"the stubs are for pathwaysutils {VERSION}, not {found}")
    # It would load Google's client libraries.
    sys.modules["pathwaysutils._initialize"] = mock.Mock()
    if (command := sys.argv.pop(1)) == "serve":
        serve(int(sys.argv[1]), sys.argv[2])
    elif command == "train":
        train(sys.argv[1], Path(sys.argv[2]))
    else:
        importlib.import_module("pathwaysutils.collect_profile").main()
