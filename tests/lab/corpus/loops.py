"""Training loops as people write them. Each docstring says what is special about its loop."""

# mypy: allow-untyped-calls

import contextlib
import itertools
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
from jax._src.distributed import global_state
from jax.experimental import multihost_utils
from jax.profiler import StepTraceAnnotation as Step

from corpus import programs
from corpus.trainer import Trainer

MICROBATCHES = 4


def blocking(t: Trainer) -> None:
    """The marker holds the read, the dispatch and the wait for the result."""
    for n in t.steps():
        with Step("train", step_num=n):
            t.dispatch(t.read_batch()).block_until_ready()


def maxtext(t: Trainer, program: programs.Program = programs.train_step) -> None:
    """As MaxText: the marker holds the batch and the dispatch, and the loss is fetched one step late."""
    previous = None
    for n in t.steps():
        with Step("train", step_num=n):
            loss = t.dispatch(t.next_batch(), program)
        if previous is not None:
            float(previous)
        previous = loss


def dispatch_marker(t: Trainer) -> None:
    """The marker holds the dispatch alone, and the loss is fetched one step late."""
    previous = None
    for n in t.steps():
        batch = t.next_batch()
        with Step("train", step_num=n):
            loss = t.dispatch(batch)
        if previous is not None:
            float(previous)
        previous = loss


def every_tenth(t: Trainer) -> None:
    """The loop waits only for every tenth loss."""
    for n in t.steps():
        with Step("train", step_num=n):
            loss = t.dispatch(t.next_batch())
        if n % 10 == 9:
            float(loss)


def run_ahead(t: Trainer) -> None:
    """Reads on the loop's thread, which takes nearly all of the step, and waits for every tenth result."""
    for n in t.steps():
        with Step("train", step_num=n):
            loss = t.dispatch(t.read_batch())
        if n % 10 == 9:
            float(loss)


def never_waits(t: Trainer) -> None:
    """Only the runtime's limit on queued programs holds the loop back, so markers lead their runs by far."""
    for n in t.steps():
        with Step("train", step_num=n):
            t.dispatch(t.next_batch())


def axlearn(t: Trainer) -> None:
    """As AXLearn: a step compiled ahead of time, a marker around its call, a loss logged now and then."""
    compiled = t.programs.jit(programs.train_step).lower(t.weights, t.programs.batch()).compile()
    for n in t.steps():
        batch = t.next_batch()
        with Step("train", step_num=n):
            t.weights, loss = compiled(t.weights, batch)
        if n % 8 == 0:
            bool(jnp.isfinite(loss))


def levanter(t: Trainer) -> None:
    """As Levanter: no marker, a wait for every loss, and another program on the steps that have hooks."""
    for n in t.steps():
        program = programs.train_step if n % 5 else programs.train_step_with_hooks
        jnp.isnan(t.dispatch(t.next_batch(), program).item()).item()


def flax_pmap(t: Trainer) -> None:
    """As Flax's examples: pmap over host arrays, and metrics that pile up and are fetched together."""
    weights, metrics = np.eye(programs.WIDTH, dtype="f4")[None], []
    for n in t.steps():
        with Step("train", step_num=n):
            batch = np.asarray(t.next_batch().addressable_data(0))[None]
            weights, loss = t.programs.pmap_step(weights, batch)
            metrics.append(loss)
        if n % 6 == 5:
            np.mean([np.asarray(loss.addressable_data(0)) for loss in metrics])
            metrics.clear()
    jax.block_until_ready(weights)


def unnumbered(t: Trainer) -> None:
    """As PyTorch/XLA's examples: the marker has no number, and the loss is fetched every few steps."""
    for n in t.steps():
        batch = t.next_batch()
        with Step("train"):
            loss = t.dispatch(batch)
        if n % 5 == 0:
            float(loss)


def unmarked(t: Trainer) -> None:
    """No marker, and the loss is fetched one step late."""
    previous = None
    for _ in t.steps():
        loss = t.dispatch(t.next_batch())
        if previous is not None:
            float(previous)
        previous = loss


def jumping(t: Trainer) -> None:
    """Steps are numbered by the examples seen."""
    for examples in t.steps(lambda n: 256 * n):
        with Step("train", step_num=examples):
            loss = t.dispatch(t.next_batch())
        float(loss)


def restarting(t: Trainer) -> None:
    """Step numbers start again in each epoch of seven steps."""
    for n in t.steps(lambda n: n % 7):
        with Step("train", step_num=n):
            loss = t.dispatch(t.next_batch())
        float(loss)


def nested(t: Trainer) -> None:
    """Marked micro-steps, which only read, lie inside each step's marker."""
    for n in t.steps():
        with Step("train", step_num=n):
            for m in range(MICROBATCHES):
                with Step("microstep", step_num=m):
                    batch = t.read_batch()
            t.dispatch(batch).block_until_ready()


def evals(t: Trainer) -> None:
    """Marked evaluation steps outnumber the training steps, and take less time in all."""
    for n in t.steps():
        with Step("train", step_num=n):
            t.dispatch(batch := t.next_batch())
        for m in range(10 if n % 8 == 7 else 0):
            with Step("eval", step_num=m):
                float(t.programs.jit(programs.eval_step)(t.weights, batch)[1])


