"""Follows the job's loop: its steps, and the runs that it has queued on its devices.

Steps are the job's markers, or else what the adapter takes for one. The functions that the job's thread calls
here take a microsecond or two, and do not block. They run at every step, so they spell out what `watched` and
`shielded` would do with three more calls.
"""

import collections
import operator
import sys
from collections.abc import Sequence
from threading import get_ident
from time import monotonic_ns
from typing import Any

from .faults import Suppress, excuse, hide_hook
from .frames import walk
from .wrappers import named_after

MAX_QUEUED = 1024
MAX_MARKER_NAMES = 64
# After this many steps with no marker, the markers belonged to something else.
MAX_STEPS_UNMARKED = 1000
# In these the hook learns which functions the loop runs in.
FIRST_STEPS = 3
FAILURE = "cannot follow the job's steps"

# As a witness: there is nothing to wait for.
ENDED = object()


class Program:
    """What the hook's thread keeps count of for the adapter."""

    is_evaluation = False
    device_ns = 0


class Run:
    """One piece of work for the devices, or the mark at which a step begins. They take these in order."""

    __slots__ = ("dispatched_ns", "is_main", "main_runs", "program", "source", "steps", "witness")

    def __init__(
        self,
        dispatched_ns: int,
        source: int,
        steps: int,
        witness: Any,
        program: Program | None,
        is_main: bool,
    ) -> None:
        self.dispatched_ns, self.source, self.steps = dispatched_ns, source, steps
        self.witness, self.program, self.is_main = witness, program, is_main
        # How many runs of the main program came before it.
        self.main_runs = loop.main_runs
        loop.main_runs += is_main


class Loop:
    """The job's thread writes the public fields, and any other may read them."""

    def __init__(self) -> None:
        self.thread: int | None = None
        """The thread that steps."""
        self.step: int | None = None
        """The step that began last."""
        self.first_step: int | None = None
        """The job's own number for its first step."""
        self.active_ns = monotonic_ns()
        """When that thread last began a step or dispatched a program."""
        self.source = 0
        """Changes when other markers, or another program, become the steps."""
        self.functions: set[tuple[str, str]] = set()
        """The functions that the loop runs in, each with its file."""
        self.queue: collections.deque[Run] = collections.deque(maxlen=MAX_QUEUED)
        """Only the hook's thread takes from it."""
        self.spent: Sequence[Run] = ()
        """Ended runs, for the job's thread to free. On another, each array would take the GIL from it."""
        self.main_runs = 0

        self._followed: object = None
        self._steps = self._begun = self._steps_unmarked = 0
        self._has_risen = False
        self._markers: dict[str, int] = {}

    def marked(self, name: str, number: object) -> None:
        count = self._markers.get(name, 0)
        if count or len(self._markers) < MAX_MARKER_NAMES:
            self._markers[name] = count + 1
        if name != self._followed:
            if isinstance(self._followed, str) and self._standing(name) <= self._standing(self._followed):
                return self.touched()
            self._follow(name)
        self._steps_unmarked = 0
        if type(number) is not int:
            number = _from_numpy(number)
        if self.first_step is None:
            self.first_step = number
        self._begin(count if number is None else number)
        self.queue.append(Run(self.active_ns, self.source, self._steps, ENDED, None, False))

    def stepped(self, source: object, number: int, witness: Any, program: Program | None = None) -> None:
        """A run that is a step, unless the job marks its steps. `source` is whatever all such runs share."""
        if source is not self._followed:
            if isinstance(self._followed, str) and self._steps_unmarked < MAX_STEPS_UNMARKED:
                self._steps_unmarked += 1
                if self._begun <= FIRST_STEPS and self._steps_unmarked == 1:
                    self._note_functions()
                return self.dispatched(witness, program, is_main=True)
            self._follow(source)
        self._begin(number)
        self.queue.append(Run(self.active_ns, self.source, self._steps, witness, program, True))

    def dispatched(self, witness: Any, program: Program | None = None, is_main: bool = False) -> None:
        """Any other run. The adapter's `has_ended` gets `witness`, which is kept until it says yes."""
        # An input thread may go on dispatching while the loop hangs.
        if self.thread is None or self.thread == get_ident():
            self.active_ns = now = monotonic_ns()
            self.queue.append(Run(now, self.source, self._steps, witness, program, is_main))

    def touched(self) -> None:
        """A sign of life that is too small to follow."""
        if self.thread is None or self.thread == get_ident():
            self.active_ns = monotonic_ns()

    @property
    def marks_training(self) -> bool:
        """Then an evaluation is no step, even while it is the program that has run most."""
        return isinstance(self._followed, str) and self._standing(self._followed)[0]

    def _standing(self, name: str) -> tuple[bool, int]:
        """An evaluation may mark steps of its own, and more of them."""
        return "train" in name.lower(), self._markers.get(name, 0) // (1 if name == self._followed else 2)

    def _follow(self, source: object) -> None:
        self._followed, self.first_step, self._has_risen = source, None, False
        self._steps = self._begun = 0
        self.functions = set()
        self.source += 1

    def _begin(self, number: int) -> None:
        # A job may mark only every so many steps, mark one twice, or give all the same number.
        rise = number - self.step if self._begun and self.step is not None else -1
        self._has_risen |= rise > 0
        self._steps += rise if rise > 0 else int(rise < 0 or not self._has_risen)
        self._begun += 1
        if self._begun <= FIRST_STEPS:
            self._note_functions()
        self.thread, self.step, self.active_ns, self.spent = get_ident(), number, monotonic_ns(), ()

    def _note_functions(self) -> None:
        self.functions |= {(frame.function, frame.file) for frame in walk(sys._getframe())}


def _from_numpy(number: Any) -> int | None:
    """Reading any other array would wait for its device."""
    if type(number).__module__ == "numpy":
        with Suppress(TypeError):
            return operator.index(number)
    return None


loop = Loop()


def follow_markers(marker: Any) -> None:
    """`marker` is the framework's class of step markers."""
    original = marker.__init__

    def __init__(*args: Any, **kwargs: Any) -> None:
        try:
            original(*args, **kwargs)
        except BaseException as error:
            hide_hook(error)
            raise
        try:
            name = args[1] if len(args) > 1 else kwargs["name"]
            # A subclass of str could run the job's code at each comparison.
            loop.marked(name if type(name) is str else str.__str__(name), kwargs.get("step_num"))
        except BaseException as error:
            if not excuse(error, FAILURE):
                raise

    marker.__init__ = named_after(original, __init__)
