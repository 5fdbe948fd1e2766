"""A real Kubernetes from `tests/lab/cluster`, with or without kubelets, and sliceprof set up on it."""

import http.client
import json
import ssl
import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from harness.lab import ROOT, Arg, Lab, free_port, wait_for
from harness.product import Agent, Coordinator
from harness.tools import CannotRunHereError, need, need_root

CHART = ROOT / "charts/sliceprof"
CRDS = CHART / "crds/sliceprof.yaml"
SYSTEM = "sliceprof"
ROOTS = {
    "pods": "api/v1",
    "events": "api/v1",
    "services": "api/v1",
    "namespaces": "api/v1",
    "serviceaccounts": "api/v1",
    "jobs": "apis/batch/v1",
    "statefulsets": "apis/apps/v1",
    "jobsets": "apis/jobset.x-k8s.io/v1alpha2",
    "leaderworkersets": "apis/leaderworkerset.x-k8s.io/v1",
    "rayclusters": "apis/ray.io/v1",
    "profilecaptures": "apis/sliceprof.dev/v1alpha1",
    "profileschedules": "apis/sliceprof.dev/v1alpha1",
}
POD_SPEC = {"containers": [{"name": "main", "image": "localhost/none:1"}]}


class ApiError(Exception):
    """The API server, kubectl or helm refused."""


class Kubernetes:
    """Use it in a `with`, which takes the cluster down again whatever happens."""

    def __init__(self, lab: Lab, nodes: int = 0) -> None:
        self.lab, self.nodes = lab, nodes
        need("kube-apiserver")
        if nodes:
            need_root("the lab's kubelets")
            if not Path("/sys/fs/cgroup/memory").is_dir():
                raise CannotRunHereError("the lab's kubelets need cgroup v1, and this machine has v2")
            for program in ["buildah", "containerd", "catatonit", "busybox", "nft", "socat"]:
                need(program)
        # A short path: it will hold Unix sockets.
        self.folder = Path(tempfile.mkdtemp(prefix="k8s-"))
        self.port = _adjacent_ports(3)
        self.pki = self.folder / "control-plane"
        self.env = lab.env | {"LAB_DIR": str(self.folder), "LAB_PORT": str(self.port)}
        self.env |= {
            "KUBECONFIG": str(self.pki / "admin.kubeconfig"),
            "KUBECACHEDIR": str(self.pki / "cache"),
        }
        if nodes:
            self.env.setdefault("LAB_NET", _unused_network(self.port))

    def __enter__(self) -> Self:
        try:
            self.script("control-plane", "up")
            self._tls = ssl.create_default_context(cafile=self.pki / "ca.crt")
            self._tls.load_cert_chain(self.pki / "admin.crt", self.pki / "admin.key")
            if self.nodes:
                self.script("nodes", "up", self.nodes)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.script("control-plane", "down")
        self.folder.rmdir()

    def run(self, *argv: Arg, stdin: str = "") -> str:
        done = subprocess.run(
            list(map(str, argv)),
            env=self.env,
            input=stdin,
            capture_output=True,
            text=True,
            timeout=380,
            check=False,
        )
        if done.returncode:
            raise ApiError(f"{argv}: {done.stdout[-3000:]}{done.stderr[-6000:]}")
        return done.stdout

    def script(self, name: str, *args: Arg) -> str:
        return self.run(ROOT / "tests/lab/cluster" / name, *args)

    def kubectl(self, *args: Arg, stdin: str = "") -> str:
        return self.run(need("kubectl"), *args, stdin=stdin)

    def helm(self, *args: Arg, values: Mapping[str, Any] | None = None) -> str:
        """Runs a command that takes a release and a chart."""
        release: list[Arg] = [SYSTEM, CHART, "--namespace", SYSTEM, "--values", "-"]
        return self.run(need("helm"), *args, *release, stdin=json.dumps(values or {}))

    def apply(self, *objects: Mapping[str, Any], namespace: str = "default") -> None:
        self.kubectl("apply", "-n", namespace, "-f", "-", stdin="".join(map(json.dumps, objects)))

    def connect(self) -> http.client.HTTPSConnection:
        return http.client.HTTPSConnection("127.0.0.1", self.port, context=self._tls, timeout=60)

    def call(
        self, method: str, path: str, body: object = None, over: http.client.HTTPSConnection | None = None
    ) -> Any:
        """One request as the admin; many times quicker than kubectl."""
        connection = over or self.connect()
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        connection.request(method, path, None if body is None else json.dumps(body), {"Content-Type": kind})
        reply = connection.getresponse()
        text = reply.read().decode()
        if not over:
            connection.close()
        if reply.status >= 300:
            raise ApiError(f"{reply.status}: {json.loads(text)['message'] if text.startswith('{') else text}")
        return json.loads(text)

    def install_crds(self, *kinds: str) -> None:
        """Other projects' kinds, with no schema and no controller."""

        def definition(kind: str) -> dict[str, Any]:
            plural = f"{kind.lower()}s"
            _, group, version = ROOTS[plural].split("/")
            schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
            return {
                "apiVersion": "apiextensions.k8s.io/v1",
                "kind": "CustomResourceDefinition",
                "metadata": {"name": f"{plural}.{group}"},
                "spec": {
                    "group": group,
                    "scope": "Namespaced",
                    "names": {"kind": kind, "plural": plural},
                    "versions": [{"name": version, "served": True, "storage": True, "schema": schema}],
                },
            }

        self.apply(*map(definition, kinds))
        self.kubectl("wait", "--for=condition=Established", "crd", "--all")


def _adjacent_ports(count: int) -> int:
    while True:
        first, *rest = [free_port() for _ in range(count)]
        if rest == list(range(first + 1, first + count)):
            return first


