"""Google Cloud on loopback: a metadata server, the Cloud TPU API, and TPU workers."""

import contextlib
import json
import socket
import socketserver
import threading
from collections.abc import Mapping, Sequence
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Self

from harness.lab import Lab, free_port


class Mock:
    """An HTTP server on a thread. It runs inside a `with` block."""

    def __init__(self) -> None:
        mock = self

        class Handler(BaseHTTPRequestHandler):
            def serve(self) -> None:
                body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                mock.paths.append(self.path)
                headers = {name.lower(): value for name, value in self.headers.items()}
                if (answer := mock.answer(self.path, headers, body)) is None:
                    return
                status, reply = answer
                data = (reply if isinstance(reply, str) else json.dumps(reply)).encode()
                self.send_response(status)
                self.send_header("Content-Length", str(len(data)))
                self.end_headers()
                self.wfile.write(data)

            do_GET = do_POST = serve

            def log_message(self, format: str, *args: Any) -> None:
                pass

        self.paths: list[str] = []
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.address = f"127.0.0.1:{self._server.server_port}"

    def answer(self, path: str, headers: Mapping[str, str], body: bytes) -> tuple[int, object] | None:
        """A status with text or JSON, or `None` to hang up."""
        raise NotImplementedError

    def __enter__(self) -> Self:
        threading.Thread(target=self._server.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._server.shutdown()
        self._server.server_close()


class Cloud(Mock):
    """One VM's metadata server, and the Cloud TPU API. `env` points every client at it."""

    token = "lab-oauth-token-not-a-secret"
    project, zone = "lab-project", "us-central2-b"

    def __init__(self, lab: Lab) -> None:
        super().__init__()
        self.metadata = {"project/project-id": self.project, "instance/zone": f"projects/1/zones/{self.zone}"}
        self.nodes: dict[str, tuple[int, object]] = {}
        # How many more requests are refused, and with what.
        self.outage, self.outage_status = 0, 503
        self.env = {
            "GCE_METADATA_HOST": self.address,
            "GCE_METADATA_IP": self.address,
            "CLOUDSDK_API_ENDPOINT_OVERRIDES_TPU": f"http://{self.address}/",
            # Keeps a developer's own gcloud login out of the test.
            "HOME": str(lab.folder),
        }

    def node_path(self, name: str, project: str = project, zone: str = zone) -> str:
        return f"/v2/projects/{project}/locations/{zone}/nodes/{name}"

    def add_tpu(self, name: str, hosts: Sequence[str], state: str = "READY", **where: str) -> None:
        endpoints = [{"ipAddress": host, "port": 8470, "accessConfig": {}} for host in hosts]
        self.nodes[self.node_path(name, **where)] = (200, {"state": state, "networkEndpoints": endpoints})

    def become_worker(self, tpu: str, endpoints: Sequence[str], worker: int, **tpu_env: object) -> None:
        attributes = {
            "instance-id": tpu,
            "worker-network-endpoints": ",".join(endpoints),
            "agent-worker-number": str(worker),
            "tpu-env": "".join(
                f"{key}: '{value}'\n" for key, value in ({"ZONE": self.zone} | tpu_env).items()
            ),
        }
        self.metadata |= {f"instance/attributes/{key}": value for key, value in attributes.items()}

    def answer(self, path: str, headers: Mapping[str, str], body: bytes) -> tuple[int, object]:
        if self.outage:
            self.outage -= 1
            return self.outage_status, "starting"
        if path.startswith("/v2/"):
            if headers.get("authorization") != f"Bearer {self.token}":
                return 401, {"error": {"message": "no valid credentials"}}
            return self.nodes.get(path, (404, {"error": {"message": "not found"}}))
        if headers.get("metadata-flavor") != "Google":
            return 403, "Missing Metadata-Flavor:Google header"
        key = path.removeprefix("/computeMetadata/v1/").partition("?")[0]
        if key == "instance/service-accounts/default/token":
            return 200, {"access_token": self.token, "expires_in": 3600, "token_type": "Bearer"}
        return (200, self.metadata[key]) if key in self.metadata else (404, "not found")


class Workers(contextlib.ExitStack):
    """Puts each profiler behind the same well-known port, on a loopback address of its own."""

    def __init__(self, profilers: Sequence[str], port: int) -> None:
        super().__init__()
        high, low = divmod(free_port(), 256)
        # Descending, as a slice's addresses are in no order.
        self.hosts = [f"127.{high}.{low}.{len(profilers) - place}" for place in range(len(profilers))]
        self.addresses = [f"{host}:{port}" for host in self.hosts]
        for host, profiler in zip(self.hosts, profilers, strict=True):
            relay = self.enter_context(_Relay((host, port), profiler))
            threading.Thread(target=relay.serve_forever, args=[0.02], daemon=True).start()
            self.callback(relay.shutdown)


class _Relay(socketserver.ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True

    def __init__(self, address: tuple[str, int], profiler: str) -> None:
        super().__init__(address, socketserver.BaseRequestHandler)
        host, _, port = profiler.rpartition(":")
        self.profiler = (host, int(port))

    def finish_request(self, request: Any, client_address: Any) -> None:
        with socket.create_connection(self.profiler) as profiler:
            threading.Thread(target=_pump, args=[profiler, request], daemon=True).start()
            _pump(request, profiler)


def _pump(source: socket.socket, sink: socket.socket) -> None:
    with contextlib.suppress(OSError):
        sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while data := source.recv(1 << 16):
            sink.sendall(data)
        sink.shutdown(socket.SHUT_RDWR)
