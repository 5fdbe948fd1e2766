"""Puts the stopwatch and the storage around a trainer's functions as it imports them, so it needs no edit."""

import functools
import json
import os
import sys
import sysconfig
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from trainers.jobs import stopwatch, storage


class Finder:
    """`hooks` has rows of `module:function`, an action, and the part or the faults that it is about.

    The actions are "begins", "ends", "fetches", and "drains", which waits for JAX's devices and then begins.
    """

    def __init__(self, hooks: list[list[str]]) -> None:
        self._hooks = [(*target.split(":"), action, what) for target, action, what in hooks]
        self._modules = {"jax.monitoring", *(hook[0] for hook in self._hooks)}

    def find_spec(self, name: str, path: Sequence[str] | None, _: object = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name in self._modules else None
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_attach(module: ModuleType) -> None:
                execute(module)
                self._attach(module)

            vars(spec.loader)["exec_module"] = _as_library(execute_and_attach)
        return spec

    def _attach(self, module: ModuleType) -> None:
        if module.__name__ == "jax.monitoring":
            module.register_event_time_span_listener(stopwatch.on_jax_span)
        for name, function, action, what in self._hooks:
            if name == module.__name__:
                *classes, attribute = function.split(".")
                owner = functools.reduce(getattr, classes, module)
                setattr(owner, attribute, _around(getattr(owner, attribute), action, what))


def _around(function: Callable[..., Any], action: str, what: str) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        if action == "drains":
            jax = sys.modules["jax"]
            jax.block_until_ready(jax.live_arrays())
        if action == "fetches":
            storage.fetch(*what.split())
        elif action != "ends":
            stopwatch.note(what, "begins")
        result = function(*args, **kwargs)
        if action == "ends":
            stopwatch.note(what, action)
        return result

    return functools.wraps(function)(_as_library(call))


def _as_library(function: Callable[..., Any]) -> Callable[..., Any]:
    """Or sliceprof would take these frames for the job's own code, and name them for all that they call."""
    function.__code__ = function.__code__.replace(co_filename=f"{sysconfig.get_path('purelib')}/stopwatch.py")
    return function


def install() -> None:
    sys.meta_path.insert(0, Finder(json.loads(os.environ["TRAINER_HOOKS"])))
