"""Starts real processes for the tests, the benchmarks and the demo, and ends exactly those."""

from harness.lab import ROOT, Lab, Process, free_port, wait_for
from harness.product import Agent, Coordinator, Outcome
from harness.profilers import JaxJob, StandIn
from harness.tools import CannotRunHereError, MissingToolError, need

__all__ = [
    "ROOT",
    "Agent",
    "CannotRunHereError",
    "Coordinator",
    "JaxJob",
    "Lab",
    "MissingToolError",
    "Outcome",
    "Process",
    "StandIn",
    "free_port",
    "need",
    "wait_for",
]
