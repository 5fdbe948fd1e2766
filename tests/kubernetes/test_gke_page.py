"""docs/gke.md as it is written, on two real kubelets, with pods shaped as `gcluster` and XPK make them."""

import json
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest
from harness import ROOT, Lab, Outcome, gcluster, need, wait_for, xpk
from harness.kubernetes import Kubernetes, Namespace
from kubelets import BASE, add_volume, prebuilt_image, show_logs, with_this_machines_python

TRAIN_IMAGE = "localhost/maxtext"
TAINTS = ["google.com/tpu", "cloud.google.com/gke-queued", "cloud.google.com/gke-spot"]
# On a TPU the runtime gives each process its rank and its peers.
LAUNCH = f"""
peers=llama-main-job-0-0.llama
until getent hosts $peers; do sleep 1; done
exec {sys.executable} {ROOT}/tests/lab/jobs/transformer.py --size 2 --rank $JOB_COMPLETION_INDEX \\
    --peers $peers:8482 --seconds 900 "$@"
"""
# The page's cloud programs. Only the commands' arguments come from the page.
STAND_INS = """
docker() {
  [[ $1 == build ]] || return 0
  if [[ $6 == - ]]; then mkdir from-stdin && cat >from-stdin/Dockerfile && context=(from-stdin); fi
  "$NODES" build "$5" "${context[@]}"
}
gcluster() {
  if [[ $2 == submit ]]; then printf '%s\\0' "$@" >gcluster-arguments
  else cat $LOGS/default_$3-main-job-0-0-*/*/*.log; fi
}
"""


class Page:
    def __init__(self, cluster):
        self.cluster, self.folder = cluster, cluster.lab.folder / "processes"
        (self.folder / "charts").symlink_to(ROOT / "charts")
        self.team, self.app = Namespace(cluster, "default", exists=True), cluster.lab.folder / "app"
        self.app.mkdir()
        (self.app / "launch.sh").write_text(LAUNCH)
        self.prelude = f"{STAND_INS}context=({shlex.join(map(str, prebuilt_image(cluster)))})\n"
        programs = [cluster.lab.binaries, Path(need("kubectl")).parent, cluster.env["PATH"]]
        self.env = cluster.env | {
            "PATH": ":".join(map(str, programs)),
            "NODES": str(ROOT / "tests/lab/cluster/nodes"),
        }
        self.env |= {"PROJECT": "lab", "CLUSTER": "lab", "LOCATION": "us-east5", "TPU_TYPE": "tpu7x-16"}
        self.env |= {"LOGDIR": "", "IMAGE": "localhost/sliceprof", "TRAIN_IMAGE": TRAIN_IMAGE}
        self.env["LOGS"] = f"{cluster.folder}/nodes/node-?/log/pods"
        self.env["TRAIN"] = f"bash {self.app}/launch.sh --control {self.app}/control.json"

    def run(self, step):
        section = (ROOT / "docs/gke.md").read_text().partition(f"\n## {step}. ")[2].partition("\n## ")[0]
        (commands,) = re.findall(r"```sh\n(.*?)```", section, re.DOTALL)
        script = f"set -e; trap 'kill $(jobs -p) 2>/dev/null || true' EXIT\n{self.prelude}{commands}"
        done = Outcome(self.cluster.lab.spawn(f"step-{step}", "bash", "-c", script, env=self.env), 300)
        assert done.status == 0, done
        return done.stdout

    def admit(self, jobset):
        """Does the part of Kueue, and of GKE's node pool."""
        pod = xpk.pod_spec(jobset)
        labels = [f"{key}={value}" for key, value in pod["nodeSelector"].items()]
        self.cluster.kubectl("label", "nodes", "--all", "--overwrite", *labels)
        pod["tolerations"] += [{"key": key, "operator": "Exists"} for key in TAINTS[1:]]
        with_this_machines_python(pod, self.app, ROOT / "tests/lab/jobs", ROOT / "examples")
        xpk.start(self.team, jobset)

    def start(self, name, tpu_type, command):
        flags = ["--docker-image", f"{TRAIN_IMAGE}:sliceprof", "--command", command]
        self.admit(xpk.workload(self.cluster, name, tpu_type, *flags))

    def train(self):
        """Step 2, and then the part of the cluster."""
        (self.app / "control.json").write_text("{}")
        self.run(2)
        self.admit(gcluster.render(*(self.folder / "gcluster-arguments").read_text().split("\0")[:-1]))

    def wait_until_training(self):
        wait_for(lambda: self.log("llama").split().count("ready") == 2, "the job to step", 240, every=0.2)

    def hang(self):
        (self.app / "control.json").write_text(json.dumps({"fault": "hang-lock", "fault_rank": 1}))

    def run_without_chart(self):
        """What steps 3 and 4 give."""
        self.train()
        self.wait_until_training()
        captured = self.run(4)
        self.hang()
        wait_for(
            lambda: "stacks are saved" in self.log("llama"), "the log to explain the hang", 150, every=0.5
        )
        log = self.run(3)
        self.end("llama")
        self.cluster.kubectl("delete", "jobset/llama", "service/llama")
        for folder in self.cluster.folder.glob("nodes/node-?/log/pods/default_llama-*"):
            shutil.rmtree(folder, ignore_errors=True)
        return log, captured

    def log(self, workload):
        logs = self.cluster.folder.glob(f"nodes/node-?/log/pods/default_{workload}-*/*/*.log")
        return "".join(log.read_text() for log in logs)

    def submit(self, name, workload, **spec):
        self.team.create("ProfileCapture", name, {"target": {"jobSet": workload}, "waitForJob": "3m"} | spec)
        return name

    def end(self, workload):
        """Frees the nodes' TPUs and ports for the next test."""
        self.cluster.kubectl("delete", "jobs,pods", "-l", f"{xpk.JOBSET}jobset-name={workload}")


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    with Lab(tmp_path_factory.mktemp("gke")) as lab, Kubernetes(lab, nodes=2) as cluster:
        xpk.prepare(cluster)
        for node in ["node-1", "node-2"]:
            cluster.call(
                "PATCH", f"/api/v1/nodes/{node}/status", {"status": {"capacity": {"google.com/tpu": "4"}}}
            )
        cluster.kubectl("taint", "node", "node-2", *(f"{key}=true:NoSchedule" for key in TAINTS))
        add_volume(cluster, "disk")
        (image := lab.folder / "train-image").mkdir()
        shutil.copy(need("bash"), image)
        (image / "Dockerfile").write_text(
            f"FROM {BASE}\nCOPY bash /bin/bash\n"
            "ENV PATH=/usr/local/bin:/usr/bin JAX_PLATFORMS=cpu SLICEPROF_STALL_AFTER=5s\n"
        )
        cluster.script("nodes", "build", f"{TRAIN_IMAGE}:latest", image)
        try:
            page = Page(cluster)
            page.run(1)
            page.without_chart = page.run_without_chart()
            page.run(6)
            yield page
        finally:
            show_logs(cluster)


