"""A plain JAX loop that stalls when told to. It knows nothing of sliceprof.

SIGUSR1 makes a rank call the function that `--orders` names, once its step has ended. SIGUSR2 ends the stall.
"""

# mypy: allow-untyped-calls

import argparse
import contextlib
import ctypes
import functools
import gc
import itertools
import os
import signal
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax._src import distributed
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

orders: list[str] = []


class ReleasedError(Exception):
    pass


def release(*_: object) -> None:
    raise ReleasedError


def sleep() -> None:
    time.sleep(3600)  # the line of sleep


def lock() -> None:
    held = threading.Lock()
    held.acquire()
    held.acquire()  # the line of lock


def pipe() -> None:
    os.read(os.pipe()[0], 1)  # the line of pipe


def iterate() -> None:
    """In no call at all."""
    for _ in map(time.sleep, [3600]):  # the line of iterate
        pass


def keep_gil() -> None:
    ctypes.PyDLL(None).pause()  # the line of keep_gil


def write_out() -> None:
    time.sleep(3600)  # the line of write_out


def late_for_barrier(wait: Callable[[str], object]) -> None:
    if jax.process_index() == jax.process_count() // 2:
        with contextlib.suppress(ReleasedError):
            sleep()
    wait("barrier")


def device_barrier() -> None:
    late_for_barrier(multihost_utils.sync_global_devices)


def service_barrier() -> None:
    client: Any = distributed.global_state.client
    late_for_barrier(lambda name: client.wait_at_barrier(name, 600_000))


def trace() -> None:
    """A compilation that costs nothing: it waits while JAX traces it."""
    jax.jit(lambda: time.sleep(3600))()


def compile_often() -> None:
    def chain(x: Any) -> Any:
        for size in range(1, 60):
            x = jax.lax.sort(jax.lax.pad(x, np.float32(size), [(1, 0, 0)]))
        return x

    def until_released() -> None:
        for size in itertools.takewhile(lambda _: not released, itertools.count(1)):
            jax.jit(chain).lower(np.ones(size, "f4")).compile()  # the line of compile_often

    # An exception in the middle of JAX's own code could be swallowed.
    released: list[int] = []
    signal.signal(signal.SIGUSR2, lambda number, _: released.append(number))
    # Traced, so that it is compiling even between two compilations.
    jax.jit(until_released)()
    signal.signal(signal.SIGUSR2, release)


def nap() -> None:
    time.sleep(0.8)  # the line of nap


def dawdle() -> None:
    """Waits in NumPy, which could as well be waiting for an array."""
    np.fromiter(map(time.sleep, [6]), object)


def collect() -> None:
    """One collection that keeps the GIL for 0.8 s, however fast the machine is."""
    cycle = type(
        "Cycle", (), {"__del__": staticmethod(functools.partial(ctypes.PyDLL(None).usleep, 800_000))}
    )()
    cycle.itself = cycle
    del cycle
    gc.collect(1)


def dear_one(x: jax.Array) -> jax.Array:
    """XLA runs a program that looks cheap on the caller's thread, which no accelerator does."""
    square = x.mean() * jax.numpy.tri(64)
    return ((square @ square).sum() > 0).astype(x.dtype)


@jax.jit
def spin(part: jax.Array) -> jax.Array:
    return jax.lax.while_loop(lambda y: y[0] < 2, jax.numpy.cos, part * dear_one(part))


def change_own_part(x: jax.Array, change: Callable[[jax.Array], jax.Array]) -> jax.Array:
    return jax.make_array_from_single_device_arrays(x.shape, x.sharding, [change(x.addressable_data(0))])


def main(args: argparse.Namespace) -> None:
    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    jax.distributed.initialize(args.peers, args.size, args.rank, local_device_ids=[0])
    signal.signal(signal.SIGUSR1, lambda *_: orders.append(args.orders.read_text()))
    signal.signal(signal.SIGUSR2, release)
    mesh = Mesh(np.array(jax.devices()), ("x",))
    split, whole = NamedSharding(mesh, PartitionSpec("x")), NamedSharding(mesh, PartitionSpec())
    x: jax.Array = jax.make_array_from_callback((args.size,), split, lambda _: np.ones(1, "f4"))
    train_step = jax.jit(lambda x: (x / x * dear_one(x), x.sum()), out_shardings=(split, whole))
    for count in itertools.count():
        if args.loop == "blocking":
            with jax.profiler.StepTraceAnnotation("train", step_num=count):
                x, loss = train_step(x)
                loss.block_until_ready()
            if float(loss) > args.size:
                orders.append(args.orders.read_text().removeprefix("all "))
        else:
            x, loss = train_step(x)
            if args.loop == "numpy":
                np.asarray(loss)
            elif args.rank == 0:
                float(loss)
        time.sleep(0.03)
        if count == 10:
            print("ready", flush=True)
        order = orders.pop() if orders else None
        if order == "spin":
            x = change_own_part(x, spin)
        elif order and order.startswith("all "):
            # The loss passes it on, so that all ranks obey after the same step.
            x = change_own_part(x, lambda part: part + 1)
        elif order == "raise":
            raise KeyError("a secret")  # the line of main
        elif order == "finish":
            with contextlib.suppress(ReleasedError):
                if args.rank == 0:
                    write_out()
            return
        elif order:
            with contextlib.suppress(ReleasedError):
                globals()[order]()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rank", type=int, required=True)
    parser.add_argument("--size", type=int, required=True)
    parser.add_argument("--peers", required=True)
    parser.add_argument("--orders", type=Path, required=True)
    loops = "async: only rank 0 fetches the loss; numpy: every rank waits in np.asarray, as MaxText's do"
    parser.add_argument("--loop", choices=["blocking", "async", "numpy"], help=loops)
    main(parser.parse_args())
