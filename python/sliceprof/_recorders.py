"""The profilers that a process can drive by itself."""

import contextlib
import ctypes
import glob
import importlib
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

from sliceprof import _jax
from sliceprof._agent import Error, log
from sliceprof._options import Tracer

CUDART_NAMES = ("libcudart.so", "libcudart.so.13", "libcudart.so.12", "libcudart.so.11.0")
REPORT_TIMEOUT_SECS = 600.0
REPORT_POLL_SECS = 0.25
REPORT_TRAILER = b"[END]"

# Gives a finished recording's file, and may wait for it. It is called off the job's thread.
GetFile = Callable[[], Path]
# When an nsys report was last written, and its path: nsys may write over an earlier one.
Report = tuple[int, str]


class Recorder(Protocol):
    def start(self, subfolder: str) -> None: ...

    def stop(self) -> GetFile | None:
        """None if the profiler stores its files itself."""


def _stop_and_recover(stop_trace: Callable[[], object]) -> None:
    try:
        stop_trace()
    except Exception:
        # A start that clashed with a remote session seemed to work, and fails only here. JAX then believes
        # that it is still tracing, and would refuse every later start.
        if (state := _jax.profile_state()) is not None:
            state.reset()
        raise


class Xplane:
    """JAX's profiler. It writes to a scratch folder, so that a logdir never holds half a trace."""

    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer

    def start(self, subfolder: str) -> None:
        self._scratch = Path(tempfile.mkdtemp(prefix="sliceprof-"))
        try:
            _jax.start_trace(str(self._scratch), self._tracer)
        except BaseException:
            self._scratch.rmdir()
            raise
        # One file with no events breaks a whole session in XProf.
        with _jax.module().profiler.TraceAnnotation("sliceprof.Profiler"):
            pass

    def stop(self) -> GetFile:
        try:
            _stop_and_recover(_jax.module().profiler.stop_trace)
            written = next(self._scratch.rglob("*.xplane.pb"), None)
            if written is None:
                found = [file.name for file in self._scratch.rglob("*") if file.is_file()]
                raise Error(f"JAX wrote no .xplane.pb, only {found}; check the tracer's advanced settings")
            trace = written.rename(f"{self._scratch}.xplane.pb")
        finally:
            shutil.rmtree(self._scratch, ignore_errors=True)
        return lambda: trace


class Pathways:
    """The client and its workers. Each writes to the bucket itself."""

    def __init__(self, logdir: str, tracer: Tracer, max_duration_secs: float | None, max_hosts: int) -> None:
        self._profiling = importlib.import_module("pathwaysutils.profiling")
        self._logdir, self._tracer = logdir, tracer
        self._max_duration_secs, self._max_hosts = max_duration_secs, max_hosts

    def start(self, subfolder: str) -> None:
        options = _jax.options(self._tracer)
        if self._max_duration_secs is not None:
            options.duration_ms = round(self._max_duration_secs * 1000)
        # Its own names are whole seconds, which two traces could share.
        options.session_id = f"{time.strftime('%Y_%m_%d_%H_%M_%S', time.gmtime())}_{os.urandom(4).hex()}"
        logdir = f"{self._logdir.rstrip('/')}/{subfolder}".rstrip("/")
        self._profiling.start_trace(logdir, profiler_options=options, max_num_hosts=self._max_hosts)

    def stop(self) -> None:
        _stop_and_recover(self._profiling.stop_trace)


class Nsys:
    """Marks the range for `nsys profile --capture-range=cudaProfilerApi`, which then writes the report."""

    def __init__(self, cudart: ctypes.CDLL, reports: str) -> None:
        self._cudart, self._pattern = cudart, os.path.abspath(reports)
        self._claimed: set[Report] = set()

    @classmethod
    def load(cls, reports: str) -> "Nsys | None":
        for name in CUDART_NAMES:
            with contextlib.suppress(OSError):
                return cls(ctypes.CDLL(name), reports)
        log.warning("not profiling: nsys mode needs libcudart.so; install CUDA, or add it to LD_LIBRARY_PATH")
        return None

    def start(self, subfolder: str) -> None:
        self._earlier = self._reports()
        if status := self._cudart.cudaProfilerStart():
            raise Error(f"cudaProfilerStart failed with CUDA error {status}")

    def stop(self) -> GetFile:
        if status := self._cudart.cudaProfilerStop():
            raise Error(f"cudaProfilerStop failed with CUDA error {status}")
        earlier = self._earlier
        return lambda: self._wait_for_report(earlier)

    def _reports(self) -> set[Report]:
        found = set()
        for path in glob.glob(self._pattern):
            with contextlib.suppress(FileNotFoundError):
                found.add((os.stat(path).st_mtime_ns, path))
        return found

    def _wait_for_report(self, earlier: set[Report]) -> Path:
        deadline = time.monotonic() + REPORT_TIMEOUT_SECS
        while time.monotonic() < deadline:
            for report in sorted(self._reports() - earlier - self._claimed):
                if _is_whole(*report):
                    self._claimed.add(report)
                    return Path(report[1])
            time.sleep(REPORT_POLL_SECS)
        raise Error(
            f"nsys finished no new report at {self._pattern}; run the job under `nsys profile "
            "--capture-range=cudaProfilerApi --capture-range-end=repeat:async`, "
            "and match its -o with nsys_reports"
        )


def _is_whole(written_ns: int, path: str) -> bool:
    try:
        with open(path, "rb") as file:
            file.seek(-len(REPORT_TRAILER), os.SEEK_END)
            return file.read() == REPORT_TRAILER and os.fstat(file.fileno()).st_mtime_ns == written_ns
    except OSError:
        return False
