"""Holds one process's connections to a low rate, inside a network namespace."""

import contextlib
import os
import subprocess
from collections.abc import Collection, Iterator
from pathlib import Path

from harness import CannotRunHereError, Lab, MissingToolError, need
from harness.namespaces import Namespace

ESTABLISHED = "01"


@contextlib.contextmanager
def own_network(lab: Lab, label: str) -> Iterator[Lab]:
    """A lab in a new network namespace where one can be made, and else a plain one."""
    try:
        inner: Lab = Namespace(lab, label)
    except (MissingToolError, subprocess.CalledProcessError):
        inner = Lab(lab.folder / label, lab.binaries)
    with inner:
        yield inner


@contextlib.contextmanager
def throttled(lab: Lab, pid: int, bits_per_second: int, spared_ports: Collection[int]) -> Iterator[None]:
    """Both directions of all the process's present connections share the rate."""
    if not isinstance(lab, Namespace):
        raise CannotRunHereError("slowing a link needs root, for a network namespace")
    tc = [need("tc"), "-n", lab.name]
    commands = [
        "qdisc add dev lo root handle 1: htb",
        f"class add dev lo parent 1: classid 1:1 htb rate {bits_per_second}bit quantum 65536",
    ]
    for near, far in _connections(pid):
        if near not in spared_ports and far not in spared_ports:
            commands += [
                "filter add dev lo parent 1: protocol ip u32 "
                f"match ip sport {source} 0xffff match ip dport {sink} 0xffff flowid 1:1"
                for source, sink in [(near, far), (far, near)]
            ]
    try:
        subprocess.run([*tc, "-batch", "-"], input="\n".join(commands) + "\n", text=True, check=True)
        yield
    finally:
        subprocess.run([*tc, "qdisc", "del", "dev", "lo", "root"], check=False)


def _connections(pid: int) -> Iterator[tuple[int, int]]:
    """The local and the remote port of each."""
    sockets = set()
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            sockets.add(os.readlink(descriptor))
    for line in Path(f"/proc/{pid}/net/tcp").read_text().splitlines()[1:]:
        _, local, remote, state, *rest = line.split()
        if state == ESTABLISHED and f"socket:[{rest[5]}]" in sockets:
            yield int(local[-4:], 16), int(remote[-4:], 16)
