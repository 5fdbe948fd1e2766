"""The real XProf server, asked what its own pages ask."""

import gzip
import json
import urllib.parse
import urllib.request
from pathlib import Path
from typing import Any

from harness.lab import Lab, free_port, wait_for
from harness.services import listens
from harness.tools import need


class XProf:
    def __init__(self, lab: Lab, logdir: Path) -> None:
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        flags = ["--logdir", str(logdir), "--port", str(port), "--grpc_port", str(free_port())]
        self.process = lab.spawn("xprof", need("xprof"), *flags)
        wait_for(lambda: listens(port), "XProf", 120, every=0.1)

    def get(self, route: str, **query: str) -> Any:
        url = f"{self.url}/data/plugin/profile/{route}?{urllib.parse.urlencode(query)}"
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=120) as reply:
            body = reply.read()
        return json.loads(gzip.decompress(body) if body[:2] == b"\x1f\x8b" else body)

    def runs(self) -> list[str]:
        return list(self.get("runs"))

    def hosts(self, run: str) -> list[str]:
        return sorted(host["hostname"] for host in self.get("hosts", run=run, tag="trace_viewer@"))

    def overview(self, run: str) -> Any:
        return self.get("data", run=run, tag="overview_page", host="ALL_HOSTS")

    def trace_events(self, run: str) -> list[Any]:
        """The events of the trace viewer with all hosts chosen."""
        return list(
            self.get("data", run=run, tag="trace_viewer@", hosts=",".join(self.hosts(run)))["traceEvents"]
        )
