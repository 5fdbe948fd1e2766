"""The whole way on two real kubelets: the Dockerfile's image, the chart by helm, and real JAX in pods.

The tests share one cluster, and each builds on those before it.
"""

import json
import re
import sys
from pathlib import Path

import pytest
from harness import ROOT, Lab, Outcome, wait_for
from harness.certificates import Authority
from harness.kubernetes import SYSTEM, ApiError, Kubernetes, Namespace
from harness.services import Etcd
from harness.viewer import XProf
from kubelets import BASE, prebuilt_image, show_logs, with_this_machines_python

EXAMPLES = ROOT / "examples/kubernetes"
IMAGE = {"repository": "localhost/sliceprof", "tag": "test"}
IMAGE_NAME = "{repository}:{tag}".format(**IMAGE)
COORDINATOR = "sliceprof-coordinator"


def example(cluster, name):
    """An example's objects, its Job last."""
    text = cluster.kubectl("create", "--dry-run=client", "-o", "json", "-f", EXAMPLES / name)
    *rest, job = json.loads("[" + text.replace("}\n{", "},{") + "]")
    pod = job["spec"]["template"]["spec"]
    (main,) = pod["containers"]
    main |= {"image": BASE, "command": [sys.executable], "env": [{"name": "JAX_PLATFORMS", "value": "cpu"}]}
    with_this_machines_python(pod, ROOT / "python")
    for sidecar in pod.get("initContainers", []):
        sidecar |= {"image": IMAGE_NAME, "args": [*sidecar["args"], "--listen=127.0.0.1:7451"]}
    for one in [*rest, job]:
        del one["metadata"]["namespace"]
    return [*rest, job]


@pytest.fixture(scope="module")
def team(tmp_path_factory):
    with Lab(tmp_path_factory.mktemp("cluster")) as lab, Kubernetes(lab, nodes=2) as cluster:
        team = Namespace(cluster, "training")
        cluster.kubectl(
            "create", "configmap", "train", "-n", team.name, "--from-file", ROOT / "examples/train.py"
        )
        cluster.apply(*example(cluster, "job.yaml"), namespace=team.name)

        cluster.script("nodes", "build", IMAGE_NAME, *prebuilt_image(cluster))
        Namespace(cluster, SYSTEM, {"pod-security.kubernetes.io/enforce": "restricted"})
        try:
            cluster.helm("install", "--wait", "--timeout", "3m", values={"image": IMAGE})
            wait_until_stepping(team, "train", 2)
            yield team
        finally:
            show_logs(cluster)


def pods_of(team, job):
    return [
        pod for pod in team.items("pods") if pod["metadata"]["labels"]["batch.kubernetes.io/job-name"] == job
    ]


def wait_until_stepping(team, job, size):
    def is_stepping(pod):
        assert pod["status"]["phase"] != "Failed"
        logs = ["logs", "-n", team.name, "-c", "train", pod["metadata"]["name"]]
        return pod["status"]["phase"] == "Running" and "ready" in team.cluster.kubectl(*logs).split()

    wait_for(lambda: sum(map(is_stepping, pods_of(team, job))) == size, f"{job} to step", 240, every=1)


def capture(team, name, job, **spec):
    team.create(
        "ProfileCapture", name, {"target": {"job": job}, "duration": "500ms", "waitForJob": "1m"} | spec
    )
    return team.status_when(name)


def capture_from_inside(team, job, agent, port):
    """Has one pod ask its agent for a capture. Gives the job's name and the capture's state."""
    code = "import sliceprof; done = sliceprof.capture(0.3).wait(60); print(done['job'], done['state'])"
    env = [f"PYTHONPATH={ROOT / 'python'}", f"SLICEPROF_AGENT={agent}:7451", f"SLICEPROF_PORT={port}"]
    pod = ["-n", team.name, "-c", "train", pods_of(team, job)[0]["metadata"]["name"]]
    return team.cluster.kubectl("exec", *pod, "--", "/bin/env", *env, sys.executable, "-Bc", code).split()


def test_apply_and_wait_give_one_session_that_xprof_opens_with_every_host(team, lab):
    cluster = team.cluster
    assert sorted(pod["spec"]["nodeName"] for pod in pods_of(team, "train")) == ["node-1", "node-2"]
    cluster.kubectl("apply", "-n", team.name, "-f", EXAMPLES / "capture.yaml")
    cluster.kubectl(
        "wait", "-n", team.name, "--for=condition=Complete", "--timeout=2m", "profilecapture/first"
    )
    status = team.status_when("first")
    print(cluster.kubectl("get", "pcap", "-n", team.name, "-o", "wide"))

    address = cluster.kubectl("get", "service", COORDINATOR, "-n", SYSTEM, "-o", "jsonpath={.spec.clusterIP}")
    reach = ["--coordinator", f"{address}:7450", "--token-file", team.researcher()]
    fetched = Outcome.of(lab, "fetch", status["captureId"], "--logdir", lab.folder / "logs", "--json", *reach)
    assert fetched.outcomes == ["captured", "captured"] and fetched.json["common_steps"], fetched
    xprof = XProf(lab, lab.folder / "logs")
    (run,) = xprof.runs()
    assert (run, xprof.hosts(run)) == (Path(status["path"]).name, ["train-0", "train-1"])
    assert any(event.get("name") == "load_batch" for event in xprof.trace_events(run))


