"""Each command, gRPC call, CRD request, Python call and dashboard view, on a job and one 100 times its size.

The agents are real. A watched job has stand-in hooks, and beside it a quarter as many small jobs as it has
ranks. A traced job has stand-in profilers. A window is left out of its time.
"""

import collections
import json
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeVar

import grpc
from harness import Agent, Coordinator, Lab, StandIn, free_port, wait_for
from harness.fleet import MadeUpJob
from harness.injob import script
from harness.kubernetes import POD_SPEC, Installation, Kubernetes, Namespace
from harness.lab import Arg
from harness.made_up import field
from harness.oncall import ask
from harness.product import target
from kubernetes_scale import Call, in_parallel
from measure import Row, timed
from stacks import hooked_swarm

SMALL, LARGE, ROUNDS = 8, 800, 3
WINDOW_SECONDS = 0.5
# What a person takes for immediate.
PROMPT_MS = 200
NODE = "node-1"
PYTHON_CALLS = f"""
import json, time
def clock(call):
    began = time.monotonic()
    return call(), time.monotonic() - began
capture, asked = clock(lambda: sliceprof.capture({WINDOW_SECONDS}))
_, waited = clock(capture.wait)
_, started = clock(sliceprof.start_trace)
capture, stopped = clock(sliceprof.stop_trace)
capture.wait()
calls = {{"capture": asked, "Capture.wait": waited - {WINDOW_SECONDS}}}
print(json.dumps(calls | {{"start_trace": started, "stop_trace": stopped}}))
"""

T = TypeVar("T")


class Stopwatch:
    def __init__(self, coordinator: Coordinator) -> None:
        self.coordinator, self.lab = coordinator, coordinator.lab
        self.channel = grpc.insecure_channel(coordinator.address, [("grpc.enable_http_proxy", 0)])
        self.seconds: dict[str, list[float]] = collections.defaultdict(list)

    def time(self, what: str, work: Callable[[], T], window: float = 0) -> T:
        began = time.monotonic()
        result = work()
        self.seconds[what].append(time.monotonic() - began - window)
        return result

    def medians_ms(self) -> dict[str, float]:
        return {what: statistics.median(all) * 1000 for what, all in self.seconds.items()}

    def command(self, name: str, *args: Arg, window: float = 0) -> Any:
        reach = [] if name in ("report", "compare", "export") else self.coordinator.reach
        return self.time(
            f"`{name}`", lambda: timed(self.lab.start(*name.split(), *args, *reach)), window
        ).outcome

    def call(self, method: str, request: bytes) -> bytes:
        # On the wire, one reply is a stream of one.
        call = self.channel.unary_stream(f"/sliceprof.v1.Coordinator/{method}")
        replies: list[bytes] = self.time(f"gRPC `{method}`", lambda: list(call(request)))
        return replies[-1]

    def view(self, name: str, path: str) -> None:
        status, text = self.time(f"Dashboard: {name}", lambda: ask(self.coordinator.address, path))
        if status != 200:
            raise ConnectionError(f"{path}: {status} {text}")


def commands(watch: Stopwatch) -> Any:
    """Gives a capture."""
    job, folder = ["--job", "traced"], watch.lab.folder
    window: list[Arg] = ["--duration", f"{WINDOW_SECONDS}s", "--json"]
    capture = watch.command("capture", *job, *window, window=WINDOW_SECONDS).json
    for name in ("doctor", "list"):
        watch.command(name, *job)
    for name in ("show", "wait"):
        watch.command(name, capture["id"])
    watch.command("fetch", capture["id"], "--logdir", folder / capture["id"])
    watch.command("report", capture["path"])
    watch.command("compare", capture["path"], folder / capture["id"])
    watch.command("export", capture["path"], "--output", folder / f"{capture['id']}.pftrace")

    for name in ("stop", "cancel"):
        open_ended = watch.command("capture --detach", *job, "--open-ended", "--json").json["id"]
        while not watch.coordinator.show(open_ended)["window"]:
            time.sleep(0.1)
        time.sleep(WINDOW_SECONDS)
        watch.command(name, open_ended)
        watch.coordinator.run("wait", open_ended)

    schedule = watch.command("schedule create", *job, "--every", "1h", "--json").json["id"]
    watch.command("schedule list")
    for name in ("show", "suspend", "resume"):
        watch.command(f"schedule {name}", schedule)
        watch.call(f"{'Get' if name == 'show' else name.title()}Schedule", field(1, schedule))
    watch.call("ListSchedules", b"")
    watch.command("schedule delete", schedule)
    return capture


def calls_and_views(watch: Stopwatch, capture: Any) -> None:
    job, one = field(1, "traced"), field(1, capture["id"])
    watch.call("CheckCapture", field(1, job))
    created = watch.call("CreateCapture", field(2, job))
    # Its first field is its id.
    watch.call("CancelCapture", its_id := created[: 2 + created[1]])
    watch.coordinator.run("wait", its_id[2:].decode())
    for method, request in [
        ("GetCapture", one),
        ("WatchCapture", one),
        ("ListCaptures", b""),
        ("DownloadTrace", one + field(2, capture["targets"][0]["name"])),
    ]:
        watch.call(method, request)
    watch.view("a capture", f"/ui/capture?id={capture['id']}")


