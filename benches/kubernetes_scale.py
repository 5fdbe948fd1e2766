"""What a slice of 2,304 pods costs the coordinator, on a real API server with no kubelets.

Discovery is set against the same list read raw, and the agents' return against the same token reviews
made directly. Each pod is padded to the size of a real training pod.
"""

import argparse
import asyncio
import json
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import grpc

sys.path.append(str(Path(__file__).resolve().parents[1] / "lab"))

from harness import Lab
from harness.kubernetes import POD_SPEC, Installation, Kubernetes, Namespace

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


def field(number: int, value: bytes) -> bytes:
    """A protobuf field of under 128 bytes."""
    return bytes([number << 3 | 2, len(value)]) + value


async def attach(address: str, agents: list[tuple[str, str]]) -> None:
    """Opens every agent's link at once, each on its own connection, and waits for its first orders."""

    async def one(name: str, token: str) -> object:
        channel = grpc.aio.insecure_channel(address, [("grpc.use_local_subchannel_pool", 1)])
        link = channel.stream_stream("/sliceprof.link.v1.Link/Attach")
        stream = link(metadata=[("authorization", f"Bearer {token}")], wait_for_ready=True)
        await stream.write(field(1, field(1, name.encode()) + field(2, b"bench")))
        await stream.read()
        return channel, stream

    await asyncio.gather(*(one(*agent) for agent in agents))


def measure(cluster: Kubernetes, size: int) -> dict[str, float]:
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
    figures = {"raw_list_s": timed(lambda: cluster.kubectl("get", "--raw", team.path("pods")))}
    figures["create_to_last_status_s"] = timed(capture)
    figures["peak_after_discovery_mib"] = coordinator.process.memory_mib("VmHWM")
    figures["agents_attached_s"] = timed(lambda: asyncio.run(attach(coordinator.address, agents)))
    figures["peak_with_agents_mib"] = coordinator.process.memory_mib("VmHWM")
    # The API server remembers a review for 10 s.
    time.sleep(10)
    figures["raw_reviews_s"] = timed(lambda: in_parallel(cluster, size, review))
    return figures | {
        "discovery_ratio": figures["create_to_last_status_s"] / figures["raw_list_s"],
        "attach_ratio": figures["agents_attached_s"] / figures["raw_reviews_s"],
        "pod_bytes": len(json.dumps(team.get("pods", "worker-0"), separators=(",", ":"))),
        "status_bytes": len(json.dumps(team.status_when("all"), separators=(",", ":"))),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pods", type=int, default=2304)
    size = parser.parse_args().pods
    with tempfile.TemporaryDirectory() as folder, Lab(Path(folder)) as lab, Kubernetes(lab) as cluster:
        print(json.dumps({name: round(figure, 2) for name, figure in measure(cluster, size).items()}))


if __name__ == "__main__":
    main()
