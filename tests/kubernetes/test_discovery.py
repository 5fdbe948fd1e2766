"""Which pods are profiled, and which never are."""

from harness import Agent, Coordinator, StandIn, wait_for
from harness.kubernetes import POD_SPEC
from tenant import (
    APP,
    CPU_POD,
    LWS,
    TPU_POD,
    Tenant,
    condition,
    in_job_set,
    indexed_job,
    manifest,
    outcomes,
    ports_of,
    role,
)


def test_an_indexed_job_is_captured_whole_and_the_status_says_where(team):
    team.create("Job", "train", indexed_job(3))
    team.schedule_pods(3)
    name = team.submit({"job": "train"}, duration="300ms")
    status = team.status_when(name)

    assert condition(status) == ("Complete", "Succeeded")
    assert outcomes(status) == [(f"train-{index}", None, "captured") for index in range(3)]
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

    assert condition(status) == ("Failed", "Partial")
    assert outcomes(status) == [
        ("train-9", None, "captured"),
        ("train-10", None, "missing"),
        ("train-11", None, "captured"),
    ]
    assert "pod train-10 is Pending" in status["message"]
    assert condition(team.capture({"statefulSet": "train"}, minHosts="60%"))[0] == "Complete"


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

    assert outcomes(team.capture({"jobSet": "llama"})) == [
        ("llama-slice-job-0-0", 0, "captured"),
        ("llama-slice-job-0-1", 0, "captured"),
        ("llama-slice-job-1-0", 1, "captured"),
        ("llama-slice-job-1-1", 1, "missing"),
    ]
    assert condition(team.capture({"jobSet": "llama"}, hosts="first-per-slice"))[0] == "Complete"
    assert team.recorded() == {"new-0-0": 2, "new-0-1": 1, "new-1-0": 2}


def test_a_pathways_job_set_has_one_target_its_head(team):
    team.create(
        "JobSet", "llama", {"replicatedJobs": [role("worker", 2, 4), role("pathways-head", 1, 1, CPU_POD)]}
    )
    team.pod("head", in_job_set("pathways-head", 0, 0))
    team.pod("worker", in_job_set("worker", 0, 0))
    assert outcomes(team.capture({"jobSet": "llama"})) == [("llama-pathways-head-0-0", 0, "captured")]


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
    assert outcomes(team.capture({"leaderWorkerSet": "serve"}, hosts="0-4")) == [
        ("serve-0-1", 0, "captured"),
        ("serve-0-2", 0, "missing"),
        ("serve-0-3", 1, "captured"),
        ("serve-0-4", 1, "missing"),
        ("serve-1-1", 2, "captured"),
    ]


def test_a_ray_cluster_is_found_once_its_crd_is_installed(team):
    team.cluster.kubectl("delete", "crd", "rayclusters.ray.io", "--ignore-not-found")
    assert condition(team.capture({"rayCluster": "ray"})) == ("Failed", "JobNotFound")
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
    assert outcomes(team.capture({"rayCluster": "ray"})) == [
        ("ray-tpu-0-0", 0, "captured"),
        ("ray-tpu-0-1", 0, "captured"),
        ("by-webhook", 1, "captured"),
        ("ray-tpu-1-1", 1, "missing"),
    ]


def test_a_ray_slice_that_lacks_a_pod_does_not_take_one_from_the_next_slice(team):
    team.cluster.install_crds("RayCluster")
    groups = [{"groupName": "tpu", "replicas": 2, "numOfHosts": 2, "template": TPU_POD}]
    team.create("RayCluster", "ray", {"workerGroupSpecs": groups})
    worker = {"ray.io/cluster": "ray", "ray.io/node-type": "worker", "ray.io/group": "tpu"}
    for name, replica in [("a", 0), ("b", 1), ("c", 1)]:
        team.pod(name, worker | {"replicaIndex": f"tpu-{replica}"})
    assert outcomes(team.capture({"rayCluster": "ray"})) == [
        ("a", 0, "captured"),
        ("ray-tpu-0-1", 0, "missing"),
        ("b", 1, "captured"),
        ("c", 1, "captured"),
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


def test_a_namespace_reaches_neither_the_pods_nor_the_logdir_of_another(installed, team, lab):
    other = Tenant(installed, lab)
    victim = other.pod("victim")
    assert condition(team.capture()) == ("Failed", "JobNotFound")
    team.pod("own")
    logs = installed.cluster.lab.folder / "logs"
    for logdir in [logs / other.name, logs / team.name / ".." / other.name]:
        assert team.capture(logdir=str(logdir))["reason"] == "LogdirForbidden"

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


def test_a_coordinator_keeps_to_its_namespaces_and_dials_the_host_ports_allowed(installed, team, lab):
    (port,) = ports_of(team.pod("w", spec={"hostNetwork": True}, node="node-5"))
    flags = ["--kubernetes", "--kubernetes-namespace", team.name, "--kubernetes-host-port", port]
    coordinator = Coordinator(lab, *flags, env=installed.env)
    Agent(coordinator, "node-5", "--kubernetes").process.wait_to_say("attached")
    assert coordinator.capture(job=f"{team.name}/selector/app=train").outcomes == ["captured"]
    assert "does not serve namespace default" in coordinator.capture(job="default/job/train").stderr


def test_another_attempt_does_not_dial_the_address_of_a_pod_that_has_gone(team, lab):
    team.create("JobSet", "llama", {"replicatedJobs": [role("slice-job", 1, 1)]})
    profiler = StandIn(lab, "--fault", "empty-once")
    ports = {"sliceprof.dev/ports": str(*ports_of(profiler))}
    team.pod("w", in_job_set("slice-job", 0, 0), annotations=ports)
    name = team.submit({"jobSet": "llama"}, duration="5s", attempts=2)
    profiler.wait_until_armed()
    team.delete("pods", "w")

    assert (team.status_when(name)["outcomes"], len(profiler.calls("window"))) == ({"missing": 1}, 1)
