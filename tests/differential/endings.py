"""Ways in which a job ends."""

import atexit
import os
import signal
import socket
import sys
import threading
from pathlib import Path

import jax
from common import IS_UNDER_RUN, PORT, be_captured, start, train

_kept = []


def exit_with_a_status():
    atexit.register(print, "registered before the backend")
    start()
    atexit.register(Path("saved").write_text, "registered after it")
    train()
    threading.Thread(target=lambda: (threading.main_thread().join(), print("a thread outlives it"))).start()
    try:
        sys.exit(3)
    finally:
        train()


def uncaught_exception():
    start()
    train()
    jax.jit(lambda x: x.no_such_thing)(1)


def exit_at_once():
    start()
    train()
    atexit.register(print, "never")
    os._exit(4)


def interrupted():
    start()
    train()
    signal.raise_signal(signal.SIGINT)


def exit_from_a_handler():
    start()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("preempted"))
    train()
    signal.raise_signal(signal.SIGTERM)


def exit_inside_its_own_trace():
    start()
    jax.profiler.start_trace("trace")
    train()
    sys.exit(5)


def exit_during_a_capture():
    start()
    be_captured("--python_tracer_level", "1")
    train()
    sys.exit(6)


def exit_with_an_idle_connection():
    start()
    if IS_UNDER_RUN:
        _kept.append(socket.create_connection(("127.0.0.1", PORT)).detach())
    train()
