"""With `SLICEPROF_RUN=1`, starts this interpreter again under `sliceprof run`. `sliceprof.pth` imports it.

Under `run` it also loads the hook where PYTHONPATH did not: a script overwrote that, or Python has `-I`.
"""

import os
import sys
from types import FrameType


def _load_hook(folder: str) -> None:
    path = os.path.join(folder, "python")
    if path not in sys.path and os.path.isdir(path):
        sys.path.insert(0, path)
        # The agent then knows that it need not warn.
        os.makedirs(os.path.join(path, "loaded-by-wheel"), 0o700, exist_ok=True)


def _is_starting() -> bool:
    """A program can also have `.pth` files read later, and must not be started again then."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_globals.get("__name__") != "__main__":
        frame = frame.f_back
    return frame is None and bool(sys.orig_argv)


def _start_again() -> None:
    import shutil
    import sysconfig

    scripts = [
        sysconfig.get_path("scripts"),
        sysconfig.get_path("scripts", "posix_user"),
        *os.get_exec_path(),
    ]
    program = shutil.which("sliceprof", path=os.pathsep.join(scripts))
    if program is None:
        raise FileNotFoundError("the sliceprof command is not on PATH")
    os.execv(program, [program, "run", "--", sys.executable, *sys.orig_argv[1:]])


try:
    if not _is_starting():
        pass
    elif (_folder := os.environ.get("SLICEPROF_HOOK_DIR")) is not None:
        if _folder:
            _load_hook(_folder)
    elif os.environ["SLICEPROF_RUN"].lower() not in ("", "0", "false"):
        _start_again()
except Exception as error:
    sys.stderr.write(f"sliceprof: the hook did not start ({error}); the job runs on, unwatched\n")
