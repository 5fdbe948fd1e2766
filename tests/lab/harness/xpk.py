"""Workloads as XPK's own code renders them, and the part of the JobSet controller that starts them.

The real controller cannot be had here. Its Jobs are real, and so are the pods that Kubernetes makes of them.
"""

import json
import sys
from pathlib import Path
from typing import Any

from harness.kubernetes import Kubernetes, Namespace
from harness.lab import Arg
from harness.tools import installed_once

PACKAGES = ["xpk==1.16.0", "argcomplete==3.6.3", "Jinja2==3.1.6", "MarkupSafe==3.0.4", "ruamel.yaml==0.18.10"]
PACKAGES += ["tabulate==0.9.0"]
JOBSET = "jobset.sigs.k8s.io/"


def install() -> Path:
    def commands(folder: Path) -> list[list[Arg]]:
        return [
            [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", folder, *PACKAGES]
        ]

    return installed_once(PACKAGES[0].replace("==", "-"), commands)


def prepare(cluster: Kubernetes) -> None:
    """What `xpk cluster create` leaves that its workloads rely on."""
    cluster.install_crds("JobSet")
    priority = {"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass", "value": 500}
    cluster.apply(priority | {"metadata": {"name": "medium"}})


def render(cluster: Kubernetes, *arguments: Arg) -> Any:
    """The JobSet that `xpk ARGUMENTS` would apply."""
    manifest = cluster.lab.folder / "xpk.yaml"
    stubbed = Path(__file__).with_name("xpk_stubbed.py")
    cluster.run(sys.executable, stubbed, install(), *arguments, "--output-manifest-file", manifest)
    return json.loads(cluster.kubectl("create", "--dry-run=client", "-o", "json", "-f", manifest))


def workload(cluster: Kubernetes, name: str, tpu_type: str, *flags: Arg, verb: str = "create") -> Any:
    where = ["--project", "lab", "--zone", "us-east5-a", "--cluster", "lab"]
    what = ["--workload", name, "--tpu-type", tpu_type, "--docker-image", "localhost/none:1"]
    return render(cluster, "workload", verb, *where, *what, "--command", "python3 train.py", *flags)


def start(namespace: Namespace, jobset: Any) -> None:
    """Creates the JobSet, its headless Service, and a Job for each replica of each role."""
    name, spec = jobset["metadata"]["name"], jobset["spec"]
    uid = namespace.create("JobSet", name, spec, labels=jobset["metadata"]["labels"])["metadata"]["uid"]
    peers = {
        "clusterIP": "None",
        "publishNotReadyAddresses": True,
        "selector": {JOBSET + "jobset-name": name},
    }
    namespace.create("Service", name, peers)
    jobs = [(role, index) for role in spec["replicatedJobs"] for index in range(role["replicas"])]
    for place, (role, index) in enumerate(jobs):
        marks = {
            "jobset-name": name,
            "jobset-uid": uid,
            "replicatedjob-name": role["name"],
            "job-index": index,
        }
        marks |= {"job-global-index": place, "replicatedjob-replicas": role["replicas"], "restart-attempt": 0}
        labels = {JOBSET + key: str(value) for key, value in marks.items()}
        job = {"completionMode": "Indexed"} | role["template"]["spec"]
        own = job["template"].get("metadata", {})
        metadata = {kind: (own.get(kind) or {}) | labels for kind in ("labels", "annotations")}
        job["template"] = {"metadata": metadata, "spec": job["template"]["spec"] | {"subdomain": name}}
        namespace.create("Job", f"{name}-{role['name']}-{index}", job, labels=labels)


def pod_spec(jobset: Any) -> Any:
    return jobset["spec"]["replicatedJobs"][0]["template"]["spec"]["template"]["spec"]


if __name__ == "__main__":
    install()
