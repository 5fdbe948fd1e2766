"""Waits, in any process that imports PyTorch, for a process group or an optimizer's step.

Launchers and loader workers have neither, so they load no more of the hook than this and `torch_profilers`.
"""

from __future__ import annotations

import os
import sys

from .. import BRIDGE, TORCH_XLA, claim_process
from ..faults import excuse, shielded
from ..wrappers import watched
from . import torch_profilers

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

FAILURE = "cannot follow the job's steps"

_is_in_step = False


def watch(torch: Any) -> None:
    torch_profilers.watch()
    # Or Dynamo would trace into them. This form imports it no sooner than an optimizer does.
    hooks = sys.modules["torch.optim.optimizer"]
    hooks.register_optimizer_step_pre_hook(torch._disable_dynamo(_before_step))
    hooks.register_optimizer_step_post_hook(torch._disable_dynamo(_after_step))
    if c10d := sys.modules.get("torch.distributed.distributed_c10d"):
        joining = shielded(_joining, "cannot watch the job's rendezvous")
        vars(c10d)["rendezvous"] = watched(c10d.rendezvous, joining)
        joined = shielded(_joined, "did not start")
        vars(c10d)["_update_default_pg"] = watched(c10d._update_default_pg, after=joined)


def _before_step(_optimizer: Any, _args: Any, _kwargs: Any) -> None:
    global _is_in_step
    _is_in_step = True


def _after_step(optimizer: Any, _args: Any, _kwargs: Any) -> None:
    """A step that calls its parent class's, or another optimizer's, ends twice. The first end counts."""
    global _is_in_step
    if _is_in_step:
        _is_in_step = False
        try:
            _stepped(optimizer)
        except BaseException as error:
            if not excuse(error, FAILURE):
                raise


def _first_step(optimizer: Any) -> None:
    global _stepped
    _stepped = id
    distributed = sys.modules["torch.distributed"]
    if distributed.is_available() and distributed.is_initialized():
        _start(distributed.get_rank(), distributed.get_world_size())
    else:
        _start(*_from_launcher())
    _stepped(optimizer)


_stepped: Callable[[Any], object] = _first_step


def _joining(_url: object = None, rank: object = -1, size: object = -1, *_: Any, **__: Any) -> None:
    from .. import frames, startup

    given = _from_launcher()
    rank, size = (it if type(it) is int and it >= 0 else given[n] for n, it in enumerate((rank, size)))
    if rank < size and size > 1 and not _may_be_xla() and _stepped is _first_step:
        startup.joining(rank, size, f"init_process_group, in {frames.place(frames.walk(sys._getframe()))}")


def _joined(_: None, group: Any) -> None:
    if group is not None and _stepped is _first_step and not _may_be_xla():
        _start(group.rank(), group.size())


def _may_be_xla() -> bool:
    """Such a job may have a group for its data alone. If it is PyTorch's, its first step says so."""
    return BRIDGE in sys.modules or TORCH_XLA in sys.modules


def _from_launcher() -> tuple[int, int]:
    rank, size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    is_given = rank.isdecimal() and size.isdecimal() and int(rank) < int(size)
    return (int(rank), int(size)) if is_given else (0, 1)


def _start(rank: int, size: int) -> None:
    global _stepped
    if TORCH_XLA not in sys.modules:
        from . import torch

        if claim_process():
            shielded(torch.offer_store, "cannot find the job's other hosts")(rank, size)
            _stepped = torch.start(rank, size)
