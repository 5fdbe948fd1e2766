"""Which of a job's programs the hook takes for its step."""

import dataclasses
import sys
import time

import jax
import numpy as np
from harness import ROOT

sys.path.insert(0, str(ROOT / "python"))
from sliceprof.hook.adapters.jax.outputs import arrays
from sliceprof.hook.adapters.jax.programs import HALF_LIFE_NS, Programs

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
        programs.age(time.monotonic_ns() + half_lives * HALF_LIFE_NS)
    assert leads_after(programs, evaluate, 5000)


def test_two_lambdas_with_other_outputs_are_two_programs():
    programs, step, log = Programs(), lambda: WEIGHTS, lambda: (LOSS, LOSS)
    assert leads_after(programs, step, 10)
    assert not leads_after(programs, log, 5)
    assert programs.main.runs == 10


def test_two_lambdas_with_the_same_outputs_are_two_programs():
    programs, first, second = Programs(), lambda: WEIGHTS, lambda: WEIGHTS
    for _ in range(100):
        leads_after(programs, first, 1)
        leads_after(programs, second, 1)
    assert programs.main.runs == 100


def test_a_long_update_after_many_short_runs_is_the_step():
    programs, cache = Programs(), np.zeros((256, 64), "f4")
    decode, update = lambda: cache, lambda: WEIGHTS
    for _ in range(5):
        for _ in range(20):
            programs.count(decode, [WEIGHTS, cache], decode()).device_ns += 15
        updater = programs.count(update, [WEIGHTS], update())
        updater.device_ns += 150
    assert programs.main is updater


def test_a_pytree_weighs_what_its_leaves_do():
    @dataclasses.dataclass
    class State:
        weights: dict
        loader: object

    class Loader:
        def __init__(self):
            self.records = np.zeros(10**6)

    jax.tree_util.register_dataclass(State, ["weights"], ["loader"])
    tree = [State({"a": WEIGHTS, "b": (WEIGHTS, None)}, Loader()), LOSS]

    assert sum(array.nbytes for _, array in arrays(tree)) == sum(
        leaf.nbytes for leaf in jax.tree.leaves(tree)
    )
