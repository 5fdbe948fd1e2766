"""What real trainers do. Each function is a program, and prints whatever it can observe."""

import collections
import copy
import ctypes
import gc
import inspect
import logging
import multiprocessing
import os
import pickle
import queue
import signal
import socket
import subprocess
import sys
import threading
import time
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from common import IS_UNDER_RUN, PORT, be_captured, bits, show, start, train
from jax.sharding import Mesh, NamedSharding, PartitionSpec

ONE, ZERO = np.float32(1), np.float32(0)


def warmed(function):
    """From its second call on, a jitted function skips Python, and with it Python's checks."""
    jitted = jax.jit(function)
    for _ in range(3):
        jitted(ONE, ONE)
    return jitted


def in_a_thread(function, *args):
    with ThreadPoolExecutor() as pool:
        future = pool.submit(function, *args)
    return future.result()


def debug_nans_and_infs():
    start()
    divide = warmed(lambda a, b: a / b)
    for flag, numerator in {"debug_nans": ZERO, "debug_infs": ONE}.items():
        for is_on in (True, False):
            jax.config.update(f"jax_{flag}", is_on)
            show(divide, numerator, ZERO)
            show(in_a_thread, divide, numerator, ZERO)
    with jax.debug_nans(True):
        show(divide, ZERO, ZERO)
        show(in_a_thread, divide, ZERO, ZERO)
        with jax.debug_nans(False):
            show(divide, ZERO, ZERO)
    show(divide, ZERO, ZERO)


def debug_nans_from_the_start():
    jax.config.update("jax_debug_infs", True)
    with jax.debug_nans(True):
        start()
        divide = warmed(lambda a, b: a / b)
        show(divide, ZERO, ZERO)
    show(in_a_thread, divide, ONE, ZERO)
    assert not IS_UNDER_RUN or sys.modules["_sliceprof_hook.steps"].loop.step >= 2, "the slot is not shared"


def other_debug_flags():
    warnings.simplefilter("error")
    start()
    records, handler = [], logging.Handler()
    handler.emit = lambda record: records.append((record.name, record.funcName, record.levelname))
    logging.getLogger("jax").handlers = [handler]
    step, weights = jax.jit(lambda w: (w + 1, w.sum())), jax.device_put(np.ones(4, "f4"))
    with jax.log_compiles(), jax.transfer_guard("disallow_explicit"):
        for _ in range(5):
            with jax.profiler.StepTraceAnnotation("train", step_num=weights):
                weights, _ = step(weights)
        show(step, np.ones(4, "f4"))
    print(bits(weights), records)
    with jax.checking_leaks():
        train()
        leaked = []
        show(jax.jit(leaked.append), ONE)
    with jax.disable_jit():
        train()


def errors_keep_their_tracebacks():
    start()

    donate = jax.jit(lambda x: x + 1, donate_argnums=0)
    for filtering in ("auto", "off"):
        jax.config.update("jax_traceback_filtering", filtering)
        donate(used := jnp.ones(4))
        show(jax.jit(lambda x: x * 2), used)
        show(jax.profiler.StepTraceAnnotation)
        show(jax.profiler.StepTraceAnnotation, 7)
        with jax.debug_nans(True):
            show(jax.jit(lambda x: x / x), ZERO)
    show(sys.exit, 1, 2)
    show(sys.exit, "caught")
    show(os._exit, "no number")
    show(jax.profiler.start_server, "no port")
    with socket.socket() as unbound:
        show(unbound.bind, ("127.0.0.1", -1))


