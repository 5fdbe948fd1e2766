"""Starts the hook, and then the `sitecustomize` that this one hides. `sliceprof run` puts it on PYTHONPATH.

Every Python that the job starts reads this file, so it has only what all versions understand.
"""

import os
import sys


def _start():  # type: ignore[no-untyped-def]
    here = os.path.dirname(os.path.abspath(__file__))
    try:
        if sys.hexversion >= 0x030A0000:
            __import__("_sliceprof_hook").install()
    except Exception as error:
        sys.stderr.write("sliceprof: the hook did not start (" + repr(error) + "); the job runs on\n")
    sys.path[:] = [entry for entry in sys.path if os.path.normpath(entry) != here]
    sys.path_importer_cache.pop(here, None)
    # Python 2 empties a module that nothing refers to.
    _this = sys.modules.pop(__name__)
    # Where there is no other, `site` gets the ImportError that it would have got alone.
    __import__(__name__)


_start()  # type: ignore[no-untyped-call]
