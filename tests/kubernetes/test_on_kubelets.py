"""The whole way on two real kubelets: the Dockerfile's image, the chart by helm, and real JAX in pods."""

import json
import sys
from pathlib import Path

import pytest
from harness import ROOT, Lab, Outcome, free_port, need, wait_for
from harness.certificates import Authority
from harness.kubernetes import SYSTEM, ApiError, Kubernetes, Namespace
from harness.lab import wait_for_window
from harness.services import Etcd
from harness.viewer import XProf
from kubelets import BASE, add_volume, prebuilt_image, show_logs, with_this_machines_python

EXAMPLES = ROOT / "examples/kubernetes"
JOBS = ROOT / "tests/lab/jobs"
IMAGE = {"repository": "localhost/sliceprof", "tag": "test"}
IMAGE_NAME = "{repository}:{tag}".format(**IMAGE)
COORDINATOR = "sliceprof-coordinator"
ON_HOST = {"hostNetwork": True, "dnsPolicy": "ClusterFirstWithHostNet"}


def example(cluster, name):
    """An example's objects, its Job last."""
    text = cluster.kubectl("create", "--dry-run=client", "-o", "json", "-f", EXAMPLES / name)
    *rest, job = json.loads("[" + text.replace("}\n{", "},{") + "]")
    pod = job["spec"]["template"]["spec"]
    (main,) = pod["containers"]
    main |= {"image": BASE, "command": [sys.executable], "env": [{"name": "JAX_PLATFORMS", "value": "cpu"}]}
    with_this_machines_python(pod, ROOT / "python", JOBS)
    for sidecar in pod.get("initContainers", []):
        sidecar |= {"image": IMAGE_NAME, "args": [*sidecar["args"], "--listen=127.0.0.1:7451"]}
    for one in [*rest, job]:
        del one["metadata"]["namespace"]
    return [*rest, job]


@pytest.fixture(scope="module")
def training(tmp_path_factory):
    """A namespace with two jobs, beside the chart as it is with no values but the image."""
    with Lab(tmp_path_factory.mktemp("cluster")) as lab, Kubernetes(lab, nodes=2) as cluster:
        team = Namespace(cluster, "training")
        cluster.kubectl(
            "create", "configmap", "train", "-n", team.name, "--from-file", ROOT / "examples/train.py"
        )
        cluster.apply(*example(cluster, "job.yaml"), namespace=team.name)
        start(team, "on-host", initContainers=[], **ON_HOST)

        cluster.script("nodes", "build", IMAGE_NAME, *prebuilt_image(cluster))
        Namespace(cluster, SYSTEM, {"pod-security.kubernetes.io/enforce": "restricted"})
        add_volume(cluster, "disk")
        try:
            cluster.helm("install", "--wait", "--timeout", "3m", values={"image": IMAGE})
            wait_until_stepping(team, "train", 2)
            wait_until_stepping(team, "on-host", 1)
            yield team
        finally:
            show_logs(cluster)


@pytest.fixture
def team(training):
    """Puts the default values back, if another test has changed them."""
    installed = training.cluster.run(need("helm"), "get", "values", SYSTEM, "-n", SYSTEM, "-o", "json")
    if json.loads(installed) != {"image": IMAGE}:
        upgrade(training.cluster)
    return training


def upgrade(cluster, **values):
    cluster.helm("upgrade", "--wait", "--timeout", "3m", values={"image": IMAGE} | values)
    leaving = ["get", "pods", "-n", SYSTEM, "-o", "jsonpath={.items[*].metadata.deletionTimestamp}"]
    wait_for(lambda: not cluster.kubectl(*leaving).strip(), "the old pods to go", every=0.5)


def start(team, name, main=None, **changes):
    """The sidecar example, with changes to its pod and to the job's container."""
    (job,) = example(team.cluster, "sidecar.yaml")
    job["metadata"]["name"] = name
    pod = job["spec"]["template"]["spec"]
    pod |= changes
    pod["containers"][0] |= main or {}
    team.cluster.apply(job, namespace=team.name)


def end(team, job):
    team.cluster.kubectl("delete", "job", "-n", team.name, job, "--wait=false")


def ca_on_the_service(cluster):
    service = Namespace(cluster, SYSTEM, exists=True).get("services", COORDINATOR)
    return service["metadata"]["annotations"]["sliceprof.dev/ca"]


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


