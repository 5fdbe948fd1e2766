"""One process of a real data-parallel JAX job on CPU, with a profiler server.

Start one per rank:  train.py --rank R --size N --port P --peers 127.0.0.1:PORT
As real jobs do, it dispatches a step inside its marker, and then waits for the step before.
It prints "ready" once it is stepping, and stops by itself after --seconds.
Without --peers the process runs alone: no collective, and a faster start.
To make one rank slow, give it a longer --input-ms or some --extra-compute.
"""

# JAX leaves parts of its API untyped.
# mypy: allow-untyped-calls

import argparse
import contextlib
import time

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, required=True, help="profiler server")
    parser.add_argument("--rank", type=int, default=0)
    parser.add_argument("--size", type=int, default=1)
    parser.add_argument("--peers", help="address of rank 0's rendezvous service")
    parser.add_argument("--input-ms", type=float, default=20, help="input wait per step")
    parser.add_argument(
        "--extra-compute", type=int, default=0, metavar="N", help="N more 256x256 matmuls per step"
    )
    parser.add_argument("--no-step-markers", action="store_true", help="leave steps unannotated")
    parser.add_argument("--step-log", type=argparse.FileType("w", 1), help="gets each step's end time")
    parser.add_argument("--seconds", type=float, default=120)
    return parser.parse_args()


def train(args: argparse.Namespace) -> None:
    if args.peers:
        jax.config.update("jax_cpu_collectives_implementation", "gloo")
        jax.distributed.initialize(args.peers, args.size, args.rank, coordinator_bind_address=args.peers)
    jax.profiler.start_server(args.port)

    mesh = Mesh(np.array(jax.devices()), ("data",))
    rows, whole = PartitionSpec("data"), PartitionSpec()

    def place(spec: PartitionSpec, local: np.ndarray) -> jax.Array:
        array: jax.Array = jax.make_array_from_process_local_data(NamedSharding(mesh, spec), local)
        return array

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=(whole, rows, rows), out_specs=whole)
    def train_step(weights: jax.Array, batch: jax.Array, extra: jax.Array) -> jax.Array:
        # The trip count is data, so every rank runs the same program, as with uneven sequence lengths.
        wide = jnp.tile(batch, (8, 4))
        wide = jax.lax.fori_loop(0, extra[0], lambda _, x: jnp.tanh(x @ x), wide)
        batch = wide[:32, :64]
        gradient = batch.T @ jnp.tanh(batch @ weights)
        total: jax.Array = jax.lax.psum(gradient, "data")
        return weights - 1e-4 * total

    def marker(step: int) -> contextlib.AbstractContextManager[object]:
        if args.no_step_markers:
            return contextlib.nullcontext()
        return jax.profiler.StepTraceAnnotation("train", step_num=step)

    weights = place(whole, np.eye(64, dtype="f4"))
    batch = place(rows, np.ones((32, 64), "f4"))
    rounds = place(rows, np.full(jax.local_device_count(), args.extra_compute, "i4"))
    step, end = 0, time.monotonic() + args.seconds
    while time.monotonic() < end:
        with marker(step):
            with jax.profiler.TraceAnnotation("load_batch"):
                time.sleep(args.input_ms / 1000)
            previous, weights = weights, train_step(weights, batch, rounds)
        previous.block_until_ready()
        if args.step_log:
            print(time.monotonic(), file=args.step_log)
        if step == 2:
            print("ready", flush=True)
        step += 1


if __name__ == "__main__":
    train(parse())
