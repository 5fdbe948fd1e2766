"""The life of a ProfileCapture and of a ProfileSchedule."""

import json
import re
import shutil
from datetime import UTC, datetime
from pathlib import Path

import pytest
from harness import ROOT, need, wait_for
from harness.kubernetes import CRDS, ApiError
from tenant import APP, condition, in_job_set, indexed_job, manifest, ports_of, role


def test_the_charts_crds_are_what_the_binary_prints(sliceprof):
    assert sliceprof("crd").stdout == CRDS.read_text(), f"run `sliceprof crd > {CRDS.relative_to(ROOT)}`"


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
    assert condition(status) == ("Failed", reason)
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
    tracer |= {"freezeImmune": True, "keepConstants": True}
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
    assert condition(team.status_when(name)) == ("Complete", "Succeeded")


def test_an_open_ended_capture_is_stopped_by_a_patch_and_a_second_is_refused(team):
    profiler = team.pod("w")
    name = team.submit(openEnded=True)
    profiler.wait_until_armed()
    team.wait_until_open(name)
    assert condition(team.capture(openEnded=True)) == ("Failed", "JobBusy")
    team.patch("profilecaptures", name, spec={"stop": True})
    team.cluster.kubectl("wait", "--for=condition=Complete", "--timeout=60s", "-n", team.name, f"pcap/{name}")
    assert team.status_when(name)["windowDurationMs"] < 120_000


def test_deleting_a_running_capture_cancels_it_and_frees_the_profiler(team):
    profiler = team.pod("w")
    name = team.submit(duration="10m")
    profiler.wait_until_armed()
    team.delete("profilecaptures", name)
    assert condition(team.capture())[0] == "Complete"


def test_a_ttl_deletes_the_object_and_leaves_its_traces(team):
    team.pod("w")
    name = team.submit()
    status = team.status_when(name)
    team.patch("profilecaptures", name, spec={"ttlSecondsAfterFinished": 1})
    team.submit(ttlSecondsAfterFinished=0)
    wait_for(lambda: not team.items("profilecaptures"), "both to be deleted")
    assert (Path(status["path"]) / "w.xplane.pb").exists() and team.recorded() == {"w": 2}


def test_a_ttl_deletes_an_object_whose_spec_could_not_be_read(team):
    team.submit(tracer={"advanced": {"key": [1.5]}}, ttlSecondsAfterFinished=0)
    wait_for(lambda: not team.items("profilecaptures"), "it to be deleted", 30)


def test_the_status_says_what_became_of_a_pod_that_a_selector_no_longer_finds(team):
    profilers = [team.pod(name) for name in ["kept", "evicted"]]
    name = team.submit(openEnded=True)
    for profiler in profilers:
        profiler.wait_until_armed()
    team.wait_until_open(name)
    team.delete("pods", "evicted")
    profilers[1].process.kill()
    team.patch("profilecaptures", name, spec={"stop": True})

    (failure,) = team.status_when(name)["failures"]
    assert (failure["name"], failure["outcome"]) == ("evicted", "lost")
    assert failure["message"].startswith("its pod has ended or is gone")


def test_an_object_that_is_deleted_and_made_again_is_a_new_capture(team):
    profiler = team.pod("w")
    team.create("ProfileCapture", "again", {"target": APP, "duration": "10m"})
    first = team.status_when("again", phase="Recording")["captureId"]
    profiler.wait_until_armed()
    team.delete("profilecaptures", "again")
    team.create("ProfileCapture", "again", {"target": APP, "duration": "100ms"})

    status = team.status_when("again")
    assert (condition(status)[0], team.recorded()) == ("Complete", {"w": 2}) and status["captureId"] != first


def test_a_job_that_restarts_mid_window_is_not_mixed_with_its_new_attempt(team):
    team.create("JobSet", "llama", {"replicatedJobs": [role("slice-job", 1, 3)]})
    profilers = [team.pod(f"old-{index}", in_job_set("slice-job", 0, index)) for index in range(3)]
    name = team.submit({"jobSet": "llama"}, openEnded=True)
    for profiler in profilers:
        profiler.wait_until_armed()
    team.wait_until_open(name)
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

    assert (condition(status), status["outcomes"]) == (("Failed", "Partial"), {"captured": 1, "lost": 2})
    assert "replaced by new-1" in status["message"]
    assert "old-2 is terminating (PreemptionByScheduler)" in status["failures"][1]["message"]
    assert team.profilers["new-1"].calls() == []


def test_the_status_of_2304_hosts_is_under_16_kib(team):
    team.create("JobSet", "llama", {"replicatedJobs": [role("slice-job", 9, 256)]})
    team.pod("only", in_job_set("slice-job", 8, 255))
    status = team.capture({"jobSet": "llama"})
    assert status["outcomes"] == {"captured": 1, "missing": 2303}
    assert len(json.dumps(status)) < 16 * 1024 and len(manifest(status)["targets"]) == 2304


