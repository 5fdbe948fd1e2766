"""One start of a trainer on two ranks, with no coordinator but its own."""

import contextlib
import fcntl
import json
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from harness import Lab, Outcome, wait_for
from harness.run import run
from model_changes import ENVIRONMENT

from trainers.catalogue import Trainer
from trainers.jobs.storage import fault_file
from trainers.truth import Timing

SITECUSTOMIZE = f"""
import sys
sys.path.append({str(Path(__file__).resolve().parents[1])!r})
import trainers.jobs.attach
trainers.jobs.attach.install()
"""
START_SECONDS = 240


class Job:
    def __init__(self, lab: Lab, trainer: Trainer, stall_after: int) -> None:
        self.lab, self.trainer, self.stall_after = lab, trainer, stall_after
        (site := lab.folder / "site").mkdir()
        (site / "sitecustomize.py").write_text(SITECUSTOMIZE)
        env = ENVIRONMENT | {"PYTHONPATH": str(site), "TRAINER_HOOKS": json.dumps(trainer.hooks)}
        flags = ["--job", "train", "--stall-after", f"{stall_after}s"]
        commands = trainer.commands(lab.folder)
        self.began = time.time()
        self.processes = [run(lab, *one.argv, flags=flags, env=env | dict(one.env)) for one in commands]
        self.folder = self.processes[0].stem.parent

    def close(self) -> None:
        # torchrun puts each rank in a session of its own, and so must end them itself.
        if len(self.processes) == 1:
            self.processes[0].child.terminate()
            self.processes[0].wait()

    def timing(self, rank: int) -> Timing:
        return Timing(self.folder, rank, self.began)

    def check_alive(self) -> None:
        for process in self.processes:
            if not process.alive:
                raise ChildProcessError(f"{self.trainer.name} has ended:\n{process.stderr[-3000:]}")

    def wait_for_steps(self, count: int) -> None:
        """So many more, by the job's own account."""
        goal = len(self.timing(0).steps) + count

        def has_stepped() -> bool:
            self.check_alive()
            return len(self.timing(0).steps) >= goal

        wait_for(has_stepped, f"{self.trainer.name} to step", START_SECONDS, every=0.5)

    def status(self, note: str) -> Any:
        """Each answer is kept in `status.jsonl`, with the time and this note."""
        now = Outcome.of(self.lab, "status", "--job", "train", "--json").json
        with (self.lab.folder / "status.jsonl").open("a") as log:
            print(json.dumps({"asked": time.time(), "note": note} | now | {"history": []}), file=log)
        return now

    @contextlib.contextmanager
    def fault(self, kind: str, rank: int, seconds: float) -> Iterator[None]:
        """As jobs/storage.py reads it. A hang waits for the lock."""
        path = fault_file(self.folder, rank)
        with path.open("w") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            file.write(f"{kind} {seconds}")
            file.flush()
            try:
                yield
            finally:
                path.unlink()
