"""Pathways profiler servers: pathwaysutils' own, and a mock for its older releases and for faults."""

import importlib.util
import json
import sys
import time
import urllib.request
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from harness.cloud import Mock
from harness.lab import Arg, Lab, Process, free_port, wait_for
from harness.services import Gcs, listens
from harness.tools import MissingToolError

TOKEN_VARIABLE = "PATHWAYS_PROFILING_AUTH_TOKEN"
HTTP = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def object_url(gcs: Gcs, url: str) -> str:
    return f"http://127.0.0.1:{gcs.port}/{url.removeprefix('gs://')}"


def read_object(gcs: Gcs, url: str) -> bytes:
    with HTTP.open(object_url(gcs, url), timeout=30) as reply:
        return bytes(reply.read())


def _pathwaysutils(lab: Lab, *args: Arg, env: Mapping[str, str]) -> Process:
    if not importlib.util.find_spec("pathwaysutils"):
        raise MissingToolError("pathwaysutils is not installed; it is in requirements-dev.txt")
    script = Path(__file__).with_name("pathways_stubbed.py")
    return lab.spawn(f"pathways-{args[0]}", sys.executable, "-P", script, *args, env=env)


def collect_profile(lab: Lab, address: str, milliseconds: int, log_dir: str, token: str = "") -> Process:
    """pathwaysutils' own client."""
    host, port = address.split(":")
    flags = ["--host", host, "--log_dir", log_dir]
    return _pathwaysutils(lab, "collect", port, milliseconds, *flags, env={TOKEN_VARIABLE: token})


class PathwaysJob:
    """pathwaysutils' own server in a real JAX process, with no Pathways backend behind it."""

    def __init__(self, lab: Lab, gcs: Gcs, env: Mapping[str, str]) -> None:
        port = free_port()
        self.address = f"127.0.0.1:{port}"
        env = {"PATHWAYS_PROFILING_SERVER_HOST": "127.0.0.1", **env}
        self.process = _pathwaysutils(lab, "serve", port, object_url(gcs, ""), env=env)
        self.process.wait_to_say("Uvicorn running", 240)
        wait_for(lambda: listens(port), "the Pathways server")


class PathwaysMock(Mock):
    """Answers as pathwaysutils up to 0.1.11 does, which has no token and cannot run in a test."""

    def __init__(self, gcs: Gcs) -> None:
        super().__init__()
        self.gcs = gcs
        self.windows: list[Any] = []
        self.files = ["client.xplane.pb", "worker.xplane.pb"]
        self.export_seconds = 0
        # What to answer in place of recording, if anything.
        self.at_start: tuple[int, object] | None = None
        # What to answer after recording. `None` hangs up.
        self.at_end: tuple[int, object] | None = (200, {"response": "profiling completed"})

    def answer(self, path: str, headers: Mapping[str, str], body: bytes) -> tuple[int, object] | None:
        asked = json.loads(body or "{}")
        if path != "/profiling":
            return 404, {"detail": "Not Found"}
        if not {"duration_ms", "repository_path"} <= set(asked):
            return 422, {"detail": [{"type": "missing"}]}
        if self.at_start:
            return self.at_start
        self.windows.append(asked)
        time.sleep(asked["duration_ms"] / 1000 + self.export_seconds)
        for name in self.files:
            url = object_url(self.gcs, f"{asked['repository_path']}/plugins/profile/2026_01_01/{name}")
            HTTP.open(urllib.request.Request(url, b"trace", method="PUT"), timeout=30).close()
        return self.at_end
