"""The agent's low-priority work may get no CPU on a host that the job keeps busy."""

import contextlib
import ctypes
import os
from pathlib import Path

from harness import CannotRunHereError, Coordinator, Outcome, StandIn, wait_for

PTRACE_SEIZE, PTRACE_INTERRUPT, PTRACE_DETACH, WAIT_ALL = 0x4206, 0x4207, 17, 0x40000000


def thread_named(process, name):
    for thread in Path(f"/proc/{process.child.pid}/task").iterdir():
        with contextlib.suppress(OSError):
            if (thread / "comm").read_text().strip() == name:
                return int(thread.name)
    return None


@contextlib.contextmanager
def starved(thread):
    """A signal would stop the whole process."""
    ptrace = ctypes.CDLL(None).ptrace
    if ptrace(PTRACE_SEIZE, thread, None, None):
        raise CannotRunHereError("this machine does not let a process trace its children")
    ptrace(PTRACE_INTERRUPT, thread, None, None)
    os.waitpid(thread, WAIT_ALL)
    try:
        yield
    finally:
        ptrace(PTRACE_DETACH, thread, None, None)


def test_a_stored_trace_is_captured_even_if_its_summary_gets_no_cpu(lab):
    coordinator = Coordinator(lab)
    (agent,) = coordinator.agents([StandIn(lab, "--bytes", 100 << 20).address])
    capture = coordinator.start("capture", "--job", "train", "--duration", "300ms", "--json")

    with starved(wait_for(lambda: thread_named(agent.process, "summary"), "the summary", 120, every=0.002)):
        result = Outcome(capture, 120)

    assert result.outcomes == ["captured"], result
    assert "sliceprof report" in result.json["targets"][0]["warnings"][-1]
    wait_for(lambda: not thread_named(agent.process, "summary"), "the summary to be given up")
