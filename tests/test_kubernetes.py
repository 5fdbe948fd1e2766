"""The controller, discovery and tenancy against a real API server.

There is no kubelet: each test binds pods to nodes and says that they run. Job and StatefulSet pods come from
the real controllers. JobSet, LeaderWorkerSet and KubeRay pods are written here, with those projects' labels.
"""

import itertools
import json
import re
import shutil
from datetime import UTC, datetime
from pathlib import Path

import pytest
from harness import ROOT, Agent, Coordinator, Lab, StandIn, need, wait_for
from harness.kubernetes import CRDS, POD_SPEC, ApiError, Installation, Kubernetes, Namespace

JOBSET, LWS, BATCH = "jobset.sigs.k8s.io/", "leaderworkerset.sigs.k8s.io/", "batch.kubernetes.io/"
TPU_POD = {"spec": {"containers": [{"name": "main", "resources": {"limits": {"google.com/tpu": 4}}}]}}
CPU_POD = {"spec": POD_SPEC}
APP = {"selector": {"matchLabels": {"app": "train"}}}
SERIAL = itertools.count()


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    with Lab(tmp_path_factory.mktemp("kubernetes")) as lab, Kubernetes(lab) as cluster:
        installed = Installation(cluster, "--agent-grace", "20s")
        cluster.install_crds("JobSet", "LeaderWorkerSet")
        for node in ["node-1", "node-2"]:
            installed.agent(node, installed.node_token(node)).process.wait_to_say("attached")
        yield installed
        log = installed.coordinator.process.stderr
        print(log[-6000:])
        assert "panicked at" not in log and "forbidden" not in log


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
        length = {} if {"steps", "openEnded"} & set(spec) else {"duration": "100ms"}
        self.create("ProfileCapture", name, {"target": target} | length | spec)
        return name

    def capture(self, target=APP, **spec):
        return self.status_when(self.submit(target, **spec))

    def recorded(self):
        return {name: len(calls) for name, one in self.profilers.items() if (calls := one.calls("window"))}


@pytest.fixture
def team(installed, lab):
    return Tenant(installed, lab)


def ports_of(profiler):
    return sorted(int(address.split(":")[1]) for address in profiler.addresses)


def manifest(status):
    return json.loads((Path(status["path"]) / "manifest.json").read_text())


def roll(status):
    return [
        (target["name"], target.get("slice"), target["outcome"]) for target in manifest(status)["targets"]
    ]


def verdict(status):
    (held,) = [condition for condition in status["conditions"] if condition["status"] == "True"]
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


def test_the_charts_crds_are_what_the_binary_prints(sliceprof):
    assert sliceprof("crd").stdout == CRDS.read_text(), f"run `sliceprof crd > {CRDS.relative_to(ROOT)}`"


def test_an_indexed_job_is_captured_whole_and_the_status_says_where(team):
    team.create("Job", "train", indexed_job(3))
    team.schedule_pods(3)
    name = team.submit({"job": "train"}, duration="300ms")
    status = team.status_when(name)

    assert verdict(status) == ("Complete", "Succeeded")
    assert roll(status) == [(f"train-{index}", None, "captured") for index in range(3)]
    assert (status["captured"], status["expected"], status["phase"]) == (3, 3, "Succeeded")
    assert (status["startSkewUs"], status["finding"]) == (
        manifest(status)["start_skew_us"],
        manifest(status)["finding"],
    )
    assert f"/logs/{team.name}/plugins/profile/" in status["path"]
    assert status["finding"] in team.cluster.kubectl("get", "pcap", "-n", team.name)
    wait_for(lambda: {"Accepted", "Succeeded"} <= set(team.events(name)), "the events")


def test_a_pending_pod_is_missing_and_min_hosts_decides_the_condition(team):
    team.create(
        "StatefulSet",
        "train",
        APP
        | {
            "replicas": 3,
            "ordinals": {"start": 9},
            "podManagementPolicy": "Parallel",
            "template": CPU_POD | {"metadata": {"labels": {"app": "train"}}},
        },
    )
    assert team.schedule_pods(3, but=[0])[0] == "train-10"
    status = team.capture({"statefulSet": "train"})

    assert verdict(status) == ("Failed", "Partial")
    assert roll(status) == [
        ("train-9", None, "captured"),
        ("train-10", None, "missing"),
        ("train-11", None, "captured"),
    ]
    assert "pod train-10 is Pending" in status["message"]
    assert verdict(team.capture({"statefulSet": "train"}, minHosts="60%"))[0] == "Complete"


