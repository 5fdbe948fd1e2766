"""Sees the loop's runs end, by asking. To block on one would abort the process if the job ended meanwhile."""

from collections.abc import Callable
from typing import Any

from .steps import ENDED, Loop, Run

# So many runs are always asked.
NEWEST = 32


class Completions:
    def __init__(self, loop: Loop, has_ended: Callable[[Any], bool | None]) -> None:
        self._loop, self._queue, self._has_ended = loop, loop.queue, has_ended
        self.running: Run | None = None
        """The oldest run that may not have ended, if a later one is known not to have."""
        self.unfinished = self.unseen_steps = 0
        self.ended_ns = 0
        """When a run was last seen to have ended."""
        self.is_blind = False
        """Nothing showed whether the last run has ended."""
        self.are_hidden = False
        """Runs lose their witnesses before they are seen to end, as when the next run is given them."""
        self.waited_ns = 0
        """For the caller to set: when the loop was last seen to wait for its devices."""
        self._started = (0, 0)
        self._looked_ns = 0

    def look(self, now: int) -> tuple[int, int, int] | None:
        """If a step has started on the devices since the last look: its source, its count and the time."""
        runs, pending, is_known = list(self._queue.copy()), None, not self.is_blind
        ended = self._surely_ended(runs)
        for index, run in enumerate(runs[ended:], ended):
            # Once the loop has gone on from a wait, what it had queued has ended.
            if index and runs[index - 1].dispatched_ns < self.waited_ns < run.dispatched_ns:
                ended = index
            if run.witness is ENDED:
                ended += ended == index
                continue
            state = None if run.witness is None else self._has_ended(run.witness)
            self.are_hidden |= state is None and run.is_main
            is_known = state is not None
            if state:
                ended, self.are_hidden = index + 1, self.are_hidden and not run.is_main
            elif is_known:
                pending = run
                break
        ended = ended if pending else len(runs)
        self.running, self.is_blind = runs[ended] if pending else None, not is_known
        self.unfinished = sum(run.witness is not ENDED for run in runs[ended:])
        self.unseen_steps = max(pending.steps - runs[ended].steps, 0) if pending else 0
        self._loop.spent = spent = runs[:ended]
        for run in spent:
            if self._queue and self._queue[0] is run:
                self._queue.popleft()
        if ended:
            self.ended_ns = now
        looked_ns, self._looked_ns = self._looked_ns, now
        latest = self.running or (runs[-1] if runs else None)
        if latest is None or not latest.steps or (latest.source, latest.steps) == self._started:
            return None
        self._started = (latest.source, latest.steps)
        first = next(run for run in runs if run.steps == latest.steps and run.source == latest.source)
        # Exact for a step that found the devices idle. Any other started since the last look.
        return *self._started, max(first.dispatched_ns, looked_ns)

    def _surely_ended(self, runs: list[Run]) -> int:
        """A quick loop queues hundreds of runs between looks. Those before one that ended have too."""
        late = range(len(runs) - NEWEST, len(runs)) if len(runs) > 2 * NEWEST else ()
        index = next((index for index in late if runs[index].is_main), 0)
        witness = runs[index].witness if index else None
        return index if witness is not None and (witness is ENDED or self._has_ended(witness)) else 0

    def release(self, is_all: bool = False) -> None:
        """Lets go of witnesses at once, from any thread."""
        for run in [*self._queue.copy(), *self._loop.spent]:
            is_held = run.witness is not None and run.witness is not ENDED
            if is_held and (is_all or self._has_ended(run.witness)):
                run.witness = ENDED
