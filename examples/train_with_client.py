"""A small JAX job that uses the Python package.

    train_with_client.py --logdir demo-logs
    SLICEPROF_AGENT=127.0.0.1:7451 train_with_client.py --steps 1000 --slow-from 500

The first needs no agent, and traces steps 3 to 7 into the folder. With an agent the trace goes to the
coordinator's logdir, and the slowdown triggers a capture.
"""

import argparse
import logging
import time

import jax
import jax.numpy as jnp

import sliceprof


@jax.jit
def train_step(weights: jax.Array) -> jax.Array:
    return weights - 1e-4 * jnp.tanh(weights @ weights)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--port", type=int, default=9012, help="profiler server")
    parser.add_argument("--logdir")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--slow-from", type=int, metavar="STEP", help="make the input slow from this step on")
    args = parser.parse_args()
    logging.basicConfig(format="%(name)s: %(message)s")
    logging.getLogger("sliceprof").setLevel(logging.INFO)

    jax.profiler.start_server(args.port)
    reporter = sliceprof.StepReporter(sliceprof.SlowSteps(factor=3))
    profiler = sliceprof.Profiler("xplane", args.logdir, skip_first_steps=3, steps=5)

    weights = jnp.eye(256)
    for step in range(args.steps):
        reporter.step(step)
        profiler.step(step, wait_for=weights)
        with jax.profiler.StepTraceAnnotation("train", step_num=step):
            with jax.profiler.TraceAnnotation("load_batch"):
                time.sleep(0.1 if args.slow_from is not None and step >= args.slow_from else 0.01)
            weights = train_step(weights).block_until_ready()


if __name__ == "__main__":
    main()
