"""What a slice of 2,304 pods costs the coordinator, on a real API server with no kubelets.

Discovery is set against the same list read raw, and the agents' return against the same token reviews
made directly. Each pod is padded to the size of a real training pod.
"""

import asyncio
import json
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import grpc
from harness import Lab
from harness.fleet import LINK_VERSION
from harness.kubernetes import POD_SPEC, Installation, Kubernetes, Namespace
from harness.made_up import field
from measure import Row
from scale import POD

T = TypeVar("T")
Call = Callable[[str, str, object], Any]


def in_parallel(cluster: Kubernetes, count: int, work: Callable[[Call, int], T]) -> list[T]:
    local = threading.local()

    def call(method: str, path: str, body: object) -> Any:
        local.connection = getattr(local, "connection", None) or cluster.connect()
        return cluster.call(method, path, body, local.connection)

    with ThreadPoolExecutor(16) as pool:
        return list(pool.map(lambda index: work(call, index), range(count)))


def timed(work: Callable[[], object]) -> float:
    began = time.monotonic()
    work()
    return time.monotonic() - began


async def attach(address: str, agents: list[tuple[str, str]]) -> None:
    """Opens every agent's link at once, each on its own connection, and waits for its first assignments."""

    async def one(name: str, token: str) -> object:
        channel = grpc.aio.insecure_channel(address, [("grpc.use_local_subchannel_pool", 1)])
        link = channel.stream_stream("/sliceprof.link.v1.Link/Attach")
        headers = [("authorization", f"Bearer {token}"), ("sliceprof-link", LINK_VERSION)]
        stream = link(metadata=headers, wait_for_ready=True)
        await stream.write(field(1, field(1, name.encode()) + field(2, b"bench")))
        await stream.read()
        return channel, stream

    await asyncio.gather(*(one(*agent) for agent in agents))


def measure(cluster: Kubernetes, size: int) -> Iterator[Row]:
    installed, team = Installation(cluster), Namespace(cluster, "training")
    coordinator = installed.coordinator
    cluster.install_crds("JobSet")
    job = {"parallelism": size, "completions": size}
    team.create("JobSet", "llama", {"replicatedJobs": [{"name": "slice-job", "template": {"spec": job}}]})
    padding = [{"name": f"SETTING_{n}", "value": "x" * 100} for n in range(40)]
    containers = [POD_SPEC["containers"][0] | {"env": padding}, {"name": "sliceprof-agent", "image": "none"}]

    def add_pod(call: Call, index: int) -> tuple[str, str]:
        name, prefix = f"worker-{index}", "jobset.sigs.k8s.io"
        labels = {f"{prefix}/jobset-name": "llama", f"{prefix}/replicatedjob-name": "slice-job"}
        labels |= {f"{prefix}/job-index": "0", "batch.kubernetes.io/job-completion-index": str(index)}
        spec = {"nodeName": f"node-{index}", "containers": containers}
        call("POST", team.path("pods"), {"metadata": {"name": name, "labels": labels}, "spec": spec})
        bound = {"audiences": ["sliceprof-agent"], "boundObjectRef": {"kind": "Pod", "name": name}}
        granted = call("POST", team.path("serviceaccounts", "default", "token"), {"spec": bound})
        return f"{team.name}_{name}", granted["status"]["token"]

    def review(call: Call, index: int) -> object:
        spec = {"token": agents[index][1], "audiences": ["sliceprof-agent"]}
        return call("POST", "/apis/authentication.k8s.io/v1/tokenreviews", {"spec": spec})

    def capture() -> None:
        team.create("ProfileCapture", "all", {"target": {"jobSet": "llama"}})
        if team.status_when("all")["outcomes"] != {"missing": size}:
            raise RuntimeError(f"not every pod was found: {team.status_when('all')}")

    agents = in_parallel(cluster, size, add_pod)
    raw, ours = timed(lambda: cluster.kubectl("get", "--raw", team.path("pods"))), timed(capture)
    pod_kb = len(json.dumps(team.get("pods", "worker-0"), separators=(",", ":"))) / 1000
    yield Row(
        f"A ProfileCapture of {size:,} Pending pods of {pod_kb:.0f} kB, to its last status",
        "under 5 raw lists",
        f"{ours:.1f} s; {coordinator.process.memory_mib('VmHWM'):.0f} MiB",
        f"one raw list of the pods: {raw:.1f} s",
        ours < 5 * raw,
    )
    ours = timed(lambda: asyncio.run(attach(coordinator.address, agents)))
    # The API server remembers a review for 10 s.
    time.sleep(10)
    raw = timed(lambda: in_parallel(cluster, size, review))
    what = f"{size:,} bare links connecting at once, each with its pod's token"
    yield Row(
        what, "under 3× the reviews", f"{ours:.1f} s", f"the reviews alone: {raw:.1f} s", ours < 3 * raw
    )


def one_pod(lab: Lab) -> Iterator[Row]:
    with Kubernetes(lab) as cluster:
        yield from measure(cluster, POD)