def test_apply_and_wait_give_a_session_that_outlives_the_coordinators_pod_and_that_xprof_opens(team, lab):
    cluster = team.cluster
    assert sorted(pod["spec"]["nodeName"] for pod in pods_of(team, "train")) == ["node-1", "node-2"]
    cluster.kubectl("apply", "-n", team.name, "-f", EXAMPLES / "capture.yaml")
    cluster.kubectl(
        "wait", "-n", team.name, "--for=condition=Complete", "--timeout=2m", "profilecapture/first"
    )
    status = team.status_when("first")
    print(cluster.kubectl("get", "pcap", "-n", team.name, "-o", "wide"))

    ca = ca_on_the_service(cluster)
    upgrade(cluster)
    cluster.kubectl("delete", "pods", "-n", SYSTEM, "-l", "app.kubernetes.io/component=coordinator")
    cluster.kubectl("rollout", "status", "-n", SYSTEM, f"deployment/{COORDINATOR}", "--timeout=2m")
    assert ca_on_the_service(cluster) == ca

    token = ["--token-file", team.researcher()]
    address = cluster.kubectl("get", "service", COORDINATOR, "-n", SYSTEM, "-o", "jsonpath={.spec.clusterIP}")
    # The pod network is served over TLS alone. The tunnel of the GKE page needs no CA.
    assert Outcome.of(lab, "jobs", "--coordinator", f"{address}:7450", *token, "--insecure").status == 1
    tunnel = ["port-forward", "-n", SYSTEM, f"service/{COORDINATOR}", f"{(port := free_port())}:7450"]
    lab.spawn("tunnel", need("kubectl"), *tunnel, env=cluster.env).wait_to_say("Forwarding")
    reach = ["--coordinator", f"127.0.0.1:{port}", *token]
    fetched = Outcome.of(lab, "fetch", status["captureId"], "--logdir", lab.folder / "logs", "--json", *reach)
    assert fetched.outcomes == ["captured", "captured"] and fetched.json["common_steps"], fetched
    xprof = XProf(lab, lab.folder / "logs")
    (run,) = xprof.runs()
    assert (run, xprof.hosts(run)) == (Path(status["path"]).name, ["train-0", "train-1"])
    assert any(event.get("name") == "load_batch" for event in xprof.trace_events(run))


def test_pods_are_captured_on_the_hosts_network_and_through_a_sidecar(team):
    start(team, "sidecar")
    start(team, "sidecar-on-host", **ON_HOST)

    assert capture(team, "on-host", "on-host")["phase"] == "Succeeded"
    for job in ["sidecar", "sidecar-on-host"]:
        wait_until_stepping(team, job, 1)
        assert capture(team, job, job)["phase"] == "Succeeded"
        assert capture_from_inside(team, job, "127.0.0.1", 9100) == [f"training/job/{job}", "succeeded"]
        end(team, job)


def test_run_finds_the_coordinator_and_its_ca_with_no_flag_and_no_cluster_dns(team):
    command = {
        "command": ["/usr/local/bin/sliceprof", "run", "--", sys.executable],
        "args": [str(JOBS / "plain_loop.py")],
    }
    main = command | {"image": IMAGE_NAME, "ports": [], "securityContext": {"runAsUser": 0}}
    start(team, "under-run", main, initContainers=[], dnsPolicy="Default")
    wait_until_stepping(team, "under-run", 1)

    # Only the agent of `run` can take stacks.
    assert capture(team, "stacks", "under-run", backend="stacks", duration=None)["outcomes"] == {
        "captured": 1
    }
    assert capture(team, "under-run", "under-run")["outcomes"] == {"captured": 1}
    end(team, "under-run")


def test_a_pod_that_is_deleted_mid_window_is_lost_and_the_status_says_so(team):
    start(team, "doomed", initContainers=[])
    wait_until_stepping(team, "doomed", 1)
    pod = pods_of(team, "doomed")[0]["metadata"]["name"]
    team.create("ProfileCapture", "upset", {"target": {"job": "doomed"}, "duration": "5m"})
    wait_for_window(team.status_when("upset", phase="Recording")["windowStart"])

    team.delete("pods", pod, grace=1)

    status = team.status_when("upset")
    assert status["outcomes"] == {"lost": 1} and "its pod has ended or is gone" in status["message"], status
    end(team, "doomed")


def test_an_upgrade_to_the_operators_tls_two_replicas_and_agents_that_serve_jobs_still_captures(training):
    team = training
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
    shared = add_volume(cluster, "shared", "ReadWriteMany")
    claim = {"accessModes": ["ReadWriteMany"], "resources": {"requests": {"storage": "1Gi"}}}
    named = {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": "shared"}}
    cluster.apply(named | {"spec": claim}, namespace=SYSTEM)

    coordinator = {"replicas": 2, "etcd": {"endpoints": [f"http://{cluster.env['LAB_NET']}.0.1:{etcd_port}"]}}
    coordinator |= {"persistence": {"existingClaim": "shared"}}
    values = {"logdir": "/var/lib/sliceprof/{namespace}", "tls": {"secretName": "tls"}}
    upgrade(cluster, **values, coordinator=coordinator, agent={"inJob": {"enabled": True}})

    assert ca_on_the_service(cluster) == authority.file.read_text()
    status = capture(team, "replicated", "train")
    session = shared / Path(status["path"]).relative_to("/var/lib/sliceprof")
    assert sorted(file.name for file in session.glob("*.pb")) == ["train-0.xplane.pb", "train-1.xplane.pb"], (
        status
    )

    # The agent of a node serves a caller only from a pod's own address.
    agent = f"sliceprof-agent.{SYSTEM}.svc"
    assert capture_from_inside(team, "train", agent, 9999) == ["training/job/train", "succeeded"]
    # kube-proxy gives a hostNetwork pod's call the address of the pod network's gateway.
    with pytest.raises(ApiError, match="is no pod of a workload"):
        capture_from_inside(team, "on-host", agent, 9100)
