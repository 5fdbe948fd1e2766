"""Traces chosen steps from inside the process."""

import atexit
import dataclasses
import os
import re
import sys
import time
from typing import Literal

from sliceprof import _agent, _immunity, _jax, _recorders
from sliceprof._agent import log
from sliceprof._delivery import DeliveryQueue, Recording
from sliceprof._lease import Lease
from sliceprof._options import Tracer, check_count, check_secs

EXIT_TIMEOUT_SECS = 120.0
# Each takes room in the scratch folder.
MAX_UNDELIVERED = 4
SUBFOLDER = re.compile(r"(?:[\w-][\w.-]{0,127}(?:/|\Z))*", re.ASCII)
# A tree of no arrays.
NOTHING = ()


@dataclasses.dataclass(frozen=True)
class ActiveTrace:
    lease: Lease
    label: str
    subfolder: str
    start_ns: int


class Profiler:
    """Traces this process between `activate` and `deactivate`, or over the steps that `step` counts out.

    Only a wrong argument raises. Any other error, such as a clash with a remote capture, costs one trace
    and logs a warning. Use it from one thread.

    Args:
        mode: `"xplane"` for JAX's profiler, `"nsys"` for Nsight Systems, or `"off"`, `""` or None.
        logdir: With an agent, a folder or bucket under one of the coordinator's roots; by default its own.
            With none, a folder that all processes share. On Pathways, a `gs://` URL.
        all_processes: Trace every process, not only the first.
        subfolder: A folder within `logdir` to use as the logdir.
        skip_first_steps: How many steps `step` lets pass first, whatever their numbers.
        steps: How many it then traces.
        period: If given, it traces again every so many steps.
        tracer: The options of `xplane` mode.
        max_duration_secs: On Pathways, when the workers stop tracing by themselves.
        max_hosts: On Pathways, how many worker hosts to trace; one by default.
        nsys_reports: A glob for the reports that nsys writes of this process.
    """

    def __init__(
        self,
        mode: Literal["xplane", "nsys", "off", ""] | None = "xplane",
        logdir: str | os.PathLike[str] | None = None,
        *,
        all_processes: bool = False,
        subfolder: str = "",
        skip_first_steps: int = 1,
        steps: int = 5,
        period: int | None = None,
        tracer: Tracer | None = None,
        max_duration_secs: float | None = None,
        max_hosts: int | None = None,
        nsys_reports: str = "*.nsys-rep",
    ) -> None:
        if mode not in ("xplane", "nsys", "off", "", None):
            raise ValueError(f"mode is {mode!r}; give 'xplane', 'nsys' or 'off'")
        check_count("skip_first_steps", skip_first_steps, least=0)
        check_count("steps", steps)
        if period is not None:
            check_count("period", period, least=steps)
        self._skip, self._steps, self._period = skip_first_steps, steps, period
        self._all_processes, self._subfolder = all_processes, _check_subfolder(subfolder)
        self._backend = "nsys" if mode == "nsys" else "xla"
        self._keep_constants = tracer is not None and tracer.keep_constants
        self._logdir = os.fspath(logdir) if logdir else None
        if self._logdir and "://" not in self._logdir:
            self._logdir = os.path.abspath(self._logdir)

        self._number: int | None = None
        self._steps_seen = 0
        self._window: int | None = None
        self._activations = 0
        self._active: ActiveTrace | None = None
        self._queue = DeliveryQueue()
        self._pid = os.getpid()
        self._recorder: _recorders.Recorder | None = None
        if mode == "xplane" and _jax.is_on_pathways():
            self._recorder = _for_pathways(self._logdir, tracer, max_duration_secs, max_hosts)
            return
        if mode in ("xplane", "nsys") and (max_duration_secs is not None or max_hosts is not None):
            raise ValueError("max_duration_secs and max_hosts are for xplane mode on Pathways; omit them")
        if mode == "xplane":
            self._recorder = _recorders.Xplane(tracer or Tracer())
            _immunity.ensure()
        elif mode == "nsys":
            if tracer is not None:
                raise ValueError("nsys mode takes no tracer; give its options to `nsys profile`")
            self._recorder = _recorders.Nsys.load(nsys_reports)
        if self._recorder and not _agent.is_configured() and (not self._logdir or "://" in self._logdir):
            raise ValueError(
                f"logdir is {self._logdir!r}, and with no agent it must be a folder; "
                f"give one that all processes share, or set {_agent.AGENT_VARIABLE}"
            )

    def __enter__(self) -> "Profiler":
        self.activate()
        return self

    def __exit__(self, *raised: object) -> None:
        # After an error the devices may never finish.
        self.deactivate(NOTHING if any(raised) else None)

    def step(self, number: int, wait_for: object = None) -> None:
        """Call as step `number` begins, in every process. It activates and deactivates as the settings say.

        Each new number is one step, so the numbers may jump or restart. To keep whole steps in the trace,
        it waits at a window's two ends for `wait_for`, a tree of arrays, or else for all live arrays.
        """
        number = int(number)
        if number == self._number:
            return
        since_skipped = self._steps_seen - self._skip
        self._number, self._steps_seen = number, self._steps_seen + 1
        into_window = since_skipped % self._period if self._period else since_skipped
        window = since_skipped - into_window if since_skipped >= 0 and into_window < self._steps else None
        if window == self._window:
            return
        if self._window is not None:
            self.deactivate(wait_for)
        self._window = window
        if window is not None:
            self._activate(f"step{number}", self._subfolder, wait_for)

    def activate(self, wait_for: object = None, *, subfolder: str | None = None) -> None:
        """Starts tracing once `wait_for`, as in `step`, is ready. `subfolder` is for this trace only."""
        folder = self._subfolder if subfolder is None else _check_subfolder(subfolder)
        self._activations += 1
        self._activate(f"trace{self._activations}", folder, wait_for)

    def deactivate(self, wait_for: object = None) -> None:
        """Stops tracing once `wait_for` is ready. The trace is delivered while the job goes on."""
        if self._recorder is None or self._active is None:
            return
        _wait(wait_for)
        active, self._active = self._active, None
        duration_ns = max(0, time.time_ns() - active.start_ns)
        try:
            get_file = self._recorder.stop()
        except Exception as error:
            is_clash = "ALREADY_EXISTS" in str(error) or "Another profil" in str(error)
            cause = (
                " to a remote capture, or to continuous profiling that a client left on" if is_clash else ""
            )
            log.warning("the trace of %s is lost%s: %s", active.label, cause, error)
            return
        finally:
            active.lease.release()
        if get_file:
            recording = Recording(
                get_file=get_file,
                backend=self._backend,
                label=active.label,
                rank=_rank(self._backend),
                all_processes=self._all_processes,
                logdir=self._logdir,
                subfolder=active.subfolder,
                start_ns=active.start_ns,
                duration_ns=duration_ns,
                keep_constants=self._keep_constants,
            )
            self._queue.put(recording)

    def close(self, timeout_secs: float = EXIT_TIMEOUT_SECS) -> None:
        """Deactivates, and waits for the traces to be delivered. It runs by itself when the process exits."""
        if os.getpid() != self._pid:
            return
        self.deactivate(NOTHING)
        if self._queue.wait(timeout_secs):
            atexit.unregister(self.close)
        else:
            log.warning(
                "after %s s, %s traces are not delivered; look in $TMPDIR, or where nsys writes",
                timeout_secs,
                self._queue.backlog,
            )

    def _activate(self, label: str, subfolder: str, wait_for: object) -> None:
        if self._recorder is None or not (self._all_processes or _rank(self._backend) == 0):
            return
        if self._active:
            log.warning("not tracing %s: %s is still active; call deactivate()", label, self._active.label)
            return
        if self._queue.backlog >= MAX_UNDELIVERED:
            log.warning("not tracing %s: %s traces are waiting to be delivered", label, self._queue.backlog)
            return
        _wait(wait_for)
        lease = None
        try:
            lease = Lease()
            self._recorder.start(subfolder)
        except Exception as error:
            log.warning("not tracing %s: %s", label, error)
            if lease:
                lease.release()
            return
        self._active = ActiveTrace(lease, label, subfolder, time.time_ns())
        # Handlers run last first, and this one needs JAX, whose own are registered by now.
        atexit.unregister(self.close)
        atexit.register(self.close)


