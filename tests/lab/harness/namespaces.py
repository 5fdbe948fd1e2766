"""Hosts in network namespaces of their own, behind slow links. Needs root, vde-switch and vde-wirefilter."""

import os
import subprocess
from collections.abc import Mapping
from typing import Self

from harness.lab import Arg, Lab, Process, wait_for
from harness.tools import need, need_root


class Namespace(Lab):
    """A lab whose processes see only this namespace's network."""

    def __init__(self, parent: Lab, label: str, subnet: str = "") -> None:
        super().__init__(parent.folder / label, parent.binaries)
        self.name = f"sliceprof-{os.getpid()}-{label}"
        self.gateway, self.address = f"{subnet}.1", f"{subnet}.2"
        subprocess.run([need("ip"), "netns", "add", self.name], check=True)
        self.ip("link set lo up")

    def __exit__(self, *_: object) -> None:
        super().__exit__()
        subprocess.run([need("ip"), "netns", "delete", self.name], check=False)

    def ip(self, command: str, check: bool = True) -> bool:
        line = [need("ip"), "-n", self.name, *command.split()]
        return subprocess.run(line, check=check, capture_output=True).returncode == 0

    def spawn(
        self, name: str, *argv: Arg, env: Mapping[str, str] | None = None, stdin: bytes | None = None
    ) -> Process:
        return super().spawn(name, need("ip"), "netns", "exec", self.name, *argv, env=env, stdin=stdin)


class SlowNetwork:
    """A hub, and one link from it to each host that delays both directions."""

    def __init__(self, lab: Lab, hosts: int, delay_ms: float, jitter_ms: float) -> None:
        need_root("network namespaces")
        self._switch, self._filter = need("vde_switch"), need("wirefilter")
        self._delay = f"{delay_ms}+{jitter_ms}"
        self.hub = Namespace(lab, "hub")
        self.hosts = [Namespace(lab, f"host{n}", f"10.99.{n}") for n in range(hosts)]

    def __enter__(self) -> Self:
        try:
            for number, host in enumerate(self.hosts):
                self._link(f"near{number}", f"far{number}", host)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        for namespace in [*self.hosts, self.hub]:
            namespace.__exit__()

    def _link(self, near: str, far: str, host: Namespace) -> None:
        socket = self.hub.folder / near
        # Both programs end when their input does.
        with_input = ["sh", "-c", 'sleep infinity | "$@"', "sh"]
        self.hub.spawn("switch", *with_input, self._switch, "--hub", "--tap", near, "--sock", socket)
        wait_for((socket / "ctl").exists, "the switch")
        self.hub.spawn("filter", *with_input, self._filter, "-v", f"{socket}:tap://{far}", "-d", self._delay)
        wait_for(lambda: self.hub.ip(f"link set {far} netns {host.name}", check=False), "the link")
        for namespace, device, address in [(self.hub, near, host.gateway), (host, far, host.address)]:
            namespace.ip(f"address add {address}/24 dev {device}")
            namespace.ip(f"link set {device} up")