def its_own_code_runs_as_often():
    """A pytree, a dict and a name that count what is done to them; and JAX's own count of compilations."""
    calls = collections.Counter()

    def counting(base, *methods):
        def count(name):
            return lambda *args: (calls.update([name]), getattr(base, name)(*args))[1]

        return type(base.__name__, (base,), {name: count(name) for name in methods})

    class State:
        def __init__(self, *fields):
            self.fields = fields

    metrics, name = counting(dict, "__getitem__", "__iter__"), counting(str, "__eq__", "__hash__")("train")
    jax.tree_util.register_pytree_node(
        State, lambda state: (state.fields, calls.update(["flatten"])), lambda _, fields: State(*fields)
    )
    jax.tree_util.register_pytree_node(metrics, lambda m: (m.values(), None), lambda _, v: metrics(loss=v[0]))
    jax.monitoring.register_event_duration_secs_listener(lambda event, *_, **__: calls.update([event]))
    start()
    step = jax.jit(lambda state: (State(state.fields[0] + 1), metrics(loss=state.fields[0].sum())))
    state = State(np.ones(512, "f4"))
    for number in range(10):
        with jax.profiler.StepTraceAnnotation(name, step_num=number):
            state, _ = step(state)
    # One function, whose output has a small array at first, and later is one.
    varying = jax.jit(lambda x, is_pair: (x, x.sum()) if is_pair else x * 2, static_argnums=1)
    for is_pair in [True] * 40 + [False] * 5:
        varying(np.ones(1 << 16, "f4"), is_pair)
    print(sorted(calls.items()))


def arrays_go_when_it_drops_them():
    start()
    step = jax.jit(lambda weights: (weights + 1, weights.sum()), donate_argnums=0)
    weights = jnp.ones(1 << 14).block_until_ready()
    for _ in range(20):
        before, address = weights, weights.unsafe_buffer_pointer()
        weights, loss = jax.block_until_ready(step(weights))
        print(before.is_deleted(), weights.unsafe_buffer_pointer() == address, end=" ")
    print(sorted(array.shape for array in jax.live_arrays()))
    gone = weakref.ref(weights)
    del weights, loss
    print(gone(), len(jax.live_arrays()))

    # The only small output is donated to a run that calls back into Python.
    def tick(count):
        jax.debug.callback(lambda _: time.sleep(0.05), count)
        return count + 1

    tick, count = jax.jit(tick, donate_argnums=0), jax.device_put(ZERO)
    for _ in range(10):
        count = tick(count)
    print(bits(count))


def the_interpreter_is_as_it_was():
    early = [sys.exit, os._exit]
    start()
    train()

    class Trainer:
        leave, leave_now = sys.exit, os._exit

    show(Trainer().leave, 2)
    for old, function in zip(early, [Trainer().leave, Trainer().leave_now], strict=True):
        print(old is function, function, function.__name__, function.__doc__, inspect.signature(function))
        print(pickle.dumps(old), pickle.loads(pickle.dumps(old)) is copy.deepcopy(old) is function)
        print(inspect.isbuiltin(function))
    marker = jax.profiler.StepTraceAnnotation
    print(inspect.signature(marker), pickle.dumps(marker), marker.__init__.__qualname__)
    print(sys.path, type(jax._src.xla_bridge.__loader__), threading.enumerate()[1:])
    print(*(name for name in sorted(sys.modules) if not name.startswith("_sliceprof")), sep="\n")
    print(gc.isenabled(), gc.get_threshold(), sys.gettrace(), sys.getprofile(), sys.excepthook)
    print(list(map(signal.getsignal, signal.valid_signals())), signal.pthread_sigmask(signal.SIG_BLOCK, []))
    print(socket.getdefaulttimeout(), os.open(os.devnull, os.O_RDONLY))
    show(os.wait)


class TimeIsUpError(Exception):
    pass


def raised_300_times(arm, kind, work):
    """How many of them get through. The loop ends soon after each, whether it does or not."""

    # Python 3.13 lets an exception at a loop's jump slip past a `try` in the same function.
    def work_until(fired):
        arm(fired)
        while not fired:
            work()
        work()

    caught = 0
    for _ in range(300):
        try:
            work_until([])
        except kind:
            caught += 1
    print(kind.__name__, caught, flush=True)


