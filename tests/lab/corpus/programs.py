"""The XLA programs that the loops run, on a 2×2 mesh. Real compute and collectives are kept tiny."""

# mypy: allow-untyped-calls

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from corpus.device import call

WIDTH, ROWS = 32, 8
# What `large_step` sums over each axis of the mesh.
LARGE_BYTES = 256 * 1024
SCANNED_STEPS = 4
# Two microbatches through two stages.
PIPELINE_TICKS = 3
SHARDED = P(("fsdp", "tensor"))
NEXT_STAGE = [(0, 1), (1, 0)]

Result = tuple[Array, Array]
Program = Callable[[Array, Array], Result]


def gradient(weights: Array, batch: Array) -> Array:
    return batch.T @ jnp.tanh(batch @ weights)


def all_reduce(x: Array) -> Array:
    # The tanh keeps XLA from merging the two sums.
    total: Array = lax.psum(jnp.tanh(lax.psum(x, "tensor")), "fsdp")
    return total


def finish(weights: Array, grads: Array) -> Result:
    """The new weights and the loss. Both wait for the step's end to be logged."""
    weights = call("step_end", weights - 1e-4 * grads)
    return weights, weights.mean()


def train_step(weights: Array, batch: Array) -> Result:
    return finish(weights, all_reduce(gradient(weights, forward(weights, batch))))


def forward(weights: Array, batch: Array, target: str = "train") -> Array:
    return call(target, batch @ weights)


def train_step_with_hooks(weights: Array, batch: Array) -> Result:
    weights, loss = train_step(weights, batch)
    return weights, loss + jnp.linalg.norm(weights)


def local_step(weights: Array, batch: Array) -> Result:
    return finish(weights, gradient(weights, forward(weights, batch)))


def large_step(weights: Array, batch: Array) -> Result:
    grads = gradient(weights, forward(weights, batch))
    copies = jnp.tile(grads, (LARGE_BYTES // grads.nbytes, 1, 1))
    return finish(weights, all_reduce(copies).mean(0))


def eval_step(weights: Array, batch: Array) -> Result:
    return weights, lax.psum(forward(weights, batch, "eval").mean(), ("fsdp", "tensor"))


def local_grads(grads: Array, batch: Array) -> Result:
    grads += gradient(grads, forward(grads, batch))
    return grads, grads.mean()


def reduced_grads(grads: Array, batch: Array) -> Result:
    grads += lax.psum(gradient(grads, forward(grads, batch)), "fsdp")
    return grads, grads.mean()


def apply_update(weights: Array, grads: Array) -> Result:
    return finish(weights, all_reduce(grads @ weights))


def scanned_steps(weights: Array, batch: Array) -> Result:
    def step(weights: Array, _: None) -> tuple[Array, None]:
        grads = lax.psum(gradient(weights, forward(weights, batch)), ("fsdp", "tensor"))
        return weights - 1e-4 * grads, None

    weights, _ = lax.scan(step, weights, length=SCANNED_STEPS)
    return finish(weights, jnp.zeros_like(weights))


def pipeline_step(weights: Array, batch: Array) -> Result:
    """Both stages work in every tick, and then exchange activations. Ranks 0 and 1 are the first stage."""

    def tick(x: Array, _: None) -> tuple[Array, None]:
        return lax.ppermute(forward(weights, x), "fsdp", NEXT_STAGE), None

    x, _ = lax.scan(tick, batch, length=PIPELINE_TICKS)
    return finish(weights, lax.psum(gradient(weights, x), "tensor"))


def fill_drain_step(weights: Array, batch: Array) -> Result:
    """One microbatch, so one stage works at a time."""
    for stage in ("stage0", "stage1"):
        batch = lax.ppermute(forward(weights, batch, stage), "fsdp", NEXT_STAGE)
    return finish(weights, all_reduce(gradient(weights, batch)))


def pmap_step(weights: Array, batch: Array) -> Result:
    return finish(weights, lax.pmean(gradient(weights, forward(weights, batch)), "batch"))


class Programs:
    """Compiles each program once, however often the job changes its shape."""

    def __init__(self) -> None:
        self._mesh = Mesh(np.array(jax.devices()).reshape(-1, 2), ("fsdp", "tensor"))
        self._jitted: dict[object, Any] = {}
        self.pmap_step = jax.pmap(pmap_step, axis_name="batch")

    def jit(self, program: Program) -> Any:
        if program not in self._jitted:
            specs = (P(), P() if program is apply_update else SHARDED)
            mapped = jax.shard_map(program, mesh=self._mesh, in_specs=specs, out_specs=P(), check_vma=False)
            self._jitted[program] = jax.jit(mapped)
        return self._jitted[program]

    def weights(self) -> Array:
        return self._place(P(), np.eye(WIDTH, dtype="f4"))

    def batch(self, rows: int = ROWS) -> Array:
        return self._place(SHARDED, np.full((rows, WIDTH), 0.01, "f4"))

    def _place(self, spec: P, local: np.ndarray) -> Array:
        array: Array = jax.make_array_from_process_local_data(NamedSharding(self._mesh, spec), local)
        return array
