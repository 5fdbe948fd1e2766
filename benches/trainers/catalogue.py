"""The four trainers: how each is started, and which of its functions do what."""

import socket
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

from harness import free_port
from harness.lab import Arg
from model_changes import BASE

from trainers.installs import data_for, python_for_jax, python_for_torch

JOBS = Path(__file__).with_name("jobs")
ENDLESS = 10**6
# MaxText has no setting for it.
MAXTEXT_PORT = 1234

Hook = tuple[str, str, str]


class Command(NamedTuple):
    argv: list[Arg]
    env: Mapping[str, str]


class Trainer(NamedTuple):
    name: str
    commands: Callable[[Path], list[Command]]
    """One for each `sliceprof run`, given a folder for the output."""
    hooks: list[Hook]
    """As jobs/attach.py reads them."""
    fetches_per_step: int = 1
    prefetches: bool = False
    """Another thread than the loop's reads its input."""


def timing(part: str, function: str) -> list[Hook]:
    return [(function, "begins", part), (function, "ends", part)]


def script(name: str) -> list[Command]:
    env = {"TRAINER_PEERS": f"127.0.0.1:{free_port()}", "KERAS_BACKEND": "jax", "KERAS_HOME": "keras-home"}
    return [Command([python_for_jax(), JOBS / name], env | {"TRAINER_RANK": rank}) for rank in "01"]


def maxtext(folder: Path) -> list[Command]:
    python = python_for_jax()
    data = data_for("maxtext", python)
    package = next(python.parents[1].glob("lib/*/site-packages/maxtext"))
    # It raises if the port is another program's, which rank 1 would then call.
    socket.create_server(("127.0.0.1", MAXTEXT_PORT)).close()
    settings = BASE | {
        "run_name": "train",
        "base_output_directory": folder,
        "skip_jax_distributed_system": False,
        "steps": ENDLESS,
        "learning_rate_schedule_steps": ENDLESS,
        "dataset_type": "grain",
        "grain_train_files": data / "train.array_record",
        "grain_eval_files": data / "test.array_record",
        "num_epoch": 1000,
        "packing": False,
        "tokenize_train_data": False,
        "tokenize_eval_data": False,
        "tokenizer_path": package / "assets/tokenizers/tokenizer.llama2",
        # Two cores have no room for workers. With a short queue, a fault soon shows.
        "grain_worker_count": 0,
        "grain_worker_count_eval": 0,
        "grain_num_threads": 1,
        "grain_prefetch_buffer_size": 8,
        "eval_interval": 100,
        "eval_steps": 30,
        "enable_checkpointing": True,
        "checkpoint_period": 100,
        "max_num_checkpoints_to_keep": 2,
    }
    del settings["profiler"]
    argv: list[Arg] = [python, "-m", "maxtext.trainers.pre_train.train"]
    argv += [package / "configs/decoupled_base_test.yml", *(f"{k}={v}" for k, v in settings.items())]
    env = {"JAX_COORDINATOR_ADDRESS": "127.0.0.1", "JAX_PROCESS_COUNT": "2"}
    env |= {"JOB_INDEX": "0", "PROCESSES_IN_JOB": "2"}
    return [Command(argv, env | {"JOB_COMPLETION_INDEX": rank, "TRAINER_RANK": rank}) for rank in "01"]


def trl(folder: Path) -> list[Command]:
    python = python_for_torch()
    data = data_for("trl", python)
    settings = {
        "model_name_or_path": data / "model",
        "dataset_name": data / "data",
        "output_dir": folder / "saved",
        "report_to": "none",
        "use_cpu": True,
        "bf16": False,
        "ddp_backend": "gloo",
        "max_steps": ENDLESS,
        "per_device_train_batch_size": 4,
        "eval_strategy": "steps",
        "eval_steps": 100,
        "save_steps": 100,
        "save_total_limit": 2,
    }
    argv: list[Arg] = [python, "-m", "torch.distributed.run", "--nproc-per-node", 2]
    argv += ["--master-addr", "127.0.0.1", "--master-port", free_port(), "-m", "trl.scripts.sft"]
    argv += [f"--{key}={value}" for key, value in settings.items()]
    env = {"GLOO_SOCKET_IFNAME": "lo", "TORCH_FR_BUFFER_SIZE": "2000", "HF_HOME": str(folder / "hf-home")}
    return [Command(argv, env)]


# Input is timed only in loops that wait for each step. In the others it overlaps the devices' work.
MAXTEXT_HOOKS = [
    ("maxtext.common.data_loader:DataLoader.load_next_batch", "begins", "step"),
    # A step is still on the devices as these two are called, and is no part of them.
    ("maxtext.common.checkpointing:save_checkpoint", "drains", "checkpoint"),
    ("maxtext.common.metric_logger:MetricLogger.mark_eval_loop_start", "drains", "evaluation"),
    ("maxtext.common.checkpointing:save_checkpoint", "ends", "checkpoint"),
    ("maxtext.common.metric_logger:MetricLogger._finalize_eval_metrics", "ends", "evaluation"),
    ("grain._src.python.data_sources:ArrayRecordDataSource.__getitem__", "fetches", "slowdown hang"),
    # MaxText takes any error of its input for the end of the data, so its disk fails under the metrics.
    ("maxtext.common.metric_logger:MetricLogger.write_metrics", "fetches", "crash"),
]
KERAS_HOOKS = [
    # It is called once a step's loss is known, which is as the next begins on the devices.
    ("keras.src.callbacks.progbar_logger:ProgbarLogger.on_train_batch_end", "begins", "step"),
    *timing("checkpoint", "keras.src.callbacks.model_checkpoint:ModelCheckpoint.on_epoch_end"),
    *timing("evaluation", "keras.src.backend.jax.trainer:Trainer.evaluate"),
]
TRL_HOOKS = [
    ("transformers.trainer:Trainer.get_batch_samples", "begins", "step"),
    *timing("input", "transformers.trainer:Trainer.get_batch_samples"),
    *timing("checkpoint", "transformers.trainer:Trainer._save_checkpoint"),
    *timing("evaluation", "transformers.trainer:Trainer.evaluate"),
    ("datasets.arrow_dataset:Dataset.__getitems__", "fetches", ""),
]
TRAINERS = {
    "maxtext": Trainer("MaxText", maxtext, MAXTEXT_HOOKS, fetches_per_step=4, prefetches=True),
    "keras": Trainer("Keras", lambda _: script("keras_fit.py"), KERAS_HOOKS),
    "nnx": Trainer("Flax NNX", lambda _: script("nnx_loop.py"), [], fetches_per_step=4, prefetches=True),
    "trl": Trainer("TRL", trl, TRL_HOOKS),
}