def of_a_watched_job(watch: Stopwatch) -> None:
    for name in ("capture --backend stacks", "status"):
        watch.command(name, "--job", "train")
    watch.command("jobs")
    watch.call("ListJobs", b"")
    watch.call("GetJobStatus", field(1, "train"))
    for name, path in [("jobs", "jobs"), ("a job", "job?name=train"), ("nodes", "nodes")]:
        watch.view(name, f"/ui/{path}")
    # Or the next round would time the dashboard's cache.
    time.sleep(1)


def traced_job(coordinator: Coordinator, size: int) -> dict[str, str]:
    """Gives the environment of its rank 0."""
    lab, endpoint = coordinator.lab, f"127.0.0.1:{free_port()}"
    first, *others = StandIn(lab, "--count", size).addresses
    Agent(coordinator, "first", "--target", target(0, size, first, "traced"), "--listen", endpoint)
    job: list[Arg] = ["--job", "traced", "--first-rank", 1, "--size", size, "--addresses", ",".join(others)]
    lab.spawn("swarm", lab.standin, "swarm", *job, "--state-dir", lab.folder / "traced", *coordinator.reach)
    coordinator.wait_for_agents(size, "traced")
    return {"SLICEPROF_AGENT": endpoint, "SLICEPROF_PORT": first.rpartition(":")[2]}


def python_calls(watch: Stopwatch, env: dict[str, str]) -> None:
    for name, seconds in json.loads(timed(script(watch.lab, PYTHON_CALLS, env)).outcome.stdout).items():
        watch.seconds[f"Python `{name}`"].append(seconds)


def milliseconds(parent: Lab, size: int) -> dict[str, float]:
    with Lab(parent.folder / str(size), parent.binaries) as lab:
        watch = Stopwatch(Coordinator(lab))
        others = [MadeUpJob(watch.channel, f"sweep-{n}", 1) for n in range(size // 4)]
        for other in others:
            other.report()
        hooked_swarm(watch.coordinator, size)
        for _ in range(ROUNDS):
            of_a_watched_job(watch)
        for other in others:
            other.close()
    with Lab(parent.folder / f"traced-{size}", parent.binaries) as lab:
        traced = Stopwatch(Coordinator(lab))
        env = traced_job(traced.coordinator, size)
        for _ in range(ROUNDS):
            calls_and_views(traced, commands(traced))
            python_calls(traced, env)
    return watch.medians_ms() | traced.medians_ms()


def running_pods(cluster: Kubernetes, size: int) -> Namespace:
    """Does a kubelet's part, for pods of one node."""
    team, profilers = Namespace(cluster, f"team-{size}"), StandIn(cluster.lab, "--count", size).addresses
    running = {"phase": "Running", "podIP": "127.0.0.1", "conditions": [{"type": "Ready", "status": "True"}]}

    def add_pod(call: Call, index: int) -> None:
        name, ports = f"worker-{index}", {"sliceprof.dev/ports": profilers[index].rpartition(":")[2]}
        metadata = {"name": name, "labels": {"app": "train"}, "annotations": ports}
        call("POST", team.path("pods"), {"metadata": metadata, "spec": POD_SPEC | {"nodeName": NODE}})
        call("PATCH", team.path("pods", name, "status"), {"status": running})

    in_parallel(cluster, size, add_pod)
    return team


def resource_milliseconds(installed: Installation, size: int) -> dict[str, float]:
    watch, team = Stopwatch(installed.coordinator), running_pods(installed.cluster, size)
    spec = {
        "target": {"selector": {"matchLabels": {"app": "train"}}},
        "duration": f"{WINDOW_SECONDS * 1000:.0f}ms",
    }

    def capture(name: str) -> None:
        team.create("ProfileCapture", name, spec)
        wait_for(lambda: "conditions" in team.get("profilecaptures", name).get("status", {}), "its end")

    for name in (f"capture-{n}" for n in range(ROUNDS)):
        watch.time("A ProfileCapture, to its last status", partial(capture, name), WINDOW_SECONDS)
        if (status := team.status_when(name))["outcomes"] != {"captured": size}:
            raise RuntimeError(f"not every pod was captured: {status}")
    return watch.medians_ms()


def on_kubernetes(lab: Lab) -> Iterator[Row]:
    with Kubernetes(lab) as cluster:
        installed = Installation(cluster)
        installed.agent(NODE, installed.node_token(NODE)).process.wait_to_say("attached")
        yield from rows(resource_milliseconds(installed, SMALL), resource_milliseconds(installed, LARGE))


def small_and_large(lab: Lab) -> Iterator[Row]:
    yield from rows(milliseconds(lab, SMALL), milliseconds(lab, LARGE))
    yield from on_kubernetes(lab)


def rows(small: dict[str, float], large: dict[str, float]) -> Iterator[Row]:
    for what in sorted(large, key=lambda what: -large[what]):
        measured, beside = f"{LARGE} ranks: {large[what]:,.0f} ms", f"{SMALL} ranks: {small[what]:,.0f} ms"
        is_linear = large[what] <= small[what] * LARGE / SMALL
        yield Row(what, f"{PROMPT_MS} ms, or linear", measured, beside, large[what] <= PROMPT_MS or is_linear)
