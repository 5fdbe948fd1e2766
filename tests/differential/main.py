"""Runs the named programs of this folder, one after another. tests/test_run_differential.py compares them.

Importing JAX is most of a short program's cost. So it is imported once, with no backend, and each program is
a fork that goes on to end as a script does. It runs in a folder of its name, which also gets its output and
its exit status.
"""

import gc
import os
import signal
import sys
import warnings
from pathlib import Path

TIMEOUT_SECS = 200


def fork_for(name):
    """Returns True in the child, and False in the parent once the child has ended."""
    os.mkdir(name)
    if not (child := os.fork()):
        os.chdir(name)
        for descriptor, file in {1: "stdout", 2: "stderr"}.items():
            with open(file, "ab") as output:
                os.dup2(output.fileno(), descriptor)
        return True
    usual = signal.signal(signal.SIGALRM, lambda *_: os.kill(child, signal.SIGKILL))
    signal.alarm(TIMEOUT_SECS)
    Path(name, "status").write_text(str(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])))
    signal.alarm(0)
    signal.signal(signal.SIGALRM, usual)
    return False


def run_each(programs):
    warnings.simplefilter("always", ResourceWarning)
    # Or each program would spend most of its time collecting JAX's modules as it ends.
    gc.freeze()
    for name in sys.argv[1:]:
        if fork_for(name):
            programs[name]()
            break


if __name__ == "__main__":
    import endings
    import habits

    run_each(vars(habits) | vars(endings))