def _unused_network(port: int) -> str:
    """Goes by the cluster's port, so that two clusters that start together choose differently."""
    routes = subprocess.run([need("ip"), "route"], capture_output=True, text=True, check=True).stdout
    networks = (f"10.{100 + number % 149}" for number in range(port, port + 149))
    return next(network for network in networks if f"{network}." not in routes)


class Namespace:
    def __init__(
        self, cluster: Kubernetes, name: str, labels: Mapping[str, str] | None = None, exists: bool = False
    ) -> None:
        self.cluster, self.name = cluster, name
        if not exists:
            cluster.call("POST", "/api/v1/namespaces", {"metadata": {"name": name, "labels": labels}})
        wait_for(lambda: self.items("serviceaccounts"), "the default service account", every=0.05)

    def path(self, plural: str, *rest: str) -> str:
        return "/".join(["", ROOTS[plural], "namespaces", self.name, plural, *rest])

    def create(self, kind: str, name: str, spec: object, status: object = None, **metadata: object) -> Any:
        plural = f"{kind.lower()}s"
        body = {
            "apiVersion": ROOTS[plural].split("/", 1)[1],
            "kind": kind,
            "metadata": {"name": name, **metadata},
        }
        return self.cluster.call("POST", self.path(plural), body | {"spec": spec, "status": status})

    def get(self, plural: str, name: str) -> Any:
        return self.cluster.call("GET", self.path(plural, name))

    def items(self, plural: str) -> list[Any]:
        return list(self.cluster.call("GET", self.path(plural))["items"])

    def patch(self, plural: str, name: str, **changes: object) -> None:
        self.cluster.call("PATCH", self.path(plural, name), changes)

    def delete(self, plural: str, name: str, grace: int = 0) -> None:
        self.cluster.call("DELETE", self.path(plural, name), {"gracePeriodSeconds": grace})

    def set_pod_status(self, name: str, **status: object) -> None:
        self.cluster.call("PATCH", self.path("pods", name, "status"), {"status": status})

    def token(self, account: str, audience: str | None, pod: str | None = None) -> Path:
        """A file that holds a token. With no audience it is one for the API server."""
        spec = {"audiences": audience and [audience], "boundObjectRef": pod and {"kind": "Pod", "name": pod}}
        granted = self.cluster.call("POST", self.path("serviceaccounts", account, "token"), {"spec": spec})
        file = self.cluster.lab.folder / f"{self.name}-{account}-{audience}-{pod}.token"
        file.write_text(granted["status"]["token"])
        return file

    def researcher(self, audience: str | None = "sliceprof") -> Path:
        """The token of somebody who may edit this namespace."""
        binding = [
            "rolebinding",
            f"edit-{audience}",
            "--clusterrole=edit",
            f"--serviceaccount={self.name}:default",
        ]
        self.cluster.kubectl("create", "-n", self.name, *binding)
        return self.token("default", audience)

    def status_when(
        self, name: str, plural: str = "profilecaptures", seconds: float = 120, **wanted: object
    ) -> Any:
        """Waits for a status with these values. With none given, waits for the last status."""

        def reached() -> Any:
            status = self.get(plural, name).get("status", {})
            if wanted and wanted.items() <= status.items():
                return status
            if wanted and "conditions" in status:
                raise ApiError(f"{name} ended without reaching {wanted}: {status}")
            return "conditions" in status and status

        return wait_for(reached, f"{name} to reach {wanted or 'its end'}", seconds, every=0.1)

    def events(self, name: str) -> list[str]:
        return [event["reason"] for event in self.items("events") if event["involvedObject"]["name"] == name]


class Installation:
    """A coordinator with no rights but the chart's, and agents for nodes that have no kubelet."""

    def __init__(self, cluster: Kubernetes, *flags: Arg, values: Mapping[str, Any] | None = None) -> None:
        self.cluster, lab = cluster, cluster.lab
        self.system = Namespace(cluster, SYSTEM)
        self.tokens: dict[str, Path] = {}
        roles = cluster.helm("template", "--show-only", "templates/rbac.yaml", values=values)
        cluster.kubectl("apply", "--server-side", "--warnings-as-errors", "-f", CRDS, "-f", "-", stdin=roles)
        cluster.kubectl("wait", "--for=condition=Established", "crd", "--all")
        config = json.loads(cluster.kubectl("config", "view", "--raw", "-o", "json"))
        config["users"][0]["user"] = {"tokenFile": str(self.system.token("sliceprof-coordinator", None))}
        self.env = {"KUBECONFIG": str(lab.folder / "coordinator.kubeconfig")}
        Path(self.env["KUBECONFIG"]).write_text(json.dumps(config))
        # On loopback, only an access file makes the coordinator ask for credentials.
        (lab.folder / "nobody.toml").touch()
        self.coordinator = Coordinator(
            lab,
            *("--kubernetes", "--kubernetes-agent-account", f"{SYSTEM}/sliceprof-agent"),
            *("--access-file", lab.folder / "nobody.toml", *flags),
            logdir=lab.folder / "logs/{namespace}",
            env=self.env,
        )

    def node_token(self, node: str) -> Path:
        spec = POD_SPEC | {"nodeName": node, "serviceAccountName": "sliceprof-agent"}
        self.system.create("Pod", f"agent-{node}", spec)
        self.tokens[node] = self.system.token("sliceprof-agent", "sliceprof-agent", f"agent-{node}")
        return self.tokens[node]

    def agent(self, name: str, token: Path, *flags: Arg) -> Agent:
        return Agent(self.coordinator, name, "--kubernetes", "--token-file", token, *flags)
