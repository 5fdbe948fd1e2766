"""Workloads as XPK renders them, on a real API server. Stand-ins play their profilers."""

import signal

import pytest
from harness import Agent, Coordinator, StandIn, wait_for, xpk
from harness.product import target
from tenant import condition, outcomes, ports_of


@pytest.fixture(scope="module")
def rendered(installed):
    xpk.prepare(installed.cluster)
    return lambda *arguments, **options: xpk.workload(installed.cluster, "llama", *arguments, **options)


def serving(installed, team, *flags):
    """A coordinator of the team's own, with a caller's token."""
    access = ["--access-file", installed.cluster.lab.folder / "nobody.toml"]
    served = ["--kubernetes", "--kubernetes-namespace", team.name]
    served += ["--kubernetes-agent-account", "sliceprof/sliceprof-agent"]
    return Coordinator(team.lab, *served, *access, *flags, env=installed.env), team.researcher()


def test_a_suspended_workload_says_so_in_kueues_words_and_is_waited_for_only_if_asked(team, rendered):
    jobset = rendered("v4-16")
    team.create("JobSet", "llama", jobset["spec"] | {"suspend": True}, labels=jobset["metadata"]["labels"])

    refused = team.capture({"jobSet": "llama"})
    waiting = team.submit({"jobSet": "llama"}, waitForJob="1h")

    assert condition(refused) == ("Failed", "JobNotReady")
    for words in [
        "is suspended",
        "Kueue has not admitted it from LocalQueue multislice-queue",
        "get workloads",
    ]:
        assert words in refused["message"]
    wait_for(lambda: "is suspended" in str(team.get("profilecaptures", waiting).get("status")), "the cause")
    team.delete("profilecaptures", waiting)


@pytest.mark.parametrize("state", ["Completed", "Failed"])
def test_a_finished_workload_is_not_waited_for(team, rendered, state):
    team.create("JobSet", "llama", rendered("v4-16")["spec"], status={"terminalState": state})

    status = team.capture({"jobSet": "llama"}, waitForJob="1h")

    assert condition(status) == ("Failed", "JobNotFound") and f"has finished ({state})" in status["message"]


def test_a_mistyped_workload_is_named_as_kubectl_names_it(team):
    words = 'jobsets.jobset.x-k8s.io "lama" not found'
    waiting = team.submit({"jobSet": "lama"}, waitForJob="1h")

    assert words in team.capture({"jobSet": "lama"})["message"]
    wait_for(lambda: words in str(team.get("profilecaptures", waiting).get("status")), "the cause")
    team.delete("profilecaptures", waiting)


def test_a_port_that_is_not_allowed_fails_at_once_and_names_the_charts_value(team, rendered):
    xpk.start(team, rendered("v4-16"))
    wait_for(lambda: len(team.items("pods")) == 2, "the pods, which stay Pending")

    status = team.capture({"jobSet": "llama"}, waitForJob="1h")

    assert status["outcomes"] == {"missing": 2} and "hostNetworkPorts" in status["message"]


def test_the_head_is_the_one_target_of_a_pathways_workload(team, rendered):
    xpk.start(team, rendered("v4-16", verb="create-pathways"))

    status = team.capture({"jobSet": "llama"})

    assert [failure["name"] for failure in status["failures"]] == ["llama-pathways-head-0-0"]


def test_two_containers_on_one_port_are_never_a_clean_success(installed, team, rendered, lab):
    xpk.start(team, rendered("tpu7x-8", "--use-parallel-containers"))
    (pod,) = team.schedule_pods(1)
    (first,), (second,) = ports_of(team.profilers[pod]), ports_of(StandIn(lab))
    coordinator, token = serving(installed, team, "--kubernetes-host-port", f"{first},{second}")
    Agent(coordinator, "node-1", "--kubernetes", "--token-file", installed.tokens["node-1"])

    def capture(ports):
        flags = ["--token-file", token, "--wait-for-job", "1h", "--ports", ports]
        return coordinator.capture(*flags, job=f"{team.name}/jobset/llama")

    half, whole = capture(first), capture(f"{first},{second}")

    assert (half.status, half.outcomes) == (3, ["captured", "missing"]), half
    assert "2 containers with accelerators and 1 profiler port" in half.json["targets"][1]["message"]
    assert (whole.status, whole.outcomes) == (0, ["captured", "captured"]), whole


