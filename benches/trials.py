"""Runs the accuracy benchmarks' trials on a few corpus jobs at once, and keeps their sessions."""

import contextlib
import itertools
import queue
import shutil
import sys
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from corpus.job import CorpusJob
from corpus.link import own_network
from corpus.scenarios import Scenario
from corpus.score import Score, score
from harness import Lab

T = TypeVar("T")
R = TypeVar("R")


class Bench:
    """One job, which starts only once something has to be recorded."""

    def __init__(self, lab: Lab, sessions: Path) -> None:
        self.lab, self.sessions = lab, sessions
        self._job: CorpusJob | None = None

    @property
    def job(self) -> CorpusJob:
        self._job = self._job or CorpusJob(self.lab)
        return self._job

    def session(self, name: str, scenario: Callable[[CorpusJob], Scenario]) -> Path:
        """The logdir of that name, recorded now unless it is there already."""
        logdir = self.sessions / name
        if not (logdir / "truth.json").exists():
            shutil.rmtree(logdir, ignore_errors=True)
            self.job.record(scenario(self.job), logdir)
        return logdir

    def score(self, name: str, scenario: Callable[[CorpusJob], Scenario]) -> Score:
        result = score(self.lab.binaries / "sliceprof", self.session(name, scenario))
        if result.misses:
            note(f"{self.sessions / name} misses {', '.join(result.misses)}: {result.report['finding']}")
        return result


class Trials:
    def __init__(self, stack: contextlib.ExitStack, lab: Lab, sessions: Path, jobs: int) -> None:
        self._jobs = jobs
        self._idle: queue.Queue[Bench] = queue.Queue()
        for number in range(jobs):
            self._idle.put(Bench(stack.enter_context(own_network(lab, f"job{number}")), sessions))

    def map(self, trial: Callable[[Bench, T], R], cases: Iterable[T]) -> list[R]:
        def run(case: T) -> R:
            bench = self._idle.get()
            try:
                return trial(bench, case)
            finally:
                self._idle.put(bench)

        pool = ThreadPoolExecutor(self._jobs)
        try:
            return list(pool.map(run, cases))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)


def note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def print_table(head: Iterable[str], rows: Iterable[Iterable[object]]) -> None:
    head = list(head)
    for cells in itertools.chain([head, ["---"] * len(head)], rows):
        print("|", " | ".join(map(str, cells)), "|")
