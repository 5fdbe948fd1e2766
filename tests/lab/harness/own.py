"""Jobs that have no coordinator but their own, on hosts that share nothing."""

import contextlib
import re
from collections.abc import Iterator, Sequence

from harness.lab import Arg, Lab, Process, wait_for
from harness.namespaces import Namespace
from harness.run import end_agents
from harness.tools import need, need_root

SUMMARY = re.compile(
    r"sliceprof: job \S+ (ended|failed|was stopped)( on this host)? after .* Goodput \d+%.*\n"
)


def said(process: Process) -> list[str]:
    """sliceprof's lines in a job's log."""
    return re.findall(r"^sliceprof: (.*)", process.stderr, re.MULTILINE)


def wait_for_line(process: Process, pattern: str, seconds: float = 120) -> str:
    """Unlike `wait_to_say`, it goes on after the process has ended: its agent may still write."""
    return wait_for(
        lambda: next((one for one in said(process) if re.search(pattern, one)), None), pattern, seconds
    )


def without_summary(process: Process) -> str:
    return SUMMARY.sub("", process.stderr)


@contextlib.contextmanager
def separate_homes(lab: Lab, count: int) -> Iterator[list[Lab]]:
    """Hosts on one network, each with its own state."""
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(Lab(lab.folder / f"host{n}", lab.binaries)) for n in range(count)]


class Host(Namespace):
    """It has a name of its own too, which Gloo resolves to choose its address."""

    def __init__(self, parent: Lab, number: int, names: str) -> None:
        super().__init__(parent, f"host{number}")
        self.hostname, self.address = f"host{number}", f"10.97.0.{number + 1}"
        (self.folder / "hosts").write_text(names)
        self.cleanups.append(end_agents)

    def run(self, *command: Arg, flags: Sequence[Arg] = (), clock_error_ms: float = 0) -> Process:
        become = f'hostname {self.hostname} && mount --bind "$0" /etc/hosts && exec "$@"'
        own: list[Arg] = [need("unshare"), "--uts", "sh", "-c", become, self.folder / "hosts"]
        sliceprof: list[Arg] = [self.binaries / "sliceprof", "run", *flags, "--"]
        return self.spawn("run", *own, *sliceprof, *command, env=self.wrong_clock(clock_error_ms))


@contextlib.contextmanager
def network(lab: Lab, count: int) -> Iterator[list[Host]]:
    """Network namespaces on one bridge."""
    need_root("network namespaces")
    names = "127.0.0.1 localhost\n" + "".join(f"10.97.0.{n + 1} host{n}\n" for n in range(count))
    with contextlib.ExitStack() as stack:
        switch = stack.enter_context(Namespace(lab, "switch"))
        switch.ip("link add name bridge up type bridge")
        hosts = [stack.enter_context(Host(lab, number, names)) for number in range(count)]
        for host in hosts:
            switch.ip(
                f"link add name {host.hostname} up master bridge type veth peer name cable netns {host.name}"
            )
            host.ip(f"address add {host.address}/24 dev cable")
            host.ip("link set cable up")
        yield hosts
