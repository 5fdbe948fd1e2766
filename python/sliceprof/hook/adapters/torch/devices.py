"""Whether the rank's devices have run out of work.

CUDA is asked only on the job's own thread. From another, a query can break the capture of a graph, and makes
a context on the first GPU.
"""

import sys
from threading import get_ident
from time import monotonic_ns
from typing import Any

from ...faults import shielded
from ...steps import loop
from ...wrappers import watched

# The host is at most so many steps ahead, since a device's queue holds only so many kernels.
MAX_STEPS_QUEUED = 2
MIN_OVERDUE_NS = 200_000_000
_OTHERS = ("xpu", "mtia", "hpu", "npu")


def is_on_tpu(torch: Any) -> bool:
    """TorchTPU takes this name only on a host that has one."""
    return bool(torch._C._get_privateuse1_backend_name() == "tpu")


class Devices:
    def __init__(self, torch: Any) -> None:
        self._torch, self._cuda = torch, torch.cuda
        self.stepped_ns = monotonic_ns()
        self._step_ns = 0
        self._event: Any = None
        self._device: int | None = None
        # Whether they had ended the step before by the time that the last batch came.
        self._were_starved = False

    def end_step(self, now: int) -> bool:
        """False within the capture of a graph, where nothing may be done."""
        if self._cuda._initialized and not self._mark():
            return False
        self._step_ns, self.stepped_ns = now - self.stepped_ns, now
        return True

    def accelerator(self) -> str | None:
        """The type of those that are in use, as PyTorch names it."""
        if self._cuda._initialized:
            return "cuda"
        if is_on_tpu(self._torch):
            return "tpu"
        return next((it for it in _OTHERS if getattr(vars(self._torch).get(it), "_initialized", False)), None)

    def is_capturing(self) -> bool:
        return bool(self._cuda._initialized and self._cuda.is_current_stream_capturing())

    def is_overdue(self, since_ns: int | None = None) -> bool:
        """Whether more time has passed, by default since the last step, than any queue of steps lasts."""
        waited_ns = monotonic_ns() - (self.stepped_ns if since_ns is None else since_ns)
        return waited_ns > max(MAX_STEPS_QUEUED * self._step_ns, MIN_OVERDUE_NS)

    def wait_for_host(self) -> bool:
        """On a CPU, whatever the thread has begun has ended."""
        return self._were_starved or self.is_overdue(loop.active_ns) or self.accelerator() is None

    def _mark(self) -> bool:
        device = self._cuda.current_device()
        # A job that never chose its device has no context on the current one, and must not be given one.
        if device != self._device and not self._torch._C._cuda_hasPrimaryContext(device):
            return True
        if self.is_capturing():
            return False
        if self._event is None:
            loaders = sys.modules["torch.utils.data.dataloader"]._BaseDataLoaderIter
            loaders.__next__ = watched(loaders.__next__, after=shielded(self._fed, "cannot follow the GPU"))
        if device != self._device:
            self._event, self._device = self._cuda.Event(), device
        self._event.record()
        return True

    def _fed(self, *_: object) -> None:
        if get_ident() == loop.thread and self._cuda._initialized and not self.is_capturing():
            self._were_starved = self._event.query()