def test_a_multislice_job_set_leaves_out_helpers_terminating_pods_and_older_attempts(team):
    roles = [role("driver", 1, 1, CPU_POD), role("slice-job", 2, 2)]
    team.create("JobSet", "llama", {"replicatedJobs": roles}, status={"restarts": 1})
    team.pod("driver", in_job_set("driver", 0, 0, attempt=1))
    for job, index in [(0, 0), (0, 1), (1, 0)]:
        team.pod(
            f"new-{job}-{index}", in_job_set("slice-job", job, index, attempt=1), node=f"node-{index + 1}"
        )
    team.pod("old", in_job_set("slice-job", 1, 1, attempt=0))
    team.pod("leaving", in_job_set("slice-job", 0, 1, attempt=1))
    team.delete("pods", "leaving", grace=600)

    assert roll(team.capture({"jobSet": "llama"})) == [
        ("llama-slice-job-0-0", 0, "captured"),
        ("llama-slice-job-0-1", 0, "captured"),
        ("llama-slice-job-1-0", 1, "captured"),
        ("llama-slice-job-1-1", 1, "missing"),
    ]
    assert verdict(team.capture({"jobSet": "llama"}, hosts="first-per-slice"))[0] == "Complete"
    assert team.recorded() == {"new-0-0": 2, "new-0-1": 1, "new-1-0": 2}


def test_a_pathways_job_set_has_one_target_its_head(team):
    team.create(
        "JobSet", "llama", {"replicatedJobs": [role("worker", 2, 4), role("pathways-head", 1, 1, CPU_POD)]}
    )
    team.pod("head", in_job_set("pathways-head", 0, 0))
    team.pod("worker", in_job_set("worker", 0, 0))
    assert roll(team.capture({"jobSet": "llama"})) == [("llama-pathways-head-0-0", 0, "captured")]


def test_a_leader_worker_set_leaves_out_a_leader_without_accelerators(team):
    group = {
        "size": 5,
        "leaderTemplate": CPU_POD,
        "workerTemplate": TPU_POD,
        "subGroupPolicy": {"subGroupSize": 2},
    }
    team.create("LeaderWorkerSet", "serve", {"replicas": 2, "leaderWorkerTemplate": group})
    for group, worker in [(0, 0), (0, 1), (0, 3), (1, 1)]:
        labels = {"name": "serve", "group-index": group, "worker-index": worker}
        team.pod(f"pod-{group}-{worker}", {LWS + key: str(value) for key, value in labels.items()})
    assert roll(team.capture({"leaderWorkerSet": "serve"}, hosts="0-4")) == [
        ("serve-0-1", 0, "captured"),
        ("serve-0-2", 0, "missing"),
        ("serve-0-3", 1, "captured"),
        ("serve-0-4", 1, "missing"),
        ("serve-1-1", 2, "captured"),
    ]


def test_a_ray_cluster_is_found_once_its_crd_is_installed(team):
    assert verdict(team.capture({"rayCluster": "ray"})) == ("Failed", "JobNotFound")
    team.cluster.install_crds("RayCluster")
    groups = [{"groupName": "cpu", "replicas": 5, "template": CPU_POD}]
    groups += [{"groupName": "tpu", "replicas": 2, "numOfHosts": 2, "template": TPU_POD}]
    team.create("RayCluster", "ray", {"workerGroupSpecs": groups})
    worker = {"ray.io/cluster": "ray", "ray.io/node-type": "worker", "ray.io/group": "tpu"}
    team.pod("head", worker | {"ray.io/node-type": "head"})
    for host in "01":
        team.pod(
            f"numbered-{host}",
            worker | {"ray.io/worker-group-replica-index": "0", "ray.io/replica-host-index": host},
        )
    team.pod("by-webhook", worker | {"replicaIndex": "tpu-1"})
    assert roll(team.capture({"rayCluster": "ray"})) == [
        ("ray-tpu-0-0", 0, "captured"),
        ("ray-tpu-0-1", 0, "captured"),
        ("by-webhook", 1, "captured"),
        ("ray-tpu-1-1", 1, "missing"),
    ]


