"""Profile a training job from the inside.

The job finds its agent through the environment variable `SLICEPROF_AGENT`. Importing this package imports no
framework, starts no thread and touches no profiler.
"""

from sliceprof._agent import Error
from sliceprof._capture import Capture, capture, start_trace, stop_trace, trace
from sliceprof._immunity import start_server
from sliceprof._options import SlowSteps, Tracer
from sliceprof._periodic import PeriodicHook
from sliceprof._profiler import Profiler
from sliceprof._reporter import StepReporter

__all__ = [
    "Capture",
    "Error",
    "PeriodicHook",
    "Profiler",
    "SlowSteps",
    "StepReporter",
    "Tracer",
    "capture",
    "start_server",
    "start_trace",
    "stop_trace",
    "trace",
]
