"""Which of a job's programs the hook takes for its step."""

import sys

import jax  # noqa: F401 (the hook uses the job's own)
import numpy as np
from harness import ROOT

sys.path.insert(0, str(ROOT / "python"))
from sliceprof.hook.programs import HALF_LIFE_NS, Programs

WEIGHTS, LOSS = np.zeros((64, 64), "f4"), np.zeros((), "f4")


def train():
    return WEIGHTS, LOSS


def evaluate():
    return LOSS


def initialize():
    return [WEIGHTS] * 8


def leads_after(programs, function, runs):
    for _ in range(runs):
        program = programs.count(function, [WEIGHTS], function())
    return programs.main is program


def test_training_leads_however_long_the_evaluations_before_and_after_it():
    programs = Programs()
    leads_after(programs, initialize, 1)
    assert leads_after(programs, evaluate, 5000)
    assert leads_after(programs, train, 10)
    assert not leads_after(programs, evaluate, 5000)


def test_a_lighter_program_leads_once_training_has_stopped_for_good():
    programs = Programs()
    assert leads_after(programs, train, 100)
    for half_lives in (2, 4):
        programs.age(half_lives * HALF_LIFE_NS)
    assert leads_after(programs, evaluate, 5000)
