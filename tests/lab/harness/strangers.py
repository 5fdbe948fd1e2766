"""Those who have no business with a job: another local user, and another host."""

import sys
from typing import Self

from harness.lab import Arg, Lab, Process
from harness.namespaces import Namespace
from harness.tools import need_root

NOBODY = 65534
# That user may not be able to read our Python or the binary, so both are opened first.
AS_NOBODY = "import http.client, os, socket, sys, encodings.idna\n{}\n" + f"os.setuid({NOBODY})\n" + "{}"


def python_as_another_user(lab: Lab, code: str, *args: Arg, first: str = "") -> Process:
    need_root("other users")
    program = AS_NOBODY.format(first, code)
    return lab.spawn("stranger", sys.executable, "-c", program, *args, env={"TMPDIR": "/tmp"})


def sliceprof_as_another_user(lab: Lab, *args: Arg) -> Process:
    first = "binary = os.open(sys.argv[1], os.O_RDONLY); os.chdir('/')"
    become = "os.execve(binary, sys.argv[1:], os.environ)"
    return python_as_another_user(lab, become, lab.binaries / "sliceprof", *args, first=first)


class TwoHosts:
    """Two network namespaces, joined by a cable."""

    def __init__(self, lab: Lab) -> None:
        need_root("network namespaces")
        self.near, self.far = Namespace(lab, "near", "10.98.0"), Namespace(lab, "far", "10.98.0")

    def __enter__(self) -> Self:
        self.near.ip(f"link add cable type veth peer name cable netns {self.far.name}")
        for host, address in [(self.near, self.far.gateway), (self.far, self.far.address)]:
            host.ip(f"address add {address}/24 dev cable")
            host.ip("link set cable up")
        return self

    def __exit__(self, *_: object) -> None:
        self.near.__exit__()
        self.far.__exit__()
