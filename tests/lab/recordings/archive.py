"""Packs a recording, with nothing in it of the machine that made it."""

import ctypes
import hashlib
import io
import os
import socket
import tarfile
from collections.abc import Iterable
from pathlib import Path

CLONE_NEWUTS = 0x04000000


def hide_host_name() -> None:
    """This process and its children become `localhost`, in a namespace of their own. It needs root."""
    if ctypes.CDLL(None, use_errno=True).unshare(CLONE_NEWUTS):
        raise SystemExit(f"cannot hide the host's name: {os.strerror(ctypes.get_errno())}; record as root")
    socket.sethostname("localhost")


def pack(folder: Path, archive: Path, private: Iterable[Path]) -> None:
    """Blanks the `private` paths. Each keeps its length, so that a protobuf that holds one stays whole."""
    paths = sorted({os.fsencode(form) for path in private for form in (path, path.resolve())}, key=len)
    originals = {file: file.read_bytes() for file in sorted(folder.rglob("*")) if file.is_file()}
    contents = dict(originals)
    for path in reversed(paths):
        contents = {file: data.replace(path, b"/".ljust(len(path), b"_")) for file, data in contents.items()}
    if (manifest := folder / "session/manifest.json") in contents:
        for file, original in originals.items():
            contents[manifest] = contents[manifest].replace(_digest(original), _digest(contents[file]))

    with tarfile.open(archive, "w:xz", preset=9) as tar:
        for file, data in contents.items():
            member = tarfile.TarInfo(str(file.relative_to(folder)))
            member.size = len(data)
            tar.addfile(member, io.BytesIO(data))


def _digest(data: bytes) -> bytes:
    return hashlib.sha256(data).hexdigest().encode()
