"""Captures of the whole job, asked for by one of its processes."""

import contextlib
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from typing import Any

from sliceprof import _immunity
from sliceprof._agent import CALL_TIMEOUT_SECS, BusyError, Error, UnavailableError, ask, log, retry
from sliceprof._options import Tracer, check_count, check_one_of, check_secs, nanos

# Long enough to ride out a dropped connection, short enough that a dead agent does not stall the job.
RETRY_SECS = 3.0
START_TIMEOUT_SECS = 30.0
IMMUNITY_TIMEOUT_SECS = 1.0
BEFORE_THE_WINDOW = ("pending", "preparing", "probing")


class Capture:
    """A capture that the coordinator has accepted."""

    def __init__(self, id: str) -> None:
        self.id = id

    def __repr__(self) -> str:
        return f"Capture({self.id!r})"

    def wait(self, timeout_secs: float = 900) -> dict[str, Any]:
        """Waits for the end, and returns the manifest with `path`, the session's folder or URL.

        A capture that failed is returned too: read its `state`. A job that waits here does not step,
        so call this after the window or from another thread.
        """
        manifest = self._poll("", lambda phase: phase == "done", timeout_secs)
        del manifest["phase"]
        return manifest

    def _poll(self, query: str, is_reached: Callable[[str], bool], timeout_secs: float) -> dict[str, Any]:
        deadline, error = time.monotonic() + timeout_secs, None
        while (left := deadline - time.monotonic()) > 0:
            try:
                manifest: dict[str, Any] = ask(
                    "GET", f"/v1/captures/{self.id}{query}", None, min(left, CALL_TIMEOUT_SECS)
                )
            except UnavailableError as cause:
                error = cause
                time.sleep(max(0, min(0.5, deadline - time.monotonic())))
                continue
            if is_reached(manifest["phase"]):
                return manifest
        raise TimeoutError(
            f"waited {timeout_secs} s for capture {self.id}; `sliceprof show {self.id}` says where it stands"
        ) from error

    def _stop(self) -> None:
        retry(lambda: ask("POST", f"/v1/captures/{self.id}/stop"), RETRY_SECS)


def build_request(
    duration_secs: float | None,
    steps: int | None,
    logdir: str | None,
    hosts: str | None,
    tracer: Tracer | None,
) -> dict[str, Any]:
    check_one_of(duration_secs=duration_secs, steps=steps)
    if duration_secs is not None:
        check_secs("the duration", duration_secs)
    if steps is not None:
        check_count("steps", steps)
    return {
        "duration_ns": nanos(duration_secs),
        "steps": steps,
        "logdir": None if logdir is None else str(logdir),
        "hosts": hosts,
        "tracer": (tracer or Tracer())._json(),
    }


def submit(request: dict[str, Any]) -> Any:
    _immunity.ensure(IMMUNITY_TIMEOUT_SECS)
    request = {**request, "request_id": uuid.uuid4().hex}
    return retry(lambda: ask("POST", "/v1/captures", request), RETRY_SECS)


def capture(
    duration_secs: float | None = None,
    *,
    steps: int | None = None,
    logdir: str | None = None,
    hosts: str | None = None,
    tracer: Tracer | None = None,
) -> Capture:
    """Asks for a capture of the whole job, of a duration or of whole steps, and does not wait for it.

    Call it from one process. `logdir` must lie under one of the coordinator's roots, and is its own by
    default. `hosts` chooses among the job's hosts, as in `"first"`, `"sample:8"` or `"0,4-7"`.
    """
    return Capture(submit(build_request(duration_secs, steps, logdir, hosts, tracer))["id"])


_lock = threading.Lock()
# Empty, or what `start_trace` returned.
_started: list[Capture | None] = []


def start_trace(
    *,
    max_duration_secs: float = 300,
    logdir: str | None = None,
    hosts: str | None = None,
    tracer: Tracer | None = None,
) -> Capture | None:
    """Starts a capture of the whole job, and returns once its window is open. Call it from one process.

    If anybody else is capturing the job, even another of its processes, this logs a warning and returns
    None, and so does `stop_trace`. A capture that fails before its window is logged too, and returned.
    """
    request = build_request(max_duration_secs, None, logdir, hosts, tracer) | {"open_ended": True}
    with _lock:
        if _started:
            raise Error("a trace is already started; call stop_trace() first")
        _started.append(_open_window(request))
        return _started[0]


def _open_window(request: dict[str, Any]) -> Capture | None:
    try:
        started = Capture(submit(request)["id"])
    except BusyError as error:
        log.warning("not tracing: %s", error)
        return None
    try:
        manifest = started._poll(
            "?recording=true", lambda phase: phase not in BEFORE_THE_WINDOW, START_TIMEOUT_SECS
        )
    except BaseException as error:
        # Left alone it would begin later, with nobody to stop it.
        with contextlib.suppress(Error):
            started._stop()
        if not isinstance(error, TimeoutError):
            raise
        log.warning("not tracing: %s", error)
        return None
    if manifest["state"] in ("failed", "cancelled"):
        causes = [manifest.get("message"), *(target.get("message") for target in manifest["targets"][:1])]
        cause = "; ".join(dict.fromkeys(filter(None, causes)))
        log.warning("not tracing: capture %s is %s: %s", started.id, manifest["state"], cause)
    return started


def stop_trace() -> Capture | None:
    """Ends the window that `start_trace` opened. The traces are delivered while the job goes on."""
    with _lock:
        if not _started:
            raise Error("no trace is started; call start_trace() first")
        started = _started.pop()
    if started is not None:
        try:
            started._stop()
        except Error as error:
            log.warning("capture %s will run to its maximum duration: %s", started.id, error)
    return started


@contextlib.contextmanager
def trace(
    *,
    max_duration_secs: float = 300,
    logdir: str | None = None,
    hosts: str | None = None,
    tracer: Tracer | None = None,
) -> Iterator[Capture | None]:
    """`start_trace` on entry and `stop_trace` on exit, however the block ends."""
    started = start_trace(max_duration_secs=max_duration_secs, logdir=logdir, hosts=hosts, tracer=tracer)
    try:
        yield started
    finally:
        stop_trace()
