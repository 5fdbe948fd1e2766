"""Takes five steps in each shape of training, on two ranks of `mp.spawn`, and prints the hook's count."""

import json
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn, optim

STEPS = 5


def model() -> Any:
    return nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))


def step_of(net: Any, *updates: Callable[[], object], microbatches: int = 1) -> Callable[[], None]:
    def step() -> None:
        for _ in range(microbatches):
            net(torch.ones(2, 4)).sum().backward()
        for update in updates:
            update()

    return step


def accumulation() -> Callable[[], None]:
    net = nn.parallel.DistributedDataParallel(model())
    return step_of(net, optim.AdamW(net.parameters(), fused=True).step, microbatches=3)


def fsdp2() -> Callable[[], None]:
    from torch.distributed.fsdp import fully_shard

    net = fully_shard(model(), mesh=dist.device_mesh.init_device_mesh("cpu", (2,)))
    return step_of(net, optim.AdamW(net.parameters()).step)


def pipeline() -> Callable[[], None]:
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    net, rank, batch = model(), dist.get_rank(), torch.ones(4, 4)
    schedule = Schedule1F1B(PipelineStage(net, rank, 2, torch.device("cpu")), 2, nn.functional.mse_loss)
    optimizer = optim.SGD(net.parameters())

    def step() -> None:
        schedule.step(target=batch) if rank else schedule.step(batch)
        optimizer.step()

    return step


def compiled() -> Callable[[], None]:
    net = model()
    update = torch.compile(optim.SGD(net.parameters()).step, backend="eager")
    return step_of(torch.compile(net, backend="eager", fullgraph=True), update)


def two_optimizers() -> Callable[[], None]:
    net = model()
    return step_of(net, optim.SGD(net[0].parameters()).step, optim.Adam(net[1].parameters()).step)


def zero() -> Callable[[], None]:
    from torch.distributed.optim import ZeroRedundancyOptimizer

    net = model()
    return step_of(net, ZeroRedundancyOptimizer(net.parameters(), optim.Adam).step)


def subclass() -> Callable[[], None]:
    class Clipped(optim.SGD):  # type: ignore[misc]
        def step(self) -> None:
            super().step()

    net = model()
    return step_of(net, Clipped(net.parameters()).step)


def in_backward() -> Callable[[], None]:
    net = model()
    for parameter in net.parameters():
        parameter.register_post_accumulate_grad_hook(lambda _, it=optim.SGD([parameter]): it.step())  # noqa: B008
    return step_of(net)


SHAPES = (accumulation, fsdp2, pipeline, compiled, two_optimizers, zero, subclass, in_backward)


def main(rank: int, port: str) -> None:
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)
    loop, counted = sys.modules["_sliceprof_hook.steps"].loop, {}
    for shape in SHAPES:
        step = shape()
        # The optimizer before may still exist, and then it takes a step to see that it is done.
        step()
        before = loop.step
        for _ in range(STEPS):
            step()
        counted[shape.__name__] = loop.step - before
    sys.stdout.write(json.dumps(counted) + "\n")
    sys.stdout.flush()
    if rank == 1:
        raise KeyError("the end")  # the line that raises
    dist.barrier()


if __name__ == "__main__":
    torch.multiprocessing.spawn(main, (sys.argv[1],), nprocs=2)