def _for_pathways(
    logdir: str | None, tracer: Tracer | None, max_duration_secs: float | None, max_hosts: int | None
) -> _recorders.Recorder:
    if not (logdir and logdir.startswith("gs://")):
        raise ValueError(f"logdir is {logdir!r}, and Pathways writes only to Cloud Storage; give a gs:// URL")
    if max_duration_secs is not None:
        check_secs("max_duration_secs", max_duration_secs)
    if max_hosts is not None:
        check_count("max_hosts", max_hosts)
    return _recorders.Pathways(logdir, tracer or Tracer(), max_duration_secs, max_hosts or 1)


def _check_subfolder(subfolder: str) -> str:
    if not SUBFOLDER.fullmatch(subfolder):
        raise ValueError(
            f"subfolder is {subfolder!r}; give a relative path of letters, digits, '.', '_' and '-', "
            "with no part that starts with '.'"
        )
    return subfolder.rstrip("/")


def _rank(backend: str) -> int:
    """JAX's process index, or else the rank that torchrun and its like set."""
    if (backend == "xla" or _jax.is_in_use()) and _jax.module().process_count() > 1:
        return int(_jax.module().process_index())
    rank = os.environ.get("RANK", "")
    return int(rank) if rank.isdecimal() else 0


def _wait(arrays: object) -> None:
    """What this raises is the job's own error, and is left to reach it."""
    if arrays is None:
        _jax.wait_for_devices()
    elif jax := sys.modules.get("jax"):
        jax.block_until_ready(arrays)
