"""Runs a command with SLICEPROF_TEST_ETCD naming a fresh etcd, where one is installed."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from harness import Lab, MissingToolError
from harness.services import Etcd

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, Lab(Path(folder)) as lab:
        try:
            os.environ["SLICEPROF_TEST_ETCD"] = Etcd(lab).url
        except MissingToolError as missing:
            print(f"skipping the tests on etcd: {missing}", file=sys.stderr)
        sys.exit(subprocess.run(sys.argv[1:], check=False).returncode)
