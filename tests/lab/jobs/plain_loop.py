"""One JAX process that knows nothing of sliceprof, with the habits of real training scripts as flags.

It prints "ready" after five steps, and "step N" for each. A file named by --control can hold seconds to add
to every step.
"""

import argparse
import contextlib
import itertools
import multiprocessing
import os
import time
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def load_batch(seed: int) -> Any:
    return np.random.default_rng(seed).standard_normal((8, 64), dtype="f4")


def augment(seed: int) -> Any:
    """In a spawned worker, this brings up a JAX backend of its own."""
    return np.asarray(jnp.flip(load_batch(seed)))


@jax.jit
def learning_rate(step: Any) -> Any:
    return 1e-3 / (1 + step)


@jax.jit
def eval_step(weights: Any, batch: Any) -> Any:
    return (jnp.tanh(batch @ weights) ** 2).mean()


@jax.jit
def train_step(weights: Any, batch: Any, rate: Any) -> Any:
    loss, gradient = jax.value_and_grad(eval_step)(weights, batch)
    return weights - rate * gradient, {"loss": loss}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rank", type=int, default=0)
    parser.add_argument("--size", type=int, default=1)
    parser.add_argument("--peers")
    parser.add_argument("--steps", type=int)
    parser.add_argument("--step-secs", type=float, default=0.02)
    parser.add_argument("--markers-from", type=int, help="mark steps, counting from this")
    parser.add_argument("--ahead-of-time", action="store_true")
    parser.add_argument("--loader", choices=["fork", "spawn"])
    parser.add_argument("--server", type=int, help="start a profiler server of its own")
    parser.add_argument("--control", type=Path)
    parser.add_argument("--trace-on", type=Path, help="trace three steps into this folder once it exists")
    parser.add_argument("--eval-on", type=Path, help="evaluate for as long as this file exists")
    args = parser.parse_args()

    pool = None
    if args.loader == "spawn":
        pool = multiprocessing.get_context("spawn").Pool(1)
        pool.apply(augment, [0])
    if args.peers:
        jax.distributed.initialize(args.peers, args.size, args.rank, coordinator_bind_address=args.peers)
    weights, batch = jnp.eye(64), load_batch(0)
    if args.server:
        jax.profiler.start_server(args.server)
    if args.loader == "fork":
        pool = multiprocessing.get_context("fork").Pool(1, maxtasksperchild=5)
    step_function: Any = train_step
    if args.ahead_of_time:
        step_function = train_step.lower(weights, batch, learning_rate(0)).compile()

    traced_from = None
    for step in itertools.islice(itertools.count(), args.steps):
        if args.trace_on and traced_from is None and args.trace_on.exists():
            traced_from = step
            jax.profiler.start_trace(args.trace_on)
        if pool:
            batch = pool.apply(augment if args.loader == "spawn" else load_batch, [step])
        marker: Any = contextlib.nullcontext()
        if args.markers_from is not None:
            marker = jax.profiler.StepTraceAnnotation("train", step_num=args.markers_from + step)
        with marker:
            learning_rate(step + 1)
            weights, metrics = step_function(weights, batch, learning_rate(step))
        float(metrics["loss"])
        extra = float(args.control.read_text() or 0) if args.control and args.control.exists() else 0
        time.sleep(args.step_secs + extra)
        while args.eval_on and args.eval_on.exists():
            float(eval_step(weights, batch))
            time.sleep(0.01)
        if traced_from is not None and step == traced_from + 2:
            jax.profiler.stop_trace()  # type: ignore[no-untyped-call]
            os.write(1, b"traced\n")
        os.write(1, f"step {step}\n".encode() + (b"ready\n" if step == 5 else b""))


if __name__ == "__main__":
    main()