def test_wait_for_job_waits_for_the_profiler_of_a_pod_that_is_ready(team):
    profiler = team.pod("w")
    profiler.process.signal(signal.SIGSTOP)
    name = team.submit(waitForJob="1h")
    wait_for(lambda: "waiting for w" in str(team.get("profilecaptures", name).get("status")), "the wait")

    profiler.process.signal(signal.SIGCONT)

    assert outcomes(team.status_when(name)) == [("w", None, "captured")]


def under_run(coordinator, team, pod, address, claims=None, rank=0, size=2, job="elsewhere/jobset/theirs"):
    """An agent as `run` names it, with the token that every pod has. It says that its job is another's."""
    declared = target(rank, size, address, job=job) + ",name=another-pod"
    token = team.token("default", None, pod)
    return Agent(
        coordinator, f"{team.name}_{claims or pod}_{rank}", "--token-file", token, "--target", declared
    )


def test_a_pods_token_speaks_for_that_pod_only(installed, team, rendered, lab):
    xpk.start(team, rendered("v4-16"))
    first, second = team.schedule_pods(2)
    coordinator, token = serving(installed, team, "--kubernetes-pod-tokens")
    job, address = f"{team.name}/jobset/llama", StandIn(lab).address

    impostors = [
        under_run(coordinator, team, first, address, claims=second).process,
        Agent(
            coordinator, "node-1", "--kubernetes", "--token-file", team.token("default", None, first)
        ).process,
    ]
    for impostor in impostors:
        assert impostor.wait() != 0 and "not that of an agent" in impostor.stderr, impostor.stderr
    under_run(coordinator, team, first, address).process.wait_to_say("attached")
    result = coordinator.capture("--token-file", token, job=job)

    assert [one["name"] for one in coordinator.run("jobs", "--json", "--token-file", token).lines] == [job]
    assert result.outcomes == ["captured", "missing"], result
    assert result.json["targets"][0]["name"] == "llama-slice-job-0-0-rank0"
    assert second in result.json["targets"][1]["message"]


def test_a_group_of_a_leader_worker_set_may_be_a_job_of_its_own_but_not_another_groups(installed, team, lab):
    coordinator, token = serving(installed, team, "--kubernetes-pod-tokens")
    for group in (0, 1):
        labels = {"name": "serve", "group-index": str(group), "worker-index": "0"}
        team.pod(
            f"serve-{group}", {f"leaderworkerset.sigs.k8s.io/{key}": text for key, text in labels.items()}
        )
        claim = f"{team.name}/statefulset/serve-1"
        agent = under_run(coordinator, team, f"serve-{group}", StandIn(lab).address, size=1, job=claim)
        agent.process.wait_to_say("attached")

    jobs = [one["name"] for one in coordinator.run("jobs", "--json", "--token-file", token).lines]

    assert jobs == [f"{team.name}/leaderworkerset/serve", claim]


def test_ranks_that_do_not_cover_the_workload_are_no_clean_success(installed, team, rendered, lab):
    xpk.start(team, rendered("v4-16"))
    first, second = team.schedule_pods(2)
    coordinator, token = serving(installed, team, "--kubernetes-pod-tokens")
    under_run(coordinator, team, first, StandIn(lab).address, size=1).process.wait_to_say("attached")

    result = coordinator.capture("--token-file", token, job=f"{team.name}/jobset/llama")

    assert (result.status, result.outcomes) == (3, ["captured", "missing"]), result
    assert second in result.json["targets"][1]["message"]


def test_a_pods_token_is_refused_unless_the_operator_allows_it(installed, team):
    team.pod("w")

    agent = under_run(installed.coordinator, team, "w", "127.0.0.1:1").process

    assert agent.wait() != 0 and "run.enabled" in agent.stderr, agent.stderr
