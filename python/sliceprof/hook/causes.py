"""Names what a stack is busy with, by the libraries and the functions that it is in."""

import functools
import re
from collections.abc import Container, Sequence

from .frames import Frame

# The first that fits counts: an evaluation reads input too.
CAUSES = {
    "checkpoint": (
        ("/orbax/", "/array_serialization/", "/distributed/checkpoint/", "/torch/serialization.py"),
        {"checkpoint", "checkpoints", "ckpt", "save", "snapshot", "restore"},
    ),
    "evaluation": ((), {"eval", "evaluate", "evaluation", "valid", "validate", "validation"}),
    "input": (
        ("/grain/", "/python/data/", "/torch/utils/data/", "/datasets/", "/data_adapters/"),
        {
            "batch",
            "batches",
            "data",
            "dataset",
            "input",
            "inputs",
            "load",
            "loader",
            "next",
            "read",
            "reader",
        },
    ),
}


def cause_of(frames: Sequence[Frame], loop: Container[tuple[str, str]]) -> str:
    """`loop` holds the functions that every step runs in, whose names say nothing: `train_and_evaluate`."""
    found = {_cause_of(frame.function, frame.file) for frame in frames if frame[:2] not in loop}
    return next((cause for cause in CAUSES if cause in found), "host")


@functools.lru_cache(maxsize=4096)
def _cause_of(function: str, file: str) -> str | None:
    frame = Frame(function, file, 0)
    words = (
        set()
        if frame.is_jax or frame.is_torch or frame.is_standard
        else set(re.findall("[a-z]+", function.lower()))
    )
    # A name such as `maybe_save_evaluate` may be busy with either.
    if words & CAUSES["checkpoint"][1] and words & CAUSES["evaluation"][1]:
        words = set()
    for cause, (libraries, names) in CAUSES.items():
        if words & names or (frame.package and any(library in file for library in libraries)):
            return cause
    return None
