"""Programs of PyTorch's for tests/test_run_differential.py. Under `run`, some are captured as they go."""

import contextlib
import gc
import json
import os
import signal
import subprocess
import sys
import threading
import time
import warnings
import weakref

import torch
import torch._dynamo
from main import run_each

COORDINATOR = os.environ.get("DIFFERENTIAL_COORDINATOR")


class Training:
    def __init__(self):
        torch.manual_seed(0)
        self.model = torch.nn.Linear(4, 4)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.01, momentum=0.9)

    def step(self):
        loss = self.model(torch.randn(2, 4)).square().sum()
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.item()


def begin_capture():
    """Steps until a window is open. Alone there is none, so the steps are those of another model."""
    if not COORDINATOR:
        return None
    command = [os.environ["DIFFERENTIAL_BINARY"], "capture", "--coordinator", COORDINATOR, "--job", "train"]
    command += ["--json", "--duration", "2m", "--wait-for-job", "1m"]
    with open(f"../{os.path.basename(os.getcwd())}.json", "w") as out:
        capture = subprocess.Popen(command, stdout=out, stderr=subprocess.DEVNULL)
    other = Training()
    while not torch.autograd._profiler_enabled():
        assert capture.poll() is None
        other.step()
        time.sleep(0.01)
    other.step()
    return capture


@contextlib.contextmanager
def captured():
    capture = begin_capture()
    yield
    if capture:
        capture.wait()


def own_trace(training, **options):
    with torch.profiler.profile(**options) as profile:
        for _ in range(4):
            training.step()
            profile.step()
    print(sorted((event.key, event.count) for event in profile.key_averages()))


def computes_the_same_bits():
    training = Training()
    batch = torch.ones(4)
    alive = weakref.ref(training.optimizer), weakref.ref(batch)
    print([training.step().hex() for _ in range(50)], training.model(batch), torch.rand(1))
    del training, batch
    gc.collect()
    print([it() for it in alive], [thread.name for thread in threading.enumerate()])


def compiles_the_same_graphs():
    training, graphs = Training(), []
    step = torch.compile(training.step, backend=lambda graph, _: graphs.append(graph.code) or graph.forward)
    print([step().hex() for _ in range(4)], graphs)


def errors_keep_their_tracebacks():
    training = Training()
    training.step()
    with contextlib.suppress(ZeroDivisionError):
        training.optimizer.step(lambda: 1 / 0)
    training.step()
    torch.distributed.init_process_group("gloo", "nowhere://", rank=0, world_size=2)


def its_own_profiler_during_a_capture():
    with captured():
        own_trace(Training(), schedule=torch.profiler.schedule(wait=1, warmup=1, active=2))


def its_own_profiler_on_another_thread():
    with captured():
        thread = threading.Thread(target=own_trace, args=[Training()])
        thread.start()
        while thread.is_alive():
            time.sleep(0.01)


def a_span_outlasts_a_capture():
    with captured():
        with torch.profiler.record_function("epoch"):
            profile = torch.profiler.profile()
            profile.start()
        Training().step()
        profile.stop()
    print(sorted(event.key for event in profile.key_averages()))


def a_capture_during_its_own_profiler():
    training = Training()
    with torch.profiler.profile():
        training.step()
        if COORDINATOR:
            command = [os.environ["DIFFERENTIAL_BINARY"], "capture", "--coordinator", COORDINATOR, "--json"]
            done = subprocess.run([*command, "--job", "train", "--wait-for-job", "1m"], capture_output=True)
            assert [target["outcome"] for target in json.loads(done.stdout)["targets"]] == ["busy"]
    print(training.step())


def evaluates_for_ever_during_a_capture():
    capture, training = begin_capture(), Training()
    if capture:
        capture.send_signal(signal.SIGINT)
    with torch.no_grad():
        while torch.autograd._profiler_enabled():
            training.model(torch.ones(4))
            time.sleep(0.005)
    if capture:
        capture.wait()
    print(training.step())


def loads_in_workers_and_exits_during_a_capture():
    global capture
    warnings.simplefilter("ignore", ResourceWarning)
    capture = begin_capture()
    print(list(torch.utils.data.DataLoader(range(4), num_workers=1)))
    sys.exit(6)


if __name__ == "__main__":
    run_each(globals())
