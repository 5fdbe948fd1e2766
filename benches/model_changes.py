"""Changes one setting of unedited MaxText at a time, and checks that `compare` names it in the model's words.

    python benches/model_changes.py target/release/sliceprof FOLDER

FOLDER keeps MaxText's virtual environment and the sessions, and what is there is used again. MaxText needs
`python3.12` on the path. It runs on CPU with synthetic data, and with every cloud service turned off.
"""

import argparse
import json
import os
import re
import subprocess
import sys
from pathlib import Path

Settings = dict[str, object]

MAXTEXT = "maxtext==0.2.5"
# What its trainer imports. Its own list would bring libtpu.
PACKAGES = (
    "jax==0.11.1 jaxlib==0.11.1 flax==0.12.12 aqtp chex drjax grain jaxtyping ml-collections omegaconf optax "
    "orbax-checkpoint pathwaysutils pydantic qwix tensorboardx tokamax "
    "jinja2 pillow sentencepiece sympy tiktoken transformers"
)
BASE: Settings = {
    "hardware": "cpu",
    "skip_jax_distributed_system": True,
    "dataset_type": "synthetic",
    "enable_tensorboard": False,
    "dtype": "float32",
    "vocab_size": 256,
    "base_emb_dim": 128,
    "base_mlp_dim": 512,
    "base_num_decoder_layers": 2,
    "base_num_query_heads": 4,
    "base_num_kv_heads": 4,
    "head_dim": 32,
    "max_target_length": 128,
    "per_device_batch_size": 4,
    # The least that it allows: every product of matrices is kept. It takes "none" for "full".
    "remat_policy": "minimal_with_context",
    "steps": 26,
    "learning_rate_schedule_steps": 26,
    "profiler": "xplane",
    "skip_first_n_steps_for_profiler": 4,
    "profiler_steps": 20,
}
# Each change, and what the cause must name first. These answers were written before the first run.
CHANGES: dict[str, tuple[Settings, str]] = {
    "wider-mlp": ({"base_mlp_dim": 2048}, r"mlp"),
    "longer-sequences": ({"max_target_length": 512}, r"attention"),
    "rematerialisation": ({"remat_policy": "full"}, r"rematerialisation"),
}
# A job of several devices whose batches are too small to hide the traffic of its sharded weights.
SHARDED: Settings = {"per_device_batch_size": 1, "max_target_length": 16, "base_mlp_dim": 2048}
ENVIRONMENT = {
    "JAX_PLATFORMS": "cpu",
    "DECOUPLE_GCLOUD": "TRUE",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "GCE_METADATA_HOST": "127.0.0.1:9",
    "GCE_METADATA_IP": "127.0.0.1:9",
}


def install(venv: Path) -> None:
    pip = [f"{venv}/bin/pip", "install", "--quiet", "--no-compile"]
    if not (venv / "installed").exists():
        subprocess.run(["python3.12", "-m", "venv", venv], check=True)
        subprocess.run([*pip, *PACKAGES.split()], check=True)
        subprocess.run([*pip, "--no-deps", MAXTEXT], check=True)
        (venv / "installed").touch()


def record(folder: Path, name: str, settings: Settings, devices: int = 1) -> Path:
    """The logdir of a run, which MaxText's own profiler fills."""
    logdir = folder / name / "tensorboard"
    if not list(logdir.glob("plugins/profile/*/*.xplane.pb")):
        config = next(folder.glob("venv/lib/*/site-packages/maxtext/configs/decoupled_base_test.yml"))
        settings = BASE | settings | {"run_name": name, "base_output_directory": folder}
        command = [f"{folder}/venv/bin/python", "-m", "maxtext.trainers.pre_train.train", str(config)]
        env = os.environ | ENVIRONMENT | {"JAX_NUM_CPU_DEVICES": str(devices), "PYTHONPATH": ""}
        with (folder / f"{name}.log").open("w") as log:
            arguments = [f"{key}={value}" for key, value in settings.items()]
            subprocess.run([*command, *arguments], cwd=folder, env=env, stdout=log, stderr=log, check=True)
    return logdir


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("binary", type=Path)
    parser.add_argument("folder", type=Path)
    args = parser.parse_args()
    folder = args.folder.resolve()
    install(folder / "venv")

    def answer(fields: list[str], *arguments: str | Path) -> str:
        done = subprocess.run([args.binary, *arguments, "--json"], capture_output=True, check=False)
        if not done.stdout:
            return done.stderr.decode().strip()
        return " ".join(json.loads(done.stdout)[field] or "" for field in fields).strip()

    base, rows = record(folder, "base", {}), []
    for name, (settings, right) in CHANGES.items():
        cause = answer(["cause", "grown"], "compare", base, record(folder, name, settings))
        first = re.search("|".join(words for _, words in CHANGES.values()), cause, re.IGNORECASE)
        rows.append((name, cause, first is not None and first[0].lower() == right))
    finding = answer(["finding"], "report", record(folder, "sharded", SHARDED, devices=4))
    rows.append(("sharded", finding, "bound by communication" in finding))
    print("| Change | Answer | Right |\n|---|---|---|")
    for name, text, is_right in rows:
        print(f"| {name} | {text} | {'yes' if is_right else '**no**'} |")
    return 0 if all(is_right for *_, is_right in rows) else 1


if __name__ == "__main__":
    sys.exit(main())
