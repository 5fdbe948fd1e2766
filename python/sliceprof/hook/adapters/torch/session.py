"""One session of PyTorch's profiler, from its warm-up to the files that the agent collects."""

import contextlib
import ctypes
import json
import os
import threading
import time
import weakref
from collections.abc import Iterator
from typing import Any

from ... import link
from ...faults import Suppress, is_own
from ...wrappers import watched
from .. import torch_profilers

# About 600,000 events. To stop the profiler takes six times the memory, and holds the job for some seconds.
MAX_GROWTH_BYTES = 128 << 20
MAX_SAMPLES = 200_000


class Sample:
    """An event of the hook's. The profiler would ignore one from the hook's thread, so the agent adds it."""

    def __init__(self, kept: list[link.Message], name: str, args: dict[str, int]) -> None:
        self._event: link.Message = {"name": name, "args": args, "start_ns": time.time_ns()}
        if len(kept) < MAX_SAMPLES:
            kept.append(self._event)

    def set_metadata(self, **args: int) -> None:
        self._event["args"] |= args

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        self._event["end_ns"] = time.time_ns()


class Session:
    """All but `has_grown` must be called on the thread that made it."""

    def __init__(self, torch: Any, order: link.Message, accelerator: str | None) -> None:
        self.folder, self.thread, self.state = order["folder"], threading.get_ident(), "waiting"
        self.samples: list[link.Message] = []
        self._torch, self._api = torch, torch.autograd.profiler
        self._options = {
            "use_device": accelerator if order["has_devices"] else None,
            "record_shapes": order["has_shapes"],
            "with_stack": order["has_python"],
        }
        self._profile: Any = None
        self._step: int | None = None
        self._marker: Any = None
        self._spans: dict[int, weakref.ref[Any]] = {}
        self._resident, self._error = _resident_bytes(), ""
        self._changes = contextlib.ExitStack()

    def has_grown(self) -> bool:
        return _resident_bytes() - self._resident > MAX_GROWTH_BYTES and self.state == "recording"

    def prepare(self) -> bool:
        with self._calling():
            if self._torch.autograd._profiler_enabled():
                raise RuntimeError("native code of the job's has it")
            self._profile = self._api.profile(use_kineto=True, **self._options)
            self._profile._prepare_trace()
        if self._error:
            self._leave_note({})
        return not self._error

    def begin_step(self, step: int) -> bool:
        with self._calling():
            if self.state == "waiting":
                self._start()
            self._end_spans()
            self._step, self._marker = step, self._api.record_function(f"ProfilerStep#{step}")
            self._marker.__enter__()
        return not self._error

    def end(self, cause: str | None, is_mid_step: bool) -> None:
        was_recording, self.state, ended_ns = self.state == "recording", "exporting", time.time_ns()
        with self._calling(), self._changes:
            # Only a session that has started can be stopped.
            if not was_recording:
                self._profile._start_trace()
            try:
                self._end_spans()
            finally:
                self._profile.__exit__(None, None, None)
            if self._step is not None and os.path.isdir(self.folder):
                self._profile.kineto_results.save(os.path.join(self.folder, "trace.json"))
        self._profile = None
        if self._step is not None or self._error:
            samples = [{"end_ns": ended_ns} | it for it in self.samples.copy() if it["start_ns"] < ended_ns]
            self._leave_note(
                {"cut_by": cause, "samples": samples, "unfinished": self._step if is_mid_step else None}
            )
        # The next session's growth would be hidden by what this one has freed.
        with Suppress(AttributeError):
            ctypes.CDLL(None).malloc_trim(0)

    def _start(self) -> None:
        # CUPTI takes its buffers during the warm-up.
        self._resident = _resident_bytes()
        self._profile._start_trace()
        self.state = "recording"
        if ranks := self._torch.profiler.profile._get_distributed_info(None):
            self._torch.autograd._add_metadata_json("distributedInfo", json.dumps(ranks, default=int))
        spans = self._api.record_function
        self._changes.callback(setattr, spans, "__enter__", spans.__enter__)
        spans.__enter__ = watched(spans.__enter__, after=self._note_span)

    def _note_span(self, _: object, span: Any) -> None:
        if threading.get_ident() == self.thread:
            spans, key = self._spans, id(span)
            spans[key] = weakref.ref(span, lambda _: spans.pop(key, None))

    def _end_spans(self) -> None:
        """Ends the step's marker and the spans that are open within it, such as the optimizer's.

        Viewers need them nested. One that ended in a later session would write to this one's freed memory.
        To end a span twice does nothing.
        """
        for reference in reversed(list(self._spans.values())):
            if (span := reference()) is not None and span.run_callbacks_on_exit:
                span.__exit__(None, None, None)
        self._spans.clear()

    @contextlib.contextmanager
    def _calling(self) -> Iterator[None]:
        """A fault of the profiler's is the capture's, and not the job's."""
        torch_profilers.own_thread = self.thread
        try:
            yield
        except Exception as error:
            if not is_own(error):
                raise
            self._error = self._error or repr(error)
        finally:
            torch_profilers.own_thread = None

    def _leave_note(self, note: link.Message) -> None:
        path, text = (
            os.path.join(self.folder, "note.json"),
            note | {"pid": os.getpid(), "error": self._error or None},
        )
        # The agent removes the folder when it gives up.
        with Suppress(OSError):
            with open(f"{path}.part", "wb") as file:
                file.write(json.dumps(text, ensure_ascii=False).encode(errors="replace"))
            os.rename(f"{path}.part", path)


def _resident_bytes() -> int:
    with open("/proc/self/statm", "rb") as pages:
        _, resident, shared, *_ = pages.read().split()
    return (int(resident) - int(shared)) * os.sysconf("SC_PAGE_SIZE")
