"""A data-parallel Flax NNX loop, with Grain and Orbax. It knows no sliceprof.

It reads each step's loss, so its devices are idle while it waits for input, and it can time that itself.
"""

# mypy: allow-untyped-calls, disable-error-code="import-not-found, import-untyped, untyped-decorator"
import itertools
import os
from pathlib import Path
from typing import Any

import grain
import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax import nnx

from trainers.jobs import storage
from trainers.jobs.stopwatch import note, timed

RECORDS, ROWS, WIDTH, CLASSES = 4, 64, 512, 10


class Records:
    def __len__(self) -> int:
        return 10_000

    def __getitem__(self, index: int) -> Any:
        storage.fetch()
        return np.random.default_rng(index).random((ROWS, WIDTH), np.float32)


def loss_of(model: Any, features: jax.Array) -> Any:
    labels = features[..., :CLASSES].argmax(axis=-1)
    return optax.softmax_cross_entropy_with_integer_labels(model(features), labels).mean()


@nnx.jit
def train_step(model: Any, optimizer: Any, features: jax.Array) -> Any:
    loss, gradients = nnx.value_and_grad(loss_of)(model, features)
    optimizer.update(model, gradients)
    return loss


@nnx.jit
def eval_step(model: Any, features: jax.Array) -> Any:
    return loss_of(model, features)


def main() -> None:
    jax.distributed.initialize(os.environ["TRAINER_PEERS"], 2, storage.rank())
    mesh = jax.sharding.Mesh(jax.devices(), ("data",))
    everywhere, split = (jax.NamedSharding(mesh, spec) for spec in (jax.P(), jax.P("data")))
    rngs = nnx.Rngs(0)
    hidden = [layer for _ in range(4) for layer in (nnx.Linear(WIDTH, WIDTH, rngs=rngs), nnx.relu)]
    model = nnx.Sequential(*hidden, nnx.Linear(WIDTH, CLASSES, rngs=rngs))
    optimizer = nnx.Optimizer(model, optax.adamw(1e-3), wrt=nnx.Param)
    nnx.update((model, optimizer), jax.device_put(jax.device_get(nnx.state((model, optimizer))), everywhere))

    records = grain.MapDataset.source(Records()).shuffle(seed=0)[jax.process_index() :: 2]
    options = grain.ReadOptions(num_threads=1, prefetch_buffer_size=2)
    batches = iter(records.repeat().batch(RECORDS).to_iter_dataset(options))
    held_out = jax.make_array_from_process_local_data(split, records.batch(RECORDS)[0])
    manager = ocp.CheckpointManager(
        Path("saved").resolve(), options=ocp.CheckpointManagerOptions(max_to_keep=2)
    )

    for step in itertools.count(1):
        note("step", "begins")
        with timed("input"):
            features = jax.make_array_from_process_local_data(split, next(batches))
        print(step, float(train_step(model, optimizer, features)))
        if step % 100 == 0:
            with timed("evaluation"):
                print("held out", np.mean([float(eval_step(model, held_out)) for _ in range(40)]))
            with timed("checkpoint"):
                manager.save(step, args=ocp.args.StandardSave(nnx.state((model, optimizer))))
                manager.wait_until_finished()


if __name__ == "__main__":
    main()
