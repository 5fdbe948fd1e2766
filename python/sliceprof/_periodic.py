"""Captures the job every so many steps or seconds."""

import importlib
import itertools
import time
from threading import Thread
from typing import Any

from sliceprof import _immunity
from sliceprof._agent import log
from sliceprof._capture import Capture, build_request, submit
from sliceprof._options import Tracer, check_count, check_one_of, check_secs

# Past every default deadline of a capture.
MAX_CAPTURE_SECS = 2 * 3600


class PeriodicHook:
    """Captures the whole job every `save_steps` steps or every `save_secs` seconds; give exactly one.

    The first capture comes after one interval. One that is due while the last is still going, or within
    `min_gap_secs` of its start, is skipped and logged. Every process may run the hook: only rank 0's
    requests count. Each capture lasts `duration_secs` (2 s by default) or `steps` whole steps.
    """

    def __init__(
        self,
        *,
        save_steps: int | None = None,
        save_secs: float | None = None,
        duration_secs: float | None = None,
        steps: int | None = None,
        logdir: str | None = None,
        hosts: str | None = None,
        tracer: Tracer | None = None,
        min_gap_secs: float = 10,
    ) -> None:
        check_secs("min_gap_secs", min_gap_secs, least=0)
        check_one_of(save_steps=save_steps, save_secs=save_secs)
        if save_steps is not None:
            check_count("save_steps", save_steps)
        if save_secs is not None:
            check_secs("save_secs", save_secs)
            if save_secs < min_gap_secs:
                raise ValueError(f"save_secs is under min_gap_secs, {min_gap_secs}; change one of them")
        self._interval = save_steps or save_secs or 0
        if duration_secs is None and steps is None:
            duration_secs = 2
        self._request = build_request(duration_secs, steps, logdir, hosts, tracer)
        self._is_by_steps = save_steps is not None
        # By seconds the interval keeps the gap already, and a step's jitter must not break it.
        self._min_gap_secs = min_gap_secs if self._is_by_steps else 0
        self._due: float | None = None
        self._position, self._has_gone_back = 0.0, False
        self._last: tuple[Thread, float] | None = None
        _immunity.ensure()

    def step(self, number: int) -> None:
        """Call as step `number` begins. It waits for neither the agent nor the capture."""
        now = time.monotonic()
        position = int(number) if self._is_by_steps else now
        if self._due is not None and position < self._position:
            # Numbers that keep going back restart with each epoch, and must still add up to the interval.
            self._due -= self._position - position + 1 if self._has_gone_back else 0
            self._has_gone_back = True
        # A job that goes back to a checkpoint counts from there.
        if self._due is None or position + self._interval < self._due:
            self._due = position + self._interval
        self._position = position
        if position < self._due:
            return
        self._due = position + self._interval - (position - self._due) % self._interval
        if self._last and self._last[0].is_alive():
            log.warning("skipped the capture at step %s: the one before is still going", number)
        elif self._last and now - self._last[1] < self._min_gap_secs:
            log.warning(
                "skipped the capture at step %s: under %s s since the last", number, self._min_gap_secs
            )
        else:
            thread = Thread(target=self._capture, args=[int(number)], name="sliceprof-periodic", daemon=True)
            self._last = (thread, now)
            thread.start()

    def session_run_hook(self) -> Any:
        """This hook as a `tf.compat.v1.train.SessionRunHook`. It counts global steps, or else runs."""
        train = importlib.import_module("tensorflow").compat.v1.train
        hook, runs = self, itertools.count(1)

        class Adapter(train.SessionRunHook):  # type: ignore[misc,name-defined]
            def begin(self) -> None:
                self._global_step = train.get_global_step()

            def before_run(self, run_context: Any) -> Any:
                return None if self._global_step is None else train.SessionRunArgs(self._global_step)

            def after_run(self, run_context: Any, run_values: Any) -> None:
                hook.step(next(runs) if self._global_step is None else run_values.results)

        return Adapter()

    def _capture(self, step: int) -> None:
        trigger = f"the job's periodic hook at step {step}"
        try:
            accepted = submit(self._request | {"trigger": trigger, "only_from_rank_0": True})
            if accepted is None:
                return
            manifest = Capture(accepted["id"]).wait(MAX_CAPTURE_SECS)
        except Exception as error:
            log.warning("no capture at step %s: %s", step, error)
            return
        if manifest["state"] == "succeeded":
            log.info("the capture at step %s is in %s", step, manifest["path"])
        else:
            log.warning("the capture at step %s is %s: %s", step, manifest["state"], manifest.get("message"))
