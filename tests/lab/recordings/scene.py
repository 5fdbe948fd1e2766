"""What the recorder runs: scenes, each of which plants one fault in a job and keeps what came of it."""

import dataclasses
import json
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from harness import Lab

# Gets the job and an empty folder. If the job's own log shows that the machine spoilt the take, it says how.
Scene = Callable[[Any, Path], str | None]


@dataclasses.dataclass(frozen=True)
class Stage:
    """One job, and the scenes that are played on it in turn. Only the last may leave it broken."""

    start: Callable[[Lab], Any]
    scenes: Mapping[str, Scene]
    # Only then can a link be slowed, but the machine's cgroups are out of sight.
    has_own_network: bool = False


def keep(folder: Path, session: Path | None, **files: Any) -> None:
    """Writes each of `files` as JSON."""
    if session:
        shutil.copytree(session, folder / "session")
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
