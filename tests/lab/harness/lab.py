"""A scratch folder and the processes started in it."""

import contextlib
import fcntl
import itertools
import os
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Self, TypeVar

from harness.tools import need

ROOT = Path(__file__).resolve().parents[3]
# Below the ports that the kernel hands out, so that a restart finds its own still free.
PORTS = range(20000, 32000)

T = TypeVar("T")
Arg = str | int | float | Path


def free_port(in_a_row: int = 1) -> int:
    """The first of so many. Counts through a shared file, so that parallel runs never pick the same port."""
    # Not in TMPDIR, of which each lab has its own.
    with open(f"/tmp/sliceprof-ports-{os.getuid()}", "a+") as counter:
        fcntl.flock(counter, fcntl.LOCK_EX)
        counter.seek(0)
        first = int(counter.read() or 0)
        for count in range(first, first + len(PORTS)):
            port = PORTS[count % len(PORTS)]
            if all(one in PORTS and _is_free(one) for one in range(port, port + in_a_row)):
                counter.truncate(0)
                counter.write(str(count + in_a_row))
                return port
    raise OSError("no free port")


def _is_free(port: int) -> bool:
    with socket.socket() as probe, contextlib.suppress(OSError):
        probe.bind(("127.0.0.1", port))
        return True
    return False


def wait_for(condition: Callable[[], T | None], what: str, seconds: float = 60, every: float = 0.02) -> T:
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {seconds} s for {what}")
        time.sleep(every)
    return result


def wait_for_window(start: str) -> None:
    """A window is listed, and its profilers are armed, some time before it opens."""
    opens = datetime.fromisoformat(start)
    wait_for(lambda: datetime.now(UTC) > opens, "the window to open")


class Process:
    """A child in its own process group, with its output in files."""

    def __init__(self, stem: Path, argv: Sequence[Arg], env: Mapping[str, str], stdin: bytes | None) -> None:
        self.stem, self.argv, self.env = stem, [str(arg) for arg in argv], dict(env)
        Path(f"{stem}.in").write_bytes(stdin or b"")
        self.start()

    def start(self) -> None:
        """Starts it, or after `kill` starts it again."""
        self.started = time.monotonic()
        with open(f"{self.stem}.in") as source, open(f"{self.stem}.out", "w") as out:
            self._earlier = len(self.stderr) if Path(f"{self.stem}.err").exists() else 0
            with open(f"{self.stem}.err", "a") as err:
                self.child = subprocess.Popen(
                    self.argv,
                    env=self.env,
                    cwd=self.stem.parent,
                    stdin=source,
                    stdout=out,
                    stderr=err,
                    process_group=0,
                )

    @property
    def stdout(self) -> str:
        return Path(f"{self.stem}.out").read_text(errors="replace")

    @property
    def stderr(self) -> str:
        return Path(f"{self.stem}.err").read_text(errors="replace")

    @property
    def alive(self) -> bool:
        return self.child.poll() is None

    def wait_to_say(self, text: str, seconds: float = 120) -> None:
        def has_said() -> bool:
            was_alive = self.alive
            said = text in self.stdout or text in self.stderr[self._earlier :]
            if not said and not was_alive:
                raise ChildProcessError(
                    f"{self.stem.name} ended before saying {text!r}:\n{self.stderr[-3000:]}"
                )
            return said

        wait_for(has_said, f"{self.stem.name} to say {text!r}", seconds)

    def wait(self, seconds: float = 120) -> int:
        return self.child.wait(seconds)

    def signal(self, number: int) -> None:
        self.child.send_signal(number)

    def kill(self) -> None:
        if self.child.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.child.pid, signal.SIGKILL)
            self.child.wait()

    def memory_mib(self, kind: str = "VmRSS") -> float:
        """`VmHWM` gives the peak."""
        lines = Path(f"/proc/{self.child.pid}/status").read_text().splitlines()
        return next(int(line.split()[1]) for line in lines if line.startswith(kind)) / 1024


class Lab:
    def __init__(self, folder: Path, binaries: Path | None = None) -> None:
        self.folder = folder
        self.binaries = binaries or Path(os.environ.get("SLICEPROF_BINARIES", ROOT / "target/debug"))
        self.standin = self.binaries / "examples/standin"
        self.processes: list[Process] = []
        self.cleanups: list[Callable[[Lab], None]] = []
        self._serial = itertools.count()
        (folder / "processes").mkdir(parents=True, exist_ok=True)
        inherited = {
            k: v for k, v in os.environ.items() if not k.startswith(("AWS_", "GOOGLE_", "SLICEPROF_", "TPU_"))
        }
        # Cloud clients look for a metadata server unasked: send them to a dead loopback port.
        nowhere = f"127.0.0.1:{free_port()}"
        self.env = inherited | {
            "GCE_METADATA_HOST": nowhere,
            "GCE_METADATA_IP": nowhere,
            "AWS_METADATA_ENDPOINT": f"http://{nowhere}",
            "AWS_ENDPOINT": f"http://{nowhere}",
            "CLOUDSDK_API_ENDPOINT_OVERRIDES_TPU": f"http://{nowhere}",
            "AWS_ALLOW_HTTP": "true",
            "JAX_PLATFORMS": "cpu",
            "NO_PROXY": "*",
            "no_proxy": "*",
            "TMPDIR": str(folder),
            "XDG_STATE_HOME": str(folder / "state-home"),
        }

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for process in reversed(self.processes):
            process.kill()
        for cleanup in self.cleanups:
            cleanup(self)

    def spawn(
        self, name: str, *argv: Arg, env: Mapping[str, str] | None = None, stdin: bytes | None = None
    ) -> Process:
        stem = self.folder / "processes" / f"{next(self._serial):03}-{name}"
        self.processes.append(Process(stem, argv, self.env | dict(env or {}), stdin))
        return self.processes[-1]

    def start(self, *args: Arg, env: Mapping[str, str] | None = None, stdin: bytes | None = None) -> Process:
        """Starts `sliceprof`."""
        return self.spawn(str(args[0]), self.binaries / "sliceprof", *args, env=env, stdin=stdin)

    def wrong_clock(self, milliseconds: float) -> dict[str, str]:
        """The environment that sets one process's wall clock ahead."""
        if not milliseconds:
            return {}
        return self.preload("skew") | {"CLOCK_SKEW_NS": str(round(milliseconds * 1e6))}

    def preload(self, name: str) -> dict[str, str]:
        """The environment that puts `tests/lab/<name>.c` in front of one process's C library."""
        library, source = self.folder / f"{name}.so", ROOT / f"tests/lab/{name}.c"
        if not library.exists():
            subprocess.run([need("cc"), "-O2", "-shared", "-fPIC", "-o", library, source, "-ldl"], check=True)
        return {"LD_PRELOAD": str(library)}
