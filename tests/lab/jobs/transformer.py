"""One rank of a small transformer, trained on CPU the way MaxText is, with faults that can be planted.

    python transformer.py --rank R --size 4 --peers 127.0.0.1:Q [--port P] [--fault ...]

The mesh is fsdp x tensor = size/2 x 2. It prints "ready" once it is stepping. It has a prefetching input
thread, asynchronous dispatch, periodic evaluation and checkpoints, and no annotation but the step's. An XLA
custom call that sleeps plays the accelerator, so four ranks fit on two cores.

--fault, on --fault-rank or on every rank if that is -1:
    input       the input thread needs --fault-ms for a batch, in place of --input-ms
    compute     the device needs --fault-ms more in each step
    gc          every --fault-every steps, real gc.collect() calls for --fault-ms
    checkpoint  every --fault-every steps, a blocking write that takes --fault-ms
    recompile   every --fault-every steps, a host-local jitted function sees a new shape
    hang-read   the input thread blocks in os.read()
    hang-lock   the main thread blocks on a lock
"""

# JAX leaves parts of its API untyped.
# mypy: allow-untyped-calls

import argparse
import contextlib
import ctypes
import functools
import gc
import json
import os
import queue
import tempfile
import threading
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

VOCAB, WIDTH, HEADS, SEQ, ROWS = 64, 32, 2, 16, 2
FAULTS = ["none", "input", "compute", "gc", "checkpoint", "recompile", "hang-read", "hang-lock"]
BY_ROWS = P(("fsdp", "tensor"))
Params = dict[str, jax.Array]
Scope = contextlib.AbstractContextManager[object]


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("--port", type=int, help="start a profiler server there")
    add("--rank", type=int, required=True)
    add("--size", type=int, default=4)
    add("--peers", required=True, help="loopback address of rank 0's rendezvous")
    add("--seconds", type=float, default=300, help='counted from "ready"')
    add("--device-ms", type=float, default=250)
    add("--input-ms", type=float, default=40)
    add("--log-every", type=int, default=1, help="1: fetch the loss one step late; N: every Nth step")
    add("--eval-every", type=int, default=200)
    add("--checkpoint-every", type=int, default=300)
    wraps = "StepTraceAnnotation wraps batch and dispatch; dispatch; those and block_until_ready; or nothing"
    add("--markers", default="step", choices=["step", "dispatch", "blocking", "none"], help=wraps)
    add("--annotate", action="store_true", help="add TraceAnnotations around the suspects")
    stages = "a two-stage fill-drain pipeline (--size 4); ranks 0 and 1 are stage 0"
    add("--stages", type=lambda text: [float(ms) for ms in text.split(",")], metavar="MS0,MS1", help=stages)
    add("--fault", default="none", choices=FAULTS)
    add("--fault-rank", type=int, default=2)
    add("--fault-ms", type=float, default=60)
    add("--fault-every", type=int, default=20)
    add("--fault-from", type=int, default=8, help="the first step with the fault")
    add("--control", help='JSON that overrides flags while the job runs: {"fault": "gc", "fault_ms": 260}')
    add("--truth", type=argparse.FileType("w", 1), help="gets a line of JSON a step: what the job measured")
    add("--reporter", type=json.loads, metavar="JSON", help="arguments of sliceprof.SlowSteps")
    add("--profiler", type=json.loads, metavar="JSON", help="arguments of sliceprof.Profiler")
    return parser.parse_args()


def sleeping_call(name: str, milliseconds: Callable[[], float]) -> object:
    """Registers an XLA FFI target, which lives as long as the result. A callback would block dispatch."""

    def at(address: int, kind: Any) -> Any:
        return ctypes.cast(address, ctypes.POINTER(kind))

    def handle(frame: int) -> None:
        extension = at(frame, ctypes.c_uint64)[1]
        if extension and at(extension, ctypes.c_int32)[2] == 1:  # XLA asks for the handler's API version
            metadata = at(at(extension, ctypes.c_uint64)[3], ctypes.c_int32)
            metadata[6], metadata[7], metadata[8] = 0, 1, 0
        else:
            time.sleep(milliseconds() / 1000)

    handler: Any = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(handle)
    jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(handler), platform="cpu")
    return handler


def norm(x: jax.Array) -> jax.Array:
    return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6)


@jax.jit
def length_stats(lengths: jax.Array) -> jax.Array:
    return jnp.sort(jnp.cumsum(jnp.tanh(lengths))).std()


