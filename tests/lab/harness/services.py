"""Real etcd and object stores on loopback."""

import json
import socket
import subprocess
import sys

from harness.lab import ROOT, Arg, Lab, free_port, wait_for
from harness.tools import need

BUCKET = "traces"


def listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class Etcd:
    def __init__(self, lab: Lab, *flags: Arg, scheme: str = "http") -> None:
        self.url, peer = f"{scheme}://127.0.0.1:{free_port()}", f"http://127.0.0.1:{free_port()}"
        clients = ["--listen-client-urls", self.url, "--advertise-client-urls", self.url]
        peers = [
            "--listen-peer-urls",
            peer,
            "--initial-advertise-peer-urls",
            peer,
            f"--initial-cluster=default={peer}",
        ]
        self.process = lab.spawn(
            "etcd", need("etcd"), "--data-dir", lab.folder / "etcd", *clients, *peers, *flags
        )
        self.process.wait_to_say("ready to serve client requests")


class S3:
    """MinIO. `env` holds an explicit endpoint and key, so no client looks for a metadata server."""

    url = f"s3://{BUCKET}"
    secret = "lab-not-a-secret"

    def __init__(self, lab: Lab) -> None:
        self.port = free_port()
        endpoint = f"http://127.0.0.1:{self.port}"
        self.env = {
            "AWS_ENDPOINT": endpoint,
            "AWS_REGION": "us-east-1",
            "AWS_ACCESS_KEY_ID": "lab",
            "AWS_SECRET_ACCESS_KEY": self.secret,
        }
        settings = {"MINIO_ROOT_USER": "lab", "MINIO_ROOT_PASSWORD": self.secret, "HOME": str(lab.folder)}
        settings |= {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off"}
        serve: list[Arg] = [
            need("minio"),
            "server",
            "--address",
            f"127.0.0.1:{self.port}",
            lab.folder / "minio",
        ]
        self.process = lab.spawn("minio", *serve, env=settings)
        create = self.curl("-XPUT")
        wait_for(lambda: subprocess.run(create, env=lab.env, check=False).returncode == 0, "MinIO", every=0.2)

    def curl(self, *flags: Arg, path: str = "") -> list[str]:
        """The command for one signed request."""
        signed = ["--aws-sigv4", "aws:amz:us-east-1:s3", "--user", f"lab:{self.secret}"]
        signed += ["-Hx-amz-content-sha256:UNSIGNED-PAYLOAD", f"http://127.0.0.1:{self.port}/{BUCKET}/{path}"]
        return [need("curl"), "-fs", "--noproxy", "*", *map(str, flags), *signed]


class Gcs:
    """`tests/lab/cluster/gcs_server.py`, which speaks the part of the XML API that object_store uses."""

    url = f"gs://{BUCKET}"

    def __init__(self, lab: Lab) -> None:
        self.port, data = free_port(), lab.folder / "gcs"
        data.mkdir()
        self.process = lab.spawn(
            "gcs", sys.executable, ROOT / "tests/lab/cluster/gcs_server.py", self.port, data, BUCKET
        )
        account = {"gcs_base_url": f"http://127.0.0.1:{self.port}", "disable_oauth": True}
        account |= dict.fromkeys(["client_email", "private_key", "private_key_id"], "")
        self.env = {"GOOGLE_ALLOW_HTTP": "true", "GOOGLE_SERVICE_ACCOUNT_KEY": json.dumps(account)}
        # For a process that is to find its own credentials. HOME keeps a developer's login out.
        self.endpoint = {"GOOGLE_BASE_URL": f"http://127.0.0.1:{self.port}", "HOME": str(lab.folder)}
        self._faults = data / "faults.json"
        self.process.wait_to_say("listening")

    def set_faults(self, **faults: object) -> None:
        draft = self._faults.with_suffix(".tmp")
        draft.write_text(json.dumps(faults))
        draft.replace(self._faults)

    def throttled(self) -> list[float]:
        """When it answered 429."""
        return [float(line) for line in self.process.stdout.split("\n")[:-1]]