def unmarked_evals(t: Trainer) -> None:
    """As MaxText and Flax: evaluation has no marker of its own."""
    for n in t.steps():
        with Step("train", step_num=n):
            t.dispatch(batch := t.next_batch())
        if n % 6 == 5:
            sum(float(t.programs.jit(programs.eval_step)(t.weights, batch)[1]) for _ in range(4))


def accumulation(t: Trainer) -> None:
    """One marker launches four runs that have no collective, and an update that has."""
    for n in t.steps():
        with Step("train", step_num=n):
            grads = t.weights
            for _ in range(MICROBATCHES):
                grads, _ = t.programs.jit(programs.local_grads)(grads, t.next_batch())
            loss = t.dispatch(grads, programs.apply_update)
        float(loss)


def marked_accumulation(t: Trainer) -> None:
    """Each of a step's four runs has a collective and a marker of its own. The loss is fetched late."""
    previous = None
    for n in t.steps():
        with Step("train", step_num=n):
            grads = t.weights
            for m in range(MICROBATCHES):
                with Step("microstep", step_num=MICROBATCHES * n + m):
                    grads, _ = t.programs.jit(programs.reduced_grads)(grads, t.next_batch())
            loss = t.dispatch(grads, programs.apply_update)
        if previous is not None:
            float(previous)
        previous = loss


def small_programs(t: Trainer) -> None:
    """A key, a learning rate and metrics are worked out op by op, each op a program."""
    key, previous = jax.random.PRNGKey(0), None
    for n in t.steps():
        with Step("train", step_num=n):
            jax.random.fold_in(key, n)
            loss = t.dispatch(t.next_batch())
        metrics = [jnp.minimum(jnp.cos(jnp.float32(n) / 1000) * 0.5 + 0.5, 1), jnp.exp(loss)]
        jax.device_get(previous)
        previous = metrics


def scanned(t: Trainer) -> None:
    """One program scans four updates. It is what the loop repeats and marks, so it counts as one step."""
    for n in t.steps(lambda n: programs.SCANNED_STEPS * n):
        with Step("train", step_num=n):
            loss = t.dispatch(t.next_batch(), programs.scanned_steps)
        float(loss)


_barriers = itertools.count()


def wait_at_barrier() -> None:
    assert global_state.client
    global_state.client.wait_at_barrier(f"step-{next(_barriers)}", 60_000)


def barrier(t: Trainer) -> None:
    """Hosts meet at an unannotated barrier before each step, so a late one costs no time in collectives."""
    for n in t.steps():
        with Step("train", step_num=n):
            batch = t.next_batch()
            wait_at_barrier()
            t.dispatch(batch).block_until_ready()


def annotated_barrier(t: Trainer) -> None:
    """The programs have no collective. An annotated barrier alone keeps the hosts in step."""
    for n in t.steps():
        with Step("train", step_num=n):
            t.dispatch(t.next_batch(), programs.local_step).block_until_ready()
        with jax.profiler.TraceAnnotation("wait_at_barrier"):
            wait_at_barrier()


def rank0_logs(t: Trainer) -> None:
    """Only rank 0 fetches the loss. The other ranks' loops run far ahead of it."""
    for n in t.steps():
        with Step("train", step_num=n):
            loss = t.dispatch(t.next_batch())
        if t.rank == 0:
            float(loss)


def rank0_marks(t: Trainer) -> None:
    """Only rank 0 has markers."""
    for n in t.steps():
        with Step("train", step_num=n) if t.rank == 0 else contextlib.nullcontext():
            loss = t.dispatch(t.next_batch())
        float(loss)


def sync_devices(t: Trainer) -> None:
    """Hosts meet in `sync_global_devices`, so a late one is waited for in a program that is not the step."""
    for n in t.steps():
        with Step("train", step_num=n):
            batch = t.next_batch()
            multihost_utils.sync_global_devices("step")
            t.dispatch(batch).block_until_ready()


def logger_thread(t: Trainer) -> None:
    """Another thread fetches each loss, and the loop waits until that thread is at most two steps behind."""
    with ThreadPoolExecutor(1, "logger") as logger:
        pending = []
        for n in t.steps():
            with Step("train", step_num=n):
                pending.append(logger.submit(float, t.dispatch(t.next_batch())))
            if len(pending) > 2:
                pending.pop(0).result()


def two_models(t: Trainer) -> None:
    """As a GAN: two programs of equal length take turns, with no marker."""
    for _ in t.steps():
        batch = t.next_batch()
        t.dispatch(batch, programs.reduced_grads)
        float(t.dispatch(batch))


def bucketed(t: Trainer) -> None:
    """Batches are padded to one of three lengths, so the step is one of three programs of the same name."""
    buckets = [t.programs.batch(programs.ROWS * size) for size in (1, 1, 2, 1, 3, 2)]
    for n in t.steps():
        with Step("train", step_num=n):
            t.next_batch()
            loss = t.dispatch(buckets[n % len(buckets)])
        float(loss)
