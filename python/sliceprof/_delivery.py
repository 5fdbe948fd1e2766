"""Uploads a finished recording to the agent, or with no agent copies it into a shared folder."""

import collections
import contextlib
import dataclasses
import itertools
import os
import re
import shutil
import socket
import threading
import time
from pathlib import Path
from typing import Any

from sliceprof import _agent
from sliceprof._agent import Agent, Error, log
from sliceprof._recorders import GetFile

RETRY_SECS = 60.0
# The agent answers when the trace is stored, and gives up a little sooner than this.
UPLOAD_TIMEOUT_SECS = 900.0
# Traces of the same steps overlap, or nearly. Any further apart come from different runs of the job.
MAX_GAP_NS = 30 * 10**9
BACKDATE_SECS = 3600
CLAIM_FORMAT = "1"
CLAIM_TIMEOUT_SECS = 5.0
SUFFIXES = {"xla": ".xplane.pb", "nsys": ".nsys-rep"}


@dataclasses.dataclass(frozen=True)
class Recording:
    get_file: GetFile
    backend: str
    label: str
    """The same in every process that traced these steps."""
    rank: int
    all_processes: bool
    logdir: str | None
    subfolder: str
    start_ns: int
    duration_ns: int
    keep_constants: bool


class DeliveryQueue:
    """Delivers recordings in order. Its thread lives only while there are any."""

    def __init__(self) -> None:
        self._waiting: collections.deque[Recording] = collections.deque()
        self._changed = threading.Condition()

    @property
    def backlog(self) -> int:
        return len(self._waiting)

    def put(self, recording: Recording) -> None:
        with self._changed:
            self._waiting.append(recording)
            if len(self._waiting) > 1:
                return
        try:
            threading.Thread(target=self._run, name="sliceprof-delivery", daemon=True).start()
        except RuntimeError:
            # From Python 3.12 on, an interpreter that is exiting starts no threads.
            self._run()

    def wait(self, timeout_secs: float) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: not self._waiting, timeout_secs)

    def _run(self) -> None:
        while True:
            _deliver(self._waiting[0])
            with self._changed:
                self._waiting.popleft()
                self._changed.notify_all()
                if not self._waiting:
                    return


def _deliver(recording: Recording) -> None:
    file = None
    try:
        file = recording.get_file()
        log.info("the trace of %s is in %s", recording.label, _store(recording, file))
        # A report belongs to nsys, and a scratch trace to us.
        if recording.backend == "xla":
            file.unlink()
    except Exception as error:
        kept = f"; it is kept as {file}" if file else ""
        log.warning("the trace of %s was not delivered: %s%s", recording.label, error, kept)


def _store(recording: Recording, file: Path) -> str:
    """Gives the session's path, and with an agent the capture's id."""
    folder = recording.logdir if recording.logdir and "://" not in recording.logdir else None
    try:
        # With a folder to fall back on, a dead agent is not worth a long wait.
        reply = _agent.retry(lambda: _upload(recording, file), RETRY_SECS / 20 if folder else RETRY_SECS)
    except Error as error:
        if folder is None:
            raise
        if _agent.is_configured():
            log.warning("writing the trace to %s on this host, because %s", folder, error)
        return str(_copy_to_folder(recording, file, Path(folder, recording.subfolder, "plugins", "profile")))
    # A trace that the agent finds unfit would break its whole session in XProf, so there is no fallback.
    if reply["problem"]:
        raise Error(reply["problem"])
    return f"{reply['path']} (capture {reply['id']})"


def _upload(recording: Recording, file: Path) -> Any:
    query = {
        "label": recording.label,
        "backend": recording.backend,
        "all_processes": str(recording.all_processes).lower(),
        "logdir": recording.logdir or "",
        "subfolder": recording.subfolder,
        "start_ns": recording.start_ns,
        "duration_ns": recording.duration_ns,
        "keep_constants": str(recording.keep_constants).lower(),
    }
    with contextlib.closing(Agent(UPLOAD_TIMEOUT_SECS)) as agent, file.open("rb") as content:
        return agent.upload("/v1/traces", query, content)


def _copy_to_folder(recording: Recording, file: Path, sessions: Path) -> Path:
    host = re.sub(r"[^A-Za-z0-9_-]", "_", socket.gethostname().partition(".")[0])[:100]
    name = f"{host}-rank{recording.rank}{SUFFIXES[recording.backend]}"
    sessions.mkdir(parents=True, exist_ok=True)
    draft = _draft_folder(sessions) / f".sliceprof-{os.urandom(8).hex()}.tmp"
    try:
        shutil.copyfile(file, draft)
        session = _find_session(recording, sessions, name)
        session.mkdir(exist_ok=True)
        draft.rename(session / name)
        _backdate(session)
    finally:
        draft.unlink(missing_ok=True)
    return session


def _draft_folder(sessions: Path) -> Path:
    """Outside `sessions` if it can be, for the reason that `_backdate` gives."""
    is_reachable = (
        os.access(sessions.parent, os.W_OK) and sessions.parent.stat().st_dev == sessions.stat().st_dev
    )
    return sessions.parent if is_reachable else sessions


def _backdate(entry: Path) -> None:
    """JAX's `create_perfetto_trace` converts a logdir's newest entry, and raises if it is not its own."""
    with contextlib.suppress(OSError):
        os.utime(entry, (time.time(), time.time() - BACKDATE_SECS))


def _find_session(recording: Recording, sessions: Path, name: str) -> Path:
    """The first process to create a claim file names the session, and the others read the name there."""
    start, end = recording.start_ns, recording.start_ns + recording.duration_ns
    stamp = time.strftime("%Y_%m_%d_%H_%M_%S", time.gmtime(start // 10**9))
    own = f"{stamp}_{recording.label}_{os.urandom(4).hex()}"
    for number in itertools.count() if recording.all_processes else ():
        claim = sessions / f".session-{recording.label}-{number}"
        try:
            with claim.open("x") as text:
                text.write(f"{CLAIM_FORMAT} {own} {start} {end}\n")
            _backdate(claim)
            break
        except FileExistsError:
            match _read_claim(claim):
                case (session, first, last) if max(start - last, first - end) <= MAX_GAP_NS:
                    if not (sessions / session / name).exists():
                        return sessions / session
    return sessions / own


def _read_claim(claim: Path) -> tuple[str, int, int] | None:
    """None for one that is damaged, or of a newer format."""
    deadline = time.monotonic() + CLAIM_TIMEOUT_SECS
    # Another process may have created it and not yet written it.
    while not (text := claim.read_text(errors="replace")).endswith("\n") and time.monotonic() < deadline:
        time.sleep(0.02)
    found = re.fullmatch(rf"{CLAIM_FORMAT} (\w+) (\d+) (\d+)\n", text, re.ASCII)
    return (found[1], int(found[2]), int(found[3])) if found else None