def test_a_pod_may_have_several_ports_by_annotation_name_or_request(team, lab):
    annotated = ports_of(team.pod("w-9", processes=2))
    named, unnamed = ports_of(StandIn(lab, "--count", 2))
    ports = [{"name": "profiler", "containerPort": named}, {"name": "web", "containerPort": unnamed}]
    spec = {"nodeName": "node-2", "containers": [POD_SPEC["containers"][0] | {"ports": ports}]}
    team.create("Pod", "w-10", spec, labels={"app": "train"})
    team.running("w-10")

    def dialled(**spec):
        return [
            (one["name"], int(one["address"].split(":")[1]))
            for one in manifest(team.capture(**spec))["targets"]
        ]

    assert dialled() == [*[(f"w-9-{port}", port) for port in annotated], ("w-10", named)]
    assert dialled(ports=[unnamed], hosts="1") == [("w-10", unnamed)]


def test_an_opted_out_pod_and_an_undeclared_host_port_are_never_touched(team):
    team.pod("willing")
    opted_out = team.pod("opted-out", annotations={"sliceprof.dev/profile": "false"})
    neighbour = team.pod("on-host", spec={"hostNetwork": True})
    status = team.capture()

    messages = {failure["name"]: failure["message"] for failure in status["failures"]}
    assert "sliceprof.dev/profile" in messages["opted-out"] and "containerPort" in messages["on-host"]
    assert (status["captured"], opted_out.calls(), neighbour.calls()) == (1, [], [])


@pytest.mark.parametrize(
    ("spec", "reason", "words"),
    [
        ({"target": {"jobSet": "typo"}}, "JobNotFound", ["JobSet typo", "kubectl get jobsets"]),
        (
            {"target": {"selector": {"matchLabels": {"app": "typo"}}}},
            "JobNotFound",
            ["app=typo", "--show-labels"],
        ),
        ({"target": {"selector": {"matchLabels": {"a b": "c"}}}}, "InvalidSpec", ["unable to parse"]),
        ({}, "NothingCaptured", ["node node-7", "tolerates"]),
        ({"logdir": "/elsewhere"}, "LogdirForbidden", ["/elsewhere", "choose one under"]),
        ({"hosts": "5"}, "InvalidSpec", ["no rank 5"]),
        ({"tracer": {"advanced": {"key": [1.5]}}}, "InvalidSpec", ["kubectl explain"]),
        ({"target": {"job": "late"}, "waitForJob": "1s"}, "JobNotFound", ["Job late"]),
        ({"stop": True}, "Cancelled", ["before it started"]),
    ],
)
def test_bad_input_ends_with_the_name_at_fault_and_the_remedy(team, spec, reason, words):
    profiler = team.pod("lonely", node="node-7")
    status = team.capture(**spec)
    assert verdict(status) == ("Failed", reason)
    assert [word for word in words if word not in status["message"]] == [], status["message"]
    assert profiler.calls() == []


def test_admission_refuses_a_senseless_request_and_any_change_to_one(team):
    for spec, words in [
        ({"target": {}}, "exactly one"),
        ({"target": {"job": "a", "jobSet": "b"}}, "exactly one"),
        ({"target": {"job": "other/job/a"}}, "spec.target.job"),
        ({"target": {"selector": {}}}, "empty selector"),
        ({"duration": "0s"}, "from 1ms to 24h"),
        ({"duration": "25h"}, "from 1ms to 24h"),
        ({"duration": "2"}, "spec.duration"),
        ({"duration": "2s", "steps": 2}, "not both"),
        ({"maxStepTime": "2s"}, "needs steps"),
        ({"minHosts": 0}, "minHosts"),
        ({"minHosts": "101%"}, "minHosts"),
        ({"hosts": "some"}, "spec.hosts"),
        ({"backend": "perf"}, "spec.backend"),
    ]:
        with pytest.raises(ApiError, match=words):
            team.submit(**spec)

    name = team.submit(tracer={"advanced": {"mode": "a"}}, minHosts=1, stop=True)
    for change in [
        {"duration": "3s"},
        {"logdir": "/x"},
        {"duration": None},
        {"tracer": {"advanced": {"mode": "b"}}},
        {"target": {"selector": {"matchLabels": {"app": "other"}}}},
        {"stop": False},
    ]:
        with pytest.raises(ApiError, match="cannot be"):
            team.patch("profilecaptures", name, spec=change)
    team.patch("profilecaptures", name, spec={"ttlSecondsAfterFinished": 100})