def test_with_no_chart_the_log_explains_a_hang_and_any_pod_captures_all(page):
    log, captured = page.without_chart

    assert re.search(r"sliceprof: job launch hangs.*\(rank 1\) is in pause \(transformer\.py:\d+\)", log), log
    assert "launch is running" in captured and captured.count(" captured ") >= 2, captured
    assert len(list(page.folder.glob("pod-logs/plugins/profile/*/*.xplane.pb"))) == 2


def test_with_the_chart_a_session_has_every_process_and_a_hang_is_an_event(page, request):
    request.addfinalizer(lambda: page.end("llama"))
    page.train()

    assert "Succeeded" in page.run(7)
    assert page.team.status_when("first")["outcomes"] == {"captured": 2}
    page.wait_until_training()
    assert "running" in page.run(8)
    (session,) = page.folder.glob("logs/plugins/profile/*")
    names = [f"llama-main-job-0-{rank}-rank{rank}.xplane.pb" for rank in range(2)]
    assert sorted(file.name for file in session.glob("*.pb")) == names

    page.hang()
    wait_for(lambda: "Hang" in page.team.events("llama"), "the Event", 150, every=1)

    (event,) = [line for line in page.run(9).splitlines() if "Hang" in line]
    assert re.findall(r"rank \d \(.*?\)", event) == ["rank 1 (llama-main-job-0-1-rank1)"], event
    assert "pause (transformer.py:" in event
    stacks = page.team.status_when(page.submit("stacks", "llama", backend="stacks"))
    assert "llama-main-job-0-1-rank1 " in stacks["finding"]


def test_the_same_install_waits_for_and_captures_a_job_that_listens_on_a_queued_spot_node(page, request):
    request.addfinalizer(lambda: page.end("listens"))
    train = f"{sys.executable} {ROOT}/examples/train.py --port 9012 --seconds 300"
    page.start("listens", "v4-16", f"echo held; until [ -e {page.app}/listen ]; do sleep 0.1; done; {train}")
    wait_for(lambda: page.log("listens").split().count("held") == 2, "both pods to run", 120, every=0.2)
    page.team.status_when(page.submit("listens", "listens", duration="1s"), reason="Waiting")

    (page.app / "listen").touch()

    assert page.team.status_when("listens", seconds=240)["outcomes"] == {"captured": 2}