class Model:
    def __init__(self, mesh: Mesh, is_pipeline: bool) -> None:
        self.mesh, self.is_pipeline = mesh, is_pipeline
        shapes = {
            "embed": ((VOCAB, WIDTH), self.on("fsdp", None)),
            "qkv": ((WIDTH, 3 * WIDTH), self.on("fsdp", None)),
            "out": ((WIDTH, WIDTH), self.on(None, "fsdp")),
            "up": ((WIDTH, 4 * WIDTH), self.on("fsdp", "tensor")),
            "down": ((4 * WIDTH, WIDTH), self.on("tensor", "fsdp")),
        }
        random = np.random.default_rng(0)
        self.params: Params = {}
        for name, (shape, sharding) in shapes.items():
            whole: Any = (random.standard_normal(shape) * 0.05).astype("f4")
            self.params[name] = jax.make_array_from_callback(shape, sharding, whole.__getitem__)
        layout = {name: sharding for name, (_, sharding) in shapes.items()}
        self.train = jax.jit(self.train_step, out_shardings=(layout, self.on()), donate_argnums=0)
        self.evaluate = jax.jit(self.loss_of, out_shardings=self.on())

    def on(self, *axes: str | None) -> NamedSharding:
        return NamedSharding(self.mesh, P(*axes))

    def accelerator(self, x: jax.Array) -> jax.Array:
        for tick in range(2 if self.is_pipeline else 1):
            like = jax.ShapeDtypeStruct(x.shape, x.dtype)
            x = jax.ffi.ffi_call(f"device_time{tick}", like, input_output_aliases={0: 0})(x)
            if self.is_pipeline:
                x = jax.lax.ppermute(x, "fsdp", [(0, 1), (1, 0)])
        return x

    def loss_of(self, params: Params, tokens: jax.Array) -> jax.Array:
        x = jax.lax.with_sharding_constraint(params["embed"][tokens[:, :-1]], self.on("fsdp"))
        qkv = (norm(x) @ params["qkv"]).reshape(-1, SEQ, 3, HEADS, WIDTH // HEADS)
        mixed = jax.nn.dot_product_attention(qkv[:, :, 0], qkv[:, :, 1], qkv[:, :, 2], is_causal=True)
        x += mixed.reshape(x.shape) @ params["out"]
        x += jax.nn.gelu(norm(x) @ params["up"]) @ params["down"]
        x = jax.lax.with_sharding_constraint(x, self.on("fsdp"))
        logits = jax.nn.log_softmax(norm(x) @ params["embed"].T)
        return -jnp.take_along_axis(logits, tokens[:, 1:, None], -1).mean()

    def train_step(self, params: Params, tokens: jax.Array) -> tuple[Params, jax.Array]:
        specs: dict[str, Any] = {"mesh": self.mesh, "in_specs": BY_ROWS, "out_specs": BY_ROWS}
        tokens = jax.shard_map(self.accelerator, check_vma=False, **specs)(tokens)
        loss, gradients = jax.value_and_grad(self.loss_of)(params, tokens)
        return jax.tree.map(lambda param, gradient: param - 1e-3 * gradient, params, gradients), loss


class Trainer:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args, self.step = args, 0
        self.truth: dict[str, float] = {}
        self.handlers = [
            sleeping_call(f"device_time{n}", functools.partial(self.device_ms, n)) for n in (0, 1)
        ]
        mesh = Mesh(np.array(jax.devices()).reshape(-1, 2), ("fsdp", "tensor"))
        self.model = Model(mesh, bool(args.stages))
        self.batches: queue.Queue[jax.Array] = queue.Queue(2)

    def planted(self, fault: str) -> bool:
        args = self.args
        return bool(
            args.fault == fault and args.fault_rank in (args.rank, -1) and self.step >= args.fault_from
        )

    def due(self, fault: str) -> bool:
        return self.planted(fault) and self.step % self.args.fault_every == 0

    def suspect(self, name: str) -> Scope:
        return jax.profiler.TraceAnnotation(name) if self.args.annotate else contextlib.nullcontext()

    def marker(self, kind: str) -> Scope:
        if self.args.markers != kind:
            return contextlib.nullcontext()
        return jax.profiler.StepTraceAnnotation("train", step_num=self.step)

    def measured(self, what: str, began: float) -> None:
        self.truth[what] = round((time.monotonic() - began) * 1000, 1)

    def device_ms(self, tick: int) -> float:
        args = self.args
        extra = args.fault_ms if self.planted("compute") else 0
        if not args.stages:
            return float(args.device_ms + extra)
        return float(args.stages[tick] + extra if tick == args.rank * 2 // args.size else 0)

    def read_batches(self) -> None:
        args, data = self.args, np.random.default_rng(self.args.rank)
        sharding = NamedSharding(self.model.mesh, BY_ROWS)
        while True:
            with self.suspect("read_batch"):
                if self.planted("hang-read"):
                    os.read(os.pipe()[0], 1)
                time.sleep((args.fault_ms if self.planted("input") else args.input_ms) / 1000)
            local = data.integers(0, VOCAB, (ROWS, SEQ + 1), dtype="i4")
            self.batches.put(jax.make_array_from_process_local_data(sharding, local))

    def next_batch(self) -> jax.Array:
        began = time.monotonic()
        with self.suspect("next_batch"):
            batch = self.batches.get()
        self.measured("input_wait_ms", began)
        return batch

    def save_checkpoint(self, milliseconds: float) -> None:
        with self.suspect("save_checkpoint"), tempfile.TemporaryFile() as file:
            np.savez(file, *[np.asarray(x.addressable_data(0)) for x in self.model.params.values()])
            time.sleep(milliseconds / 1000)

    def pause(self) -> None:
        if self.due("gc"):
            end = time.monotonic() + self.args.fault_ms / 1000
            while time.monotonic() < end:
                gc.collect()
        if self.due("checkpoint"):
            self.save_checkpoint(self.args.fault_ms)
        if self.due("recompile"):
            length_stats(np.ones(100 + self.step, "f4"))
        if self.planted("hang-lock"):
            with self.suspect("metrics_lock"), (lock := threading.Lock()):
                lock.acquire()

    def step_callbacks(self) -> list[Callable[[int], object]]:
        if self.args.reporter is None and self.args.profiler is None:
            return []
        import sliceprof

        callbacks: list[Callable[[int], object]] = []
        if self.args.reporter is not None:
            callbacks.append(sliceprof.StepReporter(sliceprof.SlowSteps(**self.args.reporter)).step)
        if self.args.profiler is not None:
            profiler = sliceprof.Profiler(**self.args.profiler)
            callbacks.append(lambda step: profiler.step(step, wait_for=self.model.params))
        return callbacks

    def train(self) -> None:
        args, model, callbacks = self.args, self.model, self.step_callbacks()
        threading.Thread(target=self.read_batches, name="prefetch", daemon=True).start()
        flags, previous, end = dict(vars(args)), None, float("inf")
        while time.monotonic() < end:
            if args.control:
                with contextlib.suppress(OSError, ValueError), open(args.control) as file:
                    vars(args).update(flags | json.load(file))
            self.truth = {"step": self.step, "time": time.time()}
            for callback in callbacks:
                callback(self.step)
            with self.marker("step"), self.marker("blocking"):
                batch = self.next_batch()
                with self.marker("dispatch"):
                    began = time.monotonic()
                    model.params, loss = model.train(model.params, batch)
                    self.measured("dispatch_ms", began)
                if args.markers == "blocking":
                    loss.block_until_ready()
            if args.log_every == 1 and previous is not None:
                self.truth["loss"] = float(previous)
            elif self.step % args.log_every == 0:
                self.truth["loss"] = float(loss)
            previous, began = loss, time.monotonic()
            self.pause()
            self.measured("pause_ms", began)
            if self.step % args.eval_every == 0:
                self.truth["eval"] = sum(float(model.evaluate(model.params, batch)) for _ in range(4))
            if self.step % args.checkpoint_every == 0:
                self.save_checkpoint(100)
            if args.truth:
                print(json.dumps(self.truth), file=args.truth)
            if self.step == 5:
                print("ready", flush=True)
                end = time.monotonic() + args.seconds
            self.step += 1


def main(args: argparse.Namespace) -> None:
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    jax.distributed.initialize(
        args.peers,
        args.size,
        args.rank,
        local_device_ids=[0],
        cluster_detection_method="deactivate",
        coordinator_bind_address=args.peers,
    )
    if args.port:
        jax.profiler.start_server(args.port)
    Trainer(args).train()
    # Each rank stops by its own clock, so an orderly shutdown would wait for peers that are in a collective.
    os._exit(0)


if __name__ == "__main__":
    main(parse())