def test_every_field_of_the_grpc_spec_is_in_the_crd_and_reaches_the_engine(installed, team):
    team.pod("w")
    tracer = {"hostLevel": 1, "deviceLevel": 0, "pythonLevel": 1, "hloProtos": False, "datasetOps": False}
    spec = {"minHosts": "50%", "hosts": "first", "ports": ports_of(team.profilers["w"]), "waitForJob": "5s"}
    spec |= {"attempts": 2, "exportTimeout": "9s", "steps": 2, "maxStepTime": "3s"}
    spec |= {"logdir": str(installed.cluster.lab.folder / "logs" / team.name / "mine")}
    status = team.capture(**spec, tracer=tracer | {"advanced": {"text": "a", "flag": True, "number": 3}})
    assert status["commonStepCount"] >= 2, status

    token = team.researcher().read_text()
    grpcurl = [need("grpcurl"), "-plaintext", "-H", f"authorization: Bearer {token}"]
    ask = ["-d", json.dumps({"id": status["captureId"]}), installed.coordinator.address]
    got = json.loads(team.cluster.run(*grpcurl, *ask, "sliceprof.v1.Coordinator/GetCapture"))["spec"]
    advanced = {"text": {"stringValue": "a"}, "flag": {"boolValue": True}, "number": {"intValue": "3"}}
    assert (spec | {"tracer": tracer | {"advanced": advanced}}).items() <= got.items()

    proto = (
        (ROOT / "proto/sliceprof/v1/capture.proto")
        .read_text()
        .split("message CaptureSpec")[1]
        .split("\n}")[0]
    )
    fields = {field.replace("_", "") for field in re.findall(r"(\w+) = \d+;", proto)} - {"job"}
    explained = team.cluster.kubectl("explain", "profilecaptures.spec").lower()
    assert [field for field in fields if f"\n  {field}\t" not in explained] == []


def test_a_capture_waits_for_its_job_and_says_what_for(team):
    name = team.submit({"job": "train"}, waitForJob="2m")
    assert "no Job train" in team.status_when(name, reason="Waiting")["message"]
    team.create("Job", "train", indexed_job(2))
    team.schedule_pods(2)
    assert verdict(team.status_when(name)) == ("Complete", "Succeeded")


def test_an_open_ended_capture_is_stopped_by_a_patch_and_a_second_is_refused(team):
    profiler = team.pod("w")
    name = team.submit(openEnded=True)
    profiler.wait_until_armed()
    assert verdict(team.capture(openEnded=True)) == ("Failed", "JobBusy")
    team.patch("profilecaptures", name, spec={"stop": True})
    team.cluster.kubectl("wait", "--for=condition=Complete", "--timeout=60s", "-n", team.name, f"pcap/{name}")
    assert team.status_when(name)["windowDurationMs"] < 120_000


def test_deleting_a_running_capture_cancels_it_and_frees_the_profiler(team):
    profiler = team.pod("w")
    name = team.submit(duration="10m")
    profiler.wait_until_armed()
    team.delete("profilecaptures", name)
    assert verdict(team.capture())[0] == "Complete"


def test_a_ttl_deletes_the_object_and_leaves_its_traces(team):
    team.pod("w")
    name = team.submit()
    status = team.status_when(name)
    team.patch("profilecaptures", name, spec={"ttlSecondsAfterFinished": 1})
    team.submit(ttlSecondsAfterFinished=0)
    wait_for(lambda: not team.items("profilecaptures"), "both to be deleted")
    assert (Path(status["path"]) / "w.xplane.pb").exists() and team.recorded() == {"w": 2}


def test_a_job_that_restarts_mid_window_is_not_mixed_with_its_new_attempt(team):
    team.create("JobSet", "llama", {"replicatedJobs": [role("slice-job", 1, 3)]})
    profilers = [team.pod(f"old-{index}", in_job_set("slice-job", 0, index)) for index in range(3)]
    name = team.submit({"jobSet": "llama"}, openEnded=True)
    for profiler in profilers:
        profiler.wait_until_armed()
    team.delete("pods", "old-1")
    team.pod("new-1", in_job_set("slice-job", 0, 1))
    preempted = {"type": "DisruptionTarget", "status": "True", "reason": "PreemptionByScheduler"}
    team.set_pod_status(
        "old-2", conditions=[preempted | {"lastTransitionTime": datetime.now(UTC).isoformat()}]
    )
    team.delete("pods", "old-2", grace=600)
    for profiler in profilers[1:]:
        profiler.process.kill()
    team.patch("profilecaptures", name, spec={"stop": True})
    status = team.status_when(name)

    assert (verdict(status), status["outcomes"]) == (("Failed", "Partial"), {"captured": 1, "lost": 2})
    assert "replaced by new-1" in status["message"]
    assert "old-2 is terminating (PreemptionByScheduler)" in status["failures"][1]["message"]
    assert team.profilers["new-1"].calls() == []