def signal_handlers_raise():
    start()
    # JAX's own callback would swallow some, alone too.
    gc.disable()
    step, weights = warmed(lambda a, b: (a + b, b)), jax.device_put(ONE)

    def work():
        with jax.profiler.StepTraceAnnotation("train", step_num=1):
            step(weights, weights)

    work()
    for kind in (TimeIsUpError, KeyError):

        def set_alarm(fired, kind=kind):
            def handler(*_):
                fired.append(True)
                raise kind

            signal.signal(signal.SIGALRM, handler)
            signal.setitimer(signal.ITIMER_REAL, 0.0002)

        raised_300_times(set_alarm, kind, work)

    def raise_from_a_thread(fired):
        main = ctypes.c_ulong(threading.main_thread().ident)
        ctypes.pythonapi.PyThreadState_SetAsyncExc(main, ctypes.py_object(TimeoutError))
        fired.append(True)

    orders = queue.SimpleQueue()
    threading.Thread(
        target=lambda: any(map(raise_from_a_thread, iter(orders.get, None))), daemon=True
    ).start()
    sys.setswitchinterval(0.0002)
    raised_300_times(orders.put, TimeoutError, work)


def threads_and_processes():
    warnings.filterwarnings("ignore", ".*fork")
    start()
    be_captured()
    train()
    batches = queue.Queue(1)
    threading.Thread(target=lambda: [batches.put(jnp.arange(size)) for size in (1, 2)]).start()
    print([bits(batches.get()) for _ in range(2)], flush=True)
    for method in ("fork", "spawn"):
        worker = multiprocessing.get_context(method).Process(target=sys.exit, args=[7])
        worker.start()
        worker.join()
        print(method, worker.exitcode, flush=True)
    subprocess.run([sys.executable, "-c", "import sys; print(sys.path, 'sitecustomize' in sys.modules)"])
    subprocess.run(["sh", "-c", "ls /proc/self/fd; grep -E '^Sig(Blk|Ign)' /proc/self/status"])
    for thread in threading.enumerate():
        if thread is not threading.current_thread():
            thread.join()


def closes_its_descriptors():
    start()
    train()
    os.closerange(3, 256)
    files = [os.open(f"file-{number}", os.O_WRONLY | os.O_CREAT) for number in range(16)]
    be_captured()
    train()
    print(files, [os.write(file, b"the job's") for file in files])


def its_own_profiler_and_server():
    start()
    with socket.socket() as web_server:
        web_server.bind(("", PORT))
    jax.profiler.start_server(PORT)
    show(jax.profiler.start_server, PORT)
    jax.profiler.stop_server()
    with jax.profiler.trace("../own-trace"):
        train()
        show(jax.profiler.start_trace, "second")
    show(jax.profiler.stop_trace)
    (trace,) = Path("../own-trace").rglob("*.xplane.pb")
    print(b"step_num" in trace.read_bytes())


def two_ranks_with_two_lambdas():
    """Rank 0 alone calls a second lambda, whose output has another form than the step's."""
    peers, second = f"127.0.0.1:{os.environ['DIFFERENTIAL_PEERS']}", os.fork()
    rank = 0 if second else 1
    # Gloo says how many peers it has, on stdout and in any order.
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    logging.disable()  # JAX's warning about proxies has the time in it.
    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    jax.distributed.initialize(peers, 2, rank, coordinator_bind_address=peers)
    start()
    sharding = NamedSharding(Mesh(np.array(jax.devices()), "x"), PartitionSpec("x"))
    weights = jax.make_array_from_callback((8,), sharding, lambda index: np.arange(8, dtype="f4")[index])
    step = jax.jit(lambda x: x * 0.9 + x.mean() * 0.05, out_shardings=sharding)
    for number in range(10):
        weights = step(weights)
        if rank == 0 and number == 4:
            jax.jit(lambda a: (a.min(), a.max()))(np.ones(3))
    Path(f"rank-{rank}").write_text(bits(weights.addressable_data(0)))
    jax.distributed.shutdown()
    if second:
        Path("status-1").write_text(str(os.waitpid(second, 0)[1]))
