"""A throwaway certificate authority."""

import subprocess
from pathlib import Path

from harness.lab import Arg
from harness.tools import need


class Authority:
    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder = folder
        self.file, self._key = self._make("ca", "-addext", "keyUsage=critical,keyCertSign")

    def issue(self, name: str) -> tuple[Path, Path]:
        """A certificate and its key, for `name` and for loopback."""
        names = ["-addext", f"subjectAltName=DNS:{name},IP:127.0.0.1"]
        leaf = ["-addext", "basicConstraints=critical,CA:FALSE"]
        return self._make(name, "-CA", self.file, "-CAkey", self._key, *names, *leaf)

    def _make(self, name: str, *options: Arg) -> tuple[Path, Path]:
        certificate, key = self.folder / f"{name}.crt", self.folder / f"{name}.key"
        new = ["req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-days", "2"]
        line = [need("openssl"), *new, "-subj", f"/CN={name}", "-out", certificate, "-keyout", key, *options]
        subprocess.run([str(word) for word in line], check=True, capture_output=True)
        return certificate, key