def test_the_status_of_2304_hosts_is_under_16_kib(team):
    team.create("JobSet", "llama", {"replicatedJobs": [role("slice-job", 9, 256)]})
    team.pod("only", in_job_set("slice-job", 8, 255))
    status = team.capture({"jobSet": "llama"})
    assert status["outcomes"] == {"captured": 1, "missing": 2303}
    assert len(json.dumps(status)) < 16 * 1024 and len(manifest(status)["targets"]) == 2304


def test_a_namespace_reaches_neither_the_pods_nor_the_logdir_of_another(installed, team, lab):
    other = Tenant(installed, lab)
    victim = other.pod("victim")
    assert verdict(team.capture()) == ("Failed", "JobNotFound")
    team.pod("own")
    logs = installed.cluster.lab.folder / "logs"
    for logdir in [logs / other.name, logs / team.name / ".." / other.name]:
        assert team.capture(logdir=str(logdir))["reason"] in ("LogdirForbidden", "InvalidSpec")

    def capture(namespace, token):
        return installed.coordinator.capture(
            "--token-file", token, job=f"{namespace.name}/selector/app=train"
        )

    for audience in ["sliceprof", None]:
        token = team.researcher(audience)
        assert capture(team, token).outcomes == ["captured"]
        refused = capture(other, token)
        assert refused.status == 2 and f"in namespace {other.name}" in refused.stderr
    assert victim.calls() == [] and not (logs / other.name).exists()

    theirs = other.capture()["captureId"]
    assert installed.coordinator.run("show", theirs, "--token-file", token).status == 2
    for audience in ["sliceprof-agent", "another-service"]:
        assert "not that of a caller" in capture(team, team.token("default", audience, "own")).stderr


def test_an_agent_speaks_for_its_own_node_or_pod_only(installed, team):
    team.pod("w", node="node-3")
    own, tenants = installed.node_token("node-3"), team.token("default", "sliceprof-agent", "w")
    for name, token, flags, words in [
        ("node-4", own, [], "its token is that of agent node-3"),
        ("node-3", own, ["--target", "job=train,rank=0,size=1,addr=127.0.0.1:1"], "serves pods only"),
        ("node-3", tenants, [], f"its token is that of agent {team.name}_w"),
        ("node-3", installed.system.token("sliceprof-agent", "sliceprof-agent"), [], "not bound to a pod"),
        (
            "node-3",
            installed.system.token("sliceprof-agent", None, "agent-node-3"),
            [],
            "not that of an agent",
        ),
    ]:
        agent = installed.agent(name, token, *flags).process
        assert agent.wait() != 0 and words in agent.stderr, agent.stderr


def schedule(team, name, **spec):
    capture = {"target": APP, "duration": "100ms"}
    team.create("ProfileSchedule", name, {"capture": capture, "every": "1s", "minGap": "0s"} | spec)


def test_a_schedule_runs_its_count_and_can_be_suspended(team):
    team.pod("w")
    schedule(team, "twice", count=2, suspend=True)
    assert team.status_when("twice", "profileschedules", phase="Suspended")["started"] == 0
    team.patch("profileschedules", "twice", spec={"suspend": False})
    status = team.status_when("twice", "profileschedules")

    assert (verdict(status), team.recorded()) == (("Complete", "Finished"), {"w": 2})
    runs = [run for run in status["runs"] if run["phase"] != "Skipped"]
    assert [manifest(run)["trigger"] for run in runs] == [f"schedule {status['scheduleId']}"] * 2


def test_a_senseless_schedule_is_refused_with_its_cause(team):
    team.pod("w")
    for spec in [{"everySteps": 5}, {"every": None}]:
        with pytest.raises(ApiError, match="exactly one of every"):
            schedule(team, "refused", **spec)
    with pytest.raises(ApiError, match="not both"):
        schedule(team, "refused", capture={"target": APP, "duration": "1s", "steps": 1})
    schedule(team, "by-steps", every=None, everySteps=5)
    assert verdict(team.status_when("by-steps", "profileschedules")) == ("Failed", "NoStepReports")
    with pytest.raises(ApiError, match="cannot be changed"):
        team.patch("profileschedules", "by-steps", spec={"everySteps": 6})


