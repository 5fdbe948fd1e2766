"""Records real JAX jobs with planted faults, for the gate to replay. It needs root.

A take is kept once the job's own log shows the fault as it was planted. What sliceprof makes of it plays no
part. The exit status is 1 if a scene gave no such take; its old recording then stays.
"""

import argparse
import contextlib
import fnmatch
import signal
import sys
import tempfile
import traceback
from collections.abc import Sequence
from pathlib import Path

from corpus.link import own_network
from harness import ROOT, Lab
from harness.tools import TOOLS

from recordings import STORED, causes, stalls, streams, traces
from recordings.archive import hide_host_name, pack
from recordings.scene import Stage

STAGES = [*traces.STAGES, *causes.STAGES, *stalls.STAGES, *streams.STAGES]
TAKES = 5
PRIVATE = [ROOT, TOOLS, *(Path(prefix) for prefix in (sys.prefix, sys.base_prefix) if prefix != "/usr")]


def record(stage: Stage, names: Sequence[str], into: Path, keeps_spoilt: bool) -> bool:
    with contextlib.ExitStack() as stack:
        scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="sliceprof-"))
        lab = stack.enter_context(Lab(Path(scratch)))
        if stage.has_own_network:
            lab = stack.enter_context(own_network(lab, "job"))
        job, is_whole = stage.start(lab), True
        for name in names:
            for take in range(TAKES):
                (folder := lab.folder / f"{name}-{take}").mkdir()
                flaw = stage.scenes[name](job, folder)
                print(f"{name}: {flaw or 'recorded'}", file=sys.stderr, flush=True)
                if keeps_spoilt or not flaw:
                    pack(folder, into / f"{name}.tar.xz", [*PRIVATE, Path(scratch)])
                    break
            else:
                is_whole = False
        return is_whole


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"], help="only these, as in 'stall-*'")
    parser.add_argument("--trial", type=Path, metavar="FOLDER", help="put the first take of each there")
    args = parser.parse_args()
    chosen = [
        (stage, [name for name in stage.scenes if any(fnmatch.fnmatch(name, p) for p in args.patterns)])
        for stage in STAGES
    ]
    if not any(names for _, names in chosen):
        parser.error(f"there is no such scene; {STORED} has a file for each")
    # So that the jobs are ended on a plain kill too.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if not args.trial:
        hide_host_name()
    is_whole = True
    for stage, names in chosen:
        try:
            is_whole &= not names or record(stage, names, args.trial or STORED, bool(args.trial))
        except Exception:
            traceback.print_exc()
            is_whole = False
    return 0 if is_whole else 1


if __name__ == "__main__":
    sys.exit(main())
