"""Starts the hook, and then the `sitecustomize` that this one hides. `sliceprof run` puts it on PYTHONPATH.

Every Python that the job starts reads this file, so it has only what all versions understand.
"""

import os
import sys


def _start():  # type: ignore[no-untyped-def]
    here, this = os.path.dirname(os.path.abspath(__file__)), sys.modules[__name__]
    try:
        if sys.hexversion >= 0x030A0000:
            __import__("_sliceprof_hook").install()
    except Exception as error:
        sys.stderr.write("sliceprof: the hook did not start (" + repr(error) + "); the job runs on\n")
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    del sys.modules[__name__]
    try:
        __import__(__name__)
    except ImportError as error:
        if getattr(error, "name", __name__) != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, this)


_start()  # type: ignore[no-untyped-call]
