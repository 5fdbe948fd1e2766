"""One process of a real JAX job that runs the Python it is sent between its steps. See `injob.ClientJob`."""

import json
import logging
import sys
import time
import traceback
from pathlib import Path
from typing import Any

import jax
import numpy as np

import sliceprof


def obey(order: Path, scope: dict[str, Any]) -> None:
    asked = json.loads(order.read_text())
    if scope["step"] < asked["at"]:
        return
    order.unlink()
    scope["result"] = None
    try:
        exec(asked["code"], scope)
        answer = {"result": scope["result"]}
    except Exception:
        answer = {"raised": traceback.format_exc()}
    order.with_suffix(".draft").write_text(json.dumps(answer))
    order.with_suffix(".draft").rename(order.with_suffix(".answer"))


def main(rank: int, size: int, port: int, peers: str, order: Path) -> None:
    logging.basicConfig(format="%(name)s: %(message)s")
    logging.getLogger("sliceprof").setLevel(logging.INFO)
    if size > 1:
        jax.config.update("jax_cpu_collectives_implementation", "gloo")  # type: ignore[no-untyped-call]
        jax.distributed.initialize(peers, size, rank, coordinator_bind_address=peers)
    jax.profiler.start_server(port)
    train_step = jax.pmap(lambda weights: jax.lax.psum(weights @ weights, "data"), axis_name="data")  # type: ignore[no-untyped-call]

    scope: dict[str, Any] = {"sliceprof": sliceprof, "jax": jax, "rank": rank, "step": 0}
    # What is in `each_step` is given every step's number; what it raises ends the job.
    scope |= {"each_step": [], "input_secs": 0.02}
    while True:
        if order.exists():
            obey(order, scope)
        for listener in scope["each_step"]:
            listener(scope["step"])
        with jax.profiler.StepTraceAnnotation("train", step_num=scope["step"]):
            time.sleep(scope["input_secs"])
            train_step(np.eye(16, dtype="f4")[None]).block_until_ready()
        if scope["step"] == 2:
            print("ready", flush=True)
        scope["step"] += 1


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]), sys.argv[4], Path(sys.argv[5]))
