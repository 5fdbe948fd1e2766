"""Recordings of real JAX jobs with planted faults. The gate replays them; `benches/run record` renews them.

A recording is a folder. `truth.json` holds what was planted and what the job itself measured. Beside it lies
a `session` of traces or stacks, or a `stream.json` of what the job sent.
"""

import json
import os
import tarfile
from pathlib import Path
from typing import Any

from harness import ROOT

STORED = ROOT / "tests/fixtures/recordings"


class Recording:
    """Unpacks one into `scratch`. SLICEPROF_RECORDINGS names another folder than the stored one."""

    def __init__(self, name: str, scratch: Path, archives: Path | None = None) -> None:
        self.folder = scratch / name
        self.session = self.folder / "session"
        archives = archives or Path(os.environ.get("SLICEPROF_RECORDINGS", STORED))
        with tarfile.open(archives / f"{name}.tar.xz") as archive:
            for member in archive:
                if content := archive.extractfile(member):
                    (self.folder / member.name).parent.mkdir(parents=True, exist_ok=True)
                    (self.folder / member.name).write_bytes(content.read())
        self.truth = self.read("truth.json")

    def read(self, file: str) -> Any:
        return json.loads((self.folder / file).read_text())