def test_pods_are_captured_on_the_hosts_network_and_through_a_sidecar(team):
    on_host = {"hostNetwork": True, "dnsPolicy": "ClusterFirstWithHostNet"}
    variants = {"on-host": on_host | {"initContainers": []}, "sidecar": {}, "sidecar-on-host": on_host}
    for name, changes in variants.items():
        (job,) = example(team.cluster, "sidecar.yaml")
        job["metadata"]["name"] = name
        job["spec"]["template"]["spec"] |= changes
        team.cluster.apply(job, namespace=team.name)
    for job in variants:
        wait_until_stepping(team, job, 1)
        assert capture(team, job, job)["phase"] == "Succeeded"
    for job in ["sidecar", "sidecar-on-host"]:
        assert capture_from_inside(team, job, "127.0.0.1", 9100) == [f"training/job/{job}", "succeeded"]
        team.cluster.kubectl("delete", "job", "-n", team.name, job, "--wait=false")


def test_an_upgrade_to_tls_and_two_replicas_on_etcd_still_captures(team, lab):
    cluster, folder = team.cluster, team.cluster.lab.folder
    etcd_port = Etcd(cluster.lab).url.rsplit(":", 1)[1]
    cluster.script("nodes", "expose", etcd_port)
    authority = Authority(folder / "tls")
    certificate, key = authority.issue(f"{COORDINATOR}.{SYSTEM}.svc")
    files = {"tls.crt": certificate, "tls.key": key, "ca.crt": authority.file}
    cluster.kubectl(
        "create",
        "secret",
        "generic",
        "tls",
        "-n",
        SYSTEM,
        *(f"--from-file={k}={v}" for k, v in files.items()),
    )
    # The lab's nodes share this folder, as real ones would share a file server.
    shared = folder / "shared"
    shared.mkdir()
    shared.chmod(0o777)
    storage = {"accessModes": ["ReadWriteMany"]}
    volume = storage | {"capacity": {"storage": "1Gi"}, "hostPath": {"path": str(shared)}}
    claim = storage | {"volumeName": "shared", "resources": {"requests": {"storage": "1Gi"}}}
    kinds = {"PersistentVolume": volume, "PersistentVolumeClaim": claim}
    objects = [
        {"apiVersion": "v1", "kind": k, "metadata": {"name": "shared"}, "spec": v} for k, v in kinds.items()
    ]
    cluster.apply(*objects, namespace=SYSTEM)

    coordinator = {"replicas": 2, "etcd": {"endpoints": [f"http://{cluster.env['LAB_NET']}.0.1:{etcd_port}"]}}
    coordinator |= {"persistence": {"enabled": True, "existingClaim": "shared"}}
    values = {"image": IMAGE, "logdir": "/var/lib/sliceprof/{namespace}", "tls": {"secretName": "tls"}}
    values |= {"coordinator": coordinator, "agent": {"inJob": {"enabled": True}}}
    cluster.helm("upgrade", "--wait", "--timeout", "3m", values=values)
    leaving = ["get", "pods", "-n", SYSTEM, "-o", "jsonpath={.items[*].metadata.deletionTimestamp}"]
    wait_for(lambda: not cluster.kubectl(*leaving).strip(), "the old pods to go", every=0.5)

    status = capture(team, "replicated", "train")
    session = shared / Path(status["path"]).relative_to("/var/lib/sliceprof")
    assert sorted(file.name for file in session.glob("*.pb")) == ["train-0.xplane.pb", "train-1.xplane.pb"], (
        status
    )


def test_the_agent_of_a_node_serves_a_caller_only_from_a_pods_own_address(team):
    agent = f"sliceprof-agent.{SYSTEM}.svc"
    assert capture_from_inside(team, "train", agent, 9999) == ["training/job/train", "succeeded"]
    # kube-proxy gives a hostNetwork pod's call the address of the pod network's gateway.
    with pytest.raises(ApiError, match="is no pod of a workload"):
        capture_from_inside(team, "on-host", agent, 9100)


def test_a_pod_that_is_deleted_mid_window_is_lost_and_the_status_says_so(team):
    team.create("ProfileCapture", "upset", {"target": {"job": "train"}, "hosts": "first", "duration": "5m"})
    team.status_when("upset", phase="Recording")
    team.delete("pods", pods_of(team, "train")[0]["metadata"]["name"], grace=1)
    status = team.status_when("upset")
    assert status["outcomes"] == {"lost": 1}
    assert re.search("is terminating|pod is gone|has failed", status["message"]), status["message"]
