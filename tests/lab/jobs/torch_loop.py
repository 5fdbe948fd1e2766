"""A plain DDP loop on Gloo. A file named FAULT.RANK in its working folder plants that fault on that rank."""

import datetime
import itertools
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader


def has(fault: str) -> bool:
    return Path(f"{fault}.{os.environ['RANK']}").exists()


def read_record() -> Any:
    if has("slow"):
        time.sleep(0.1)  # the slow line
    while has("hang"):
        time.sleep(0.2)  # the line that hangs
    if has("crash"):
        Path(f"crash.{os.environ['RANK']}").unlink()
        raise KeyError("no such record")  # the line that raises
    return torch.randn(256, 256)


class Records(torch.utils.data.IterableDataset):  # type: ignore[misc]
    def __iter__(self) -> Iterator[Any]:
        return (read_record() for _ in itertools.count())


def main() -> None:
    net = torch.nn.Sequential(torch.nn.Linear(256, 1024), torch.nn.GELU(), torch.nn.Linear(1024, 256))
    optimizer = torch.optim.SGD(net.parameters(), lr=1e-3)
    store, rank, size = next(dist.rendezvous("env://"))
    # torchrun keeps its store over a restart, and Gloo would dial the last attempt's addresses.
    store = dist.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)
    # The imports, the optimizer's among them, take seconds that differ by rank. No limit may include those.
    store.set(f"imported/{rank}", "")
    store.wait([f"imported/{peer}" for peer in range(size)])
    timeout = datetime.timedelta(seconds=int(os.environ.get("TIMEOUT", 600)))
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=timeout)
    model = torch.nn.parallel.DistributedDataParallel(net)
    for batch in DataLoader(Records(), batch_size=None):
        model(batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


if __name__ == "__main__":
    main()