def test_a_restart_records_nothing_twice_and_ends_what_was_deleted_meanwhile(installed, team):
    coordinator, token = installed.coordinator, team.researcher()
    kept, dropped = team.pod("kept"), team.pod("dropped", {"app": "other"})
    name = team.submit(openEnded=True)
    deleted = team.submit({"selector": {"matchLabels": {"app": "other"}}}, duration="10m")
    for one in ["now", "meanwhile"]:
        schedule(team, one, every="1h")
        team.status_when(one, "profileschedules", phase="Active")
    cancelled = team.status_when(deleted, phase="Recording")["captureId"]
    for profiler in [kept, dropped]:
        profiler.wait_until_armed()

    def schedules():
        return coordinator.run("schedule", "list", "--json", "--token-file", token).lines

    team.delete("profileschedules", "now")
    wait_for(lambda: len(schedules()) == 1, "the first schedule to end")
    coordinator.process.kill()
    team.delete("profilecaptures", deleted)
    team.delete("profileschedules", "meanwhile")
    coordinator.process.start()
    coordinator.process.wait_to_say("ready")
    assert coordinator.run("wait", cancelled, "--json", "--token-file", token).json["state"] == "cancelled"
    wait_for(lambda: not schedules(), "the second schedule to end")
    team.patch("profilecaptures", name, spec={"stop": True})

    assert verdict(team.status_when(name)) == ("Complete", "Succeeded")
    assert team.recorded() == {"kept": 1, "dropped": 1}


def test_a_coordinator_that_lost_its_state_records_nothing_again(installed, team):
    coordinator, profiler = installed.coordinator, team.pod("w")
    finished = team.status_when(done := team.submit())
    running = team.submit(duration="10m")
    team.status_when(running, phase="Recording")
    wait_for(lambda: len(profiler.calls("window")) == 2, "the second window")
    coordinator.process.kill()
    shutil.rmtree(coordinator.state_dir)
    coordinator.process.start()

    assert verdict(team.status_when(running)) == ("Failed", "StateLost")
    assert (team.status_when(done), team.recorded()) == (finished, {"w": 2})


def test_a_coordinator_keeps_to_its_namespaces_and_dials_the_host_ports_allowed(installed, team, lab):
    (port,) = ports_of(team.pod("w", spec={"hostNetwork": True}, node="node-5"))
    flags = ["--kubernetes", "--kubernetes-namespace", team.name, "--kubernetes-host-port", port]
    coordinator = Coordinator(lab, *flags, env=installed.env)
    Agent(coordinator, "node-5", "--kubernetes").process.wait_to_say("attached")
    assert coordinator.capture(job=f"{team.name}/selector/app=train").outcomes == ["captured"]
    assert "does not serve namespace default" in coordinator.capture(job="default/job/train").stderr


def test_the_api_server_accepts_every_example_and_every_option_of_the_chart(team):
    cluster, dry_run = team.cluster, ["apply", "--dry-run=server", "--validate=strict", "-f"]
    cluster.kubectl(*dry_run, ROOT / "examples/kubernetes")
    values = {"logdir": "gs://b/{namespace}", "logdirRoots": ["a=s3://c"], "namespaces": [team.name]}
    values |= {
        "hostNetworkPorts": [9999],
        "tls": {"secretName": "tls"},
        "agent": {"inJob": {"enabled": True}},
    }
    values |= {"networkPolicy": {"enabled": True, "callers": [{"namespaceSelector": {}}]}}
    values |= {"coordinator": {"persistence": {"enabled": True}, "extraEnv": [{"name": "A", "value": "b"}]}}
    assert "persistentvolumeclaim/" in cluster.kubectl(
        *dry_run, "-", stdin=cluster.helm("template", values=values)
    )
    assert "kind: ServiceMonitor" in cluster.helm("template", values={"serviceMonitor": {"enabled": True}})
    for values, words in [({"coordinator": {"replicas": 2}}, "etcd.endpoints"), ({"logDir": "/x"}, "logDir")]:
        with pytest.raises(ApiError, match=words):
            cluster.helm("template", values=values)