def schedule(team, name, **spec):
    capture = {"target": APP, "duration": "100ms"}
    team.create("ProfileSchedule", name, {"capture": capture, "every": "1s", "minGap": "0s"} | spec)


def test_a_schedule_runs_its_count_and_can_be_suspended(team):
    team.pod("w")
    schedule(team, "twice", count=2, suspend=True)
    assert team.status_when("twice", "profileschedules", phase="Suspended")["started"] == 0
    team.patch("profileschedules", "twice", spec={"suspend": False})
    status = team.status_when("twice", "profileschedules")

    assert (condition(status), team.recorded()) == (("Complete", "Finished"), {"w": 2})
    runs = [run for run in status["runs"] if run["phase"] != "Skipped"]
    assert [manifest(run)["trigger"] for run in runs] == [f"schedule {status['scheduleId']}"] * 2


def test_a_schedule_that_the_cli_suspends_stays_suspended(installed, team):
    team.pod("w")
    schedule(team, "hourly", every="1h")
    known_as = team.status_when("hourly", "profileschedules", phase="Active")["scheduleId"]
    installed.coordinator.run("schedule", "suspend", known_as, "--token-file", team.researcher())

    assert "nextTime" not in team.status_when("hourly", "profileschedules", phase="Suspended")
    team.delete("profileschedules", "hourly")


def test_a_senseless_schedule_is_refused_with_its_cause(team):
    team.pod("w")
    for spec in [{"everySteps": 5}, {"every": None}]:
        with pytest.raises(ApiError, match="exactly one of every"):
            schedule(team, "refused", **spec)
    with pytest.raises(ApiError, match="not both"):
        schedule(team, "refused", capture={"target": APP, "duration": "1s", "steps": 1})
    schedule(team, "by-steps", every=None, everySteps=5)
    assert condition(team.status_when("by-steps", "profileschedules")) == ("Failed", "NoStepReports")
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

    assert condition(team.status_when(name)) == ("Complete", "Succeeded")
    assert team.recorded() == {"kept": 1, "dropped": 1}


def test_a_schedule_ends_with_its_crd_and_a_crd_that_comes_later_is_watched(installed, team):
    coordinator, token = installed.coordinator, team.researcher()
    team.pod("w")
    schedule(team, "before", every="1h")
    team.status_when("before", "profileschedules", phase="Active")
    coordinator.process.kill()
    team.cluster.kubectl("delete", "crd", "profileschedules.sliceprof.dev")
    coordinator.process.start()
    coordinator.process.wait_to_say("its CRD is not installed")
    listed = ["schedule", "list", "--token-file", token]
    wait_for(lambda: "no schedules" in coordinator.run(*listed).stderr, "the schedule to end")

    team.cluster.kubectl("apply", "--server-side", "-f", CRDS)
    team.cluster.kubectl("wait", "--for=condition=Established", "crd", "--all")
    schedule(team, "after", count=1)
    assert condition(team.status_when("after", "profileschedules")) == ("Complete", "Finished")


def test_a_coordinator_that_lost_its_state_records_nothing_again(installed, team):
    coordinator, profiler = installed.coordinator, team.pod("w")
    finished = team.status_when(done := team.submit())
    running = team.submit(duration="10m")
    team.status_when(running, phase="Recording")
    wait_for(lambda: len(profiler.calls("window")) == 2, "the second window")
    coordinator.process.kill()
    shutil.rmtree(coordinator.state_dir)
    coordinator.process.start()

    assert condition(team.status_when(running)) == ("Failed", "StateLost")
    assert (team.status_when(done), team.recorded()) == (finished, {"w": 2})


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
    values |= {"coordinator": {"extraEnv": [{"name": "A", "value": "b"}]}}
    assert "persistentvolumeclaim/" in cluster.kubectl(
        *dry_run, "-", stdin=cluster.helm("template", values=values)
    )
    plain = cluster.helm("template", values={"tls": {"insecure": True}})
    assert (plain.count("- --insecure"), "kind: Secret" in plain, "https://" in plain) == (2, False, False)
    assert "kind: ServiceMonitor" in cluster.helm("template", values={"serviceMonitor": {"enabled": True}})
    values = {"webhook": {"secretName": "slack"}, "grafanaDashboard": {"enabled": True}}
    assert "-grafana created" in cluster.kubectl(*dry_run, "-", stdin=cluster.helm("template", values=values))
    assert "alert: SliceprofJobHangs" in cluster.helm(
        "template", values={"prometheusRule": {"enabled": True}}
    )
    for values, words in [({"coordinator": {"replicas": 2}}, "etcd.endpoints"), ({"logDir": "/x"}, "logDir")]:
        with pytest.raises(ApiError, match=words):
            cluster.helm("template", values=values)
