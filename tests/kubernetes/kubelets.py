"""What the tests on real kubelets share."""

import contextlib
import sys

from harness import ROOT, need

BASE = "localhost/lab-base:1"


def with_this_machines_python(pod, *folders):
    """Nodes cannot pull images, so the pods get this machine's programs and its JAX."""
    paths = sorted(
        {"/usr/bin", "/usr/lib", "/etc/alternatives", sys.prefix, sys.base_prefix, *map(str, folders)}
    )
    paths = [path for path in paths if path != "/usr"]
    pod["volumes"] = pod.get("volumes") or []
    pod["volumes"] += [{"name": f"host-{n}", "hostPath": {"path": path}} for n, path in enumerate(paths)]
    mounts = [{"name": f"host-{n}", "mountPath": path, "readOnly": True} for n, path in enumerate(paths)]
    for container in pod["containers"]:
        container["volumeMounts"] = (container.get("volumeMounts") or []) + mounts
    pod["terminationGracePeriodSeconds"] = 1


def prebuilt_image(cluster):
    """The arguments that build the Dockerfile around the binary under test."""
    context = cluster.lab.folder / "image"
    context.mkdir()
    cluster.run(need("strip"), "-o", context / "sliceprof", cluster.lab.binaries / "sliceprof")
    return [
        "--build-arg",
        f"BASE={BASE}",
        "--target",
        "prebuilt",
        "--file",
        ROOT / "Dockerfile",
        context,
    ]


def add_volume(cluster, name, access="ReadWriteOnce"):
    """Does a storage class's part. The lab's nodes share the folder, as real ones would a disk."""
    (folder := cluster.lab.folder / name).mkdir()
    folder.chmod(0o777)
    spec = {"accessModes": [access], "capacity": {"storage": "50Gi"}, "hostPath": {"path": str(folder)}}
    cluster.apply({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": name}, "spec": spec})
    return folder


def show_logs(cluster):
    print(cluster.kubectl("get", "pods", "-A", "-o", "wide"), cluster.kubectl("get", "events", "-A")[-5000:])
    for log in cluster.folder.glob("nodes/node-?/log/pods/*/*/*.log"):
        # A kubelet removes the logs of pods that the last test has deleted.
        with contextlib.suppress(FileNotFoundError):
            print(f"--- {log.parent.parent.name}\n{log.read_text()[-1500:]}")
