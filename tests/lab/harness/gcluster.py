"""JobSets shaped as Cluster Toolkit's `gcluster job submit` makes them, by its `jobset.tmpl` at 0080951.

That program cannot run here. `harness.xpk.start` does the JobSet controller's part for these too.
"""

import argparse
from typing import Any

# A TPU type's name counts cores, and a host has four chips of two.
CORES_OF_A_HOST = 8


def render(*arguments: str) -> Any:
    parser = argparse.ArgumentParser()
    parser.add_argument("verb", nargs=2, choices=["job", "submit"])
    for flag in ("cluster", "project", "location", "name", "image", "compute-type", "command"):
        parser.add_argument(f"--{flag}", required=True)
    args = parser.parse_args(arguments)
    hosts = max(int(args.compute_type.rpartition("-")[2]) // CORES_OF_A_HOST, 1)
    labels = {"gcluster.google.com/workload": args.name}
    container = {
        "name": "workload-container",
        "image": args.image,
        "command": ["/bin/bash", "-c", args.command],
    }
    pod = {
        "hostNetwork": True,
        "dnsPolicy": "ClusterFirstWithHostNet",
        "restartPolicy": "Never",
        "containers": [container | {"resources": {"limits": {"google.com/tpu": "4"}}}],
        "nodeSelector": {"cloud.google.com/gke-tpu-accelerator": args.compute_type.partition("-")[0]},
        "tolerations": [{"key": "google.com/tpu", "operator": "Exists"}],
    }
    template = {"metadata": {"labels": labels}, "spec": pod}
    job = {"parallelism": hosts, "completions": hosts, "backoffLimit": 0, "template": template}
    role = {"name": "main-job", "replicas": 1, "template": {"spec": job}}
    return {"metadata": {"name": args.name, "labels": labels}, "spec": {"replicatedJobs": [role]}}
