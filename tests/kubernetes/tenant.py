"""A namespace on a real API server that has no kubelet.

A test binds its pods to nodes and says that they run.
Job and StatefulSet pods come from the real controllers. JobSet, LeaderWorkerSet and KubeRay pods are written
by the tests, with those projects' labels.
"""

import itertools
import json
from pathlib import Path

from harness import StandIn, wait_for
from harness.kubernetes import POD_SPEC, Namespace
from harness.lab import wait_for_window

JOBSET, LWS, BATCH = "jobset.sigs.k8s.io/", "leaderworkerset.sigs.k8s.io/", "batch.kubernetes.io/"
TPU_POD = {"spec": {"containers": [{"name": "main", "resources": {"limits": {"google.com/tpu": 4}}}]}}
CPU_POD = {"spec": POD_SPEC}
APP = {"selector": {"matchLabels": {"app": "train"}}}
SERIAL = itertools.count()


class Tenant(Namespace):
    """A namespace whose pods have stand-in profilers."""

    def __init__(self, installed, lab):
        super().__init__(installed.cluster, f"team-{next(SERIAL)}")
        self.lab, self.profilers = lab, {}

    def pod(self, name, labels=None, node="node-1", processes=1, annotations=None, spec=None):
        self.create(
            "Pod", name, POD_SPEC | {"nodeName": node} | (spec or {}), labels=labels or {"app": "train"}
        )
        return self.start(name, processes, annotations)

    def start(self, name, processes=1, annotations=None):
        """Does a kubelet's part."""
        profiler = self.profilers[name] = StandIn(self.lab, "--count", processes)
        ports = {"sliceprof.dev/ports": ",".join(map(str, ports_of(profiler)))}
        self.patch("pods", name, metadata={"annotations": ports | (annotations or {})})
        self.running(name)
        return profiler

    def running(self, name):
        ready = [{"type": "Ready", "status": "True"}]
        self.set_pod_status(name, phase="Running", podIP="127.0.0.1", conditions=ready)

    def schedule_pods(self, count, but=()):
        """Waits for a controller's pods, and runs all `but` those at some places in their order."""
        wait_for(lambda: len(self.items("pods")) == count, "the controller's pods")
        names = sorted(pod["metadata"]["name"] for pod in self.items("pods"))
        for place, name in enumerate(names):
            if place not in but:
                binding = {"metadata": {"name": name}, "target": {"name": f"node-{place % 2 + 1}"}}
                self.cluster.call("POST", self.path("pods", name, "binding"), binding)
                self.start(name)
        return names

    def submit(self, target=APP, **spec):
        name = f"capture-{next(SERIAL)}"
        length = {} if {"steps", "openEnded"} & set(spec) else {"duration": "500ms"}
        self.create("ProfileCapture", name, {"target": target} | length | spec)
        return name

    def wait_until_open(self, name):
        wait_for_window(self.status_when(name, phase="Recording")["windowStart"])

    def capture(self, target=APP, **spec):
        return self.status_when(self.submit(target, **spec))

    def recorded(self):
        return {name: len(calls) for name, one in self.profilers.items() if (calls := one.calls("window"))}


def ports_of(profiler):
    return sorted(int(address.split(":")[1]) for address in profiler.addresses)


def manifest(status):
    return json.loads((Path(status["path"]) / "manifest.json").read_text())


def outcomes(status):
    return [
        (target["name"], target.get("slice"), target["outcome"]) for target in manifest(status)["targets"]
    ]


def condition(status):
    (held,) = [one for one in status["conditions"] if one["status"] == "True"]
    return held["type"], held["reason"]


def indexed_job(size):
    template = {"spec": POD_SPEC | {"restartPolicy": "Never"}}
    return {"completionMode": "Indexed", "completions": size, "parallelism": size, "template": template}


def role(name, replicas, size, template=TPU_POD):
    job = {"parallelism": size, "completions": size, "template": template}
    return {"name": name, "replicas": replicas, "template": {"spec": job}}


def in_job_set(role, job, index, attempt=0):
    labels = {
        "jobset-name": "llama",
        "replicatedjob-name": role,
        "job-index": job,
        "restart-attempt": attempt,
    }
    return {JOBSET + key: str(value) for key, value in labels.items()} | {
        BATCH + "job-completion-index": str(index)
    }
