"""The webhook, `--abort-after` and the alerts, with real agents, Prometheus and Alertmanager."""

import json
import signal
import subprocess
import sys
import time
import urllib.parse

import pytest
from harness import ROOT, Coordinator, free_port, need, wait_for
from harness.oncall import PRETENDER, SECRET, PretendJob, Webhook, ask
from harness.run import end_agents, wait_for_status
from harness.tools import need_root

FILES = ROOT / "charts/sliceprof/files"


@pytest.fixture
def webhook(lab):
    return Webhook(lab)


def test_messages_outlast_a_failing_webhook_and_a_restart_and_stay_text(lab, webhook):
    webhook.status = None
    flags = ["--stall-after", "1s", "--public-url", "https://prof.example/team/", "--log-level=debug"]
    coordinator = Coordinator(lab, *flags, env={"SLICEPROF_WEBHOOK": webhook.url})
    job = PretendJob(coordinator)
    hang = job.hang("<!channel> & <http://a|b>")
    wait_for(lambda: webhook.attempts, "a first try")
    # The webhook reads the ledger in memory. The log's line follows the save.
    coordinator.process.wait_to_say("kind=hang")
    job.order("")
    job.wait_for_steps()

    coordinator.process.kill()
    webhook.status = 500
    coordinator.process.start()
    # A job's log shows only errors.
    coordinator.process.wait_to_say("ERROR sliceprof_coordinator::oncall::webhook: the webhook answered 500")
    webhook.status = 200

    ended, began = webhook.wait_for("ended"), webhook.wait_for("began")
    assert webhook.messages == [began, ended]
    assert began["text"].startswith(
        f"train hangs on rank 1 ({hang['hosts'][0]}): &lt;!channel&gt; &amp; &lt;http"
    )
    assert began["incident"] | {"duration_ms": 0} == hang | {"duration_ms": 0}
    assert began["url"].startswith("https://prof.example/team/#/jobs/train/incidents/")
    assert ended["text"].startswith("train has recovered") and ended["text"].endswith(began["url"])
    assert SECRET not in coordinator.process.stderr + coordinator.process.stdout
    assert not [file for file in coordinator.state_dir.iterdir() if SECRET.encode() in file.read_bytes()]


def test_a_bad_webhook_is_refused_without_being_shown(lab, sliceprof):
    state = ["--logdir", lab.folder, "--state-dir", lab.folder / "state"]

    result = sliceprof("coordinator", *state, "--webhook", f"hooks.example/{SECRET}")

    assert (result.status, "--webhook is not a URL" in result.stderr, SECRET in result.stderr) == (
        2,
        True,
        False,
    )


def test_only_a_job_that_asked_is_ended_and_not_for_a_pause(lab, webhook):
    coordinator = Coordinator(lab, "--stall-after", "1s", "--webhook", webhook.url)
    paused = PretendJob(coordinator, "paused", flags=["--abort-after", "1s"])
    silent, asking = PretendJob(coordinator, "silent"), PretendJob(coordinator, flags=["--abort-after", "4s"])
    paused.wait_for_steps()
    paused.order("pause")
    paused.wait_for(lambda now: any(one["ongoing"] for one in now["incidents"]), "the pause")
    assert coordinator.run("status", "--job", "paused").stdout.startswith("paused is paused")
    silent.hang()
    asking.wait_for_steps()

    asking.order("hang read_shard")

    assert [rank.wait() for rank in asking.ranks] == [-9, -9]
    assert all(rank.alive for rank in paused.ranks + silent.ranks)
    ended = asking.wait_for(lambda now: now["phase"] == "failed", "the end")
    assert [one["kind"] for one in ended["incidents"] if one["kind"] != "pause"] == ["hang"]
    webhook.wait_for("ended")
    assert {message["job"] for message in webhook.messages} == {"silent", "train"}
    rows = [line.split()[:2] for line in coordinator.run("jobs").stdout.splitlines()]
    assert rows == [["JOB", "PHASE"], ["paused", "training"], ["silent", "stalled"], ["train", "failed"]]


def test_ranks_that_a_crash_leaves_waiting_are_ended(lab, webhook):
    coordinator = Coordinator(lab, "--webhook", webhook.url)
    job = PretendJob(coordinator, flags=["--abort-after", "2s"])
    job.wait_for_steps()

    job.ranks[1].kill()

    assert job.ranks[0].wait() == -9
    assert webhook.wait_for("began", "crash")["text"].startswith("train crashed: rank 1 (")


def test_a_hang_that_ends_while_the_coordinator_is_away_ends_no_job(lab):
    coordinator = Coordinator(lab, "--stall-after", "1s")
    job = PretendJob(coordinator, flags=["--abort-after", "10s"])
    job.wait_for_steps()
    watch = coordinator.start("status", "--job", "train", "--watch", "--json")
    watch.wait_to_say('"state":"running"')
    job.hang()

    # Once it thaws, it reads reports of a hang that is past the limit.
    coordinator.process.signal(signal.SIGSTOP)
    time.sleep(10)
    job.resume()
    coordinator.process.signal(signal.SIGCONT)

    step = job.wait_for_steps()["ranks"][0]["step"]
    job.wait_for(lambda now: now["ranks"][0]["step"] > step + 20, "more steps")
    wait_for(
        lambda: json.loads(watch.stdout.split("\n")[-2])["ranks"][0]["step"] > step, "the watch to follow"
    )
    assert all(rank.alive for rank in job.ranks)


def test_a_containers_first_process_is_ended_too(lab):
    need_root("PID namespaces")
    coordinator, orders = Coordinator(lab, "--stall-after", "1s"), lab.folder / "orders"
    orders.write_text("")
    lab.cleanups.append(end_agents)
    container = [
        need("unshare"),
        "--pid",
        "--fork",
        "--kill-child",
        "--mount-proc",
        lab.binaries / "sliceprof",
    ]
    run = ["run", *coordinator.reach, "--job", "train", "--port", free_port(), "--abort-after", "2s", "--"]
    ranks = [
        lab.spawn("pod", *container, *run, sys.executable, "-S", PRETENDER, n, 2, orders) for n in (0, 1)
    ]
    wait_for_status(
        coordinator, lambda now: [bool(r["step_time_ms"]) for r in now["ranks"]] == [1, 1], "steps"
    )

    orders.write_text("hang read_shard")

    assert all(rank.wait() != 0 and "--abort-after ends the job" in rank.stderr for rank in ranks)


def test_the_rules_page_with_the_rank_cause_and_link_and_every_panel_has_data(lab, webhook):
    coordinator = Coordinator(lab, "--stall-after", "1s")
    job = PretendJob(coordinator)
    prometheus, manager = f"127.0.0.1:{free_port()}", f"127.0.0.1:{free_port()}"
    receiver = {"name": "pager", "webhook_configs": [{"url": webhook.url}]}
    route = {"receiver": "pager", "group_by": ["alertname"], "group_wait": "0s"}
    (lab.folder / "manager.yml").write_text(json.dumps({"route": route, "receivers": [receiver]}))
    settings = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": [str(FILES / "alerts.yaml")],
        "alerting": {"alertmanagers": [{"static_configs": [{"targets": [manager]}]}]},
        "scrape_configs": [{"job_name": "sliceprof", "static_configs": [{"targets": [coordinator.metrics]}]}],
    }
    (lab.folder / "prometheus.yml").write_text(json.dumps(settings))
    for program, file, address, flags in [
        (
            "prometheus-alertmanager",
            "manager.yml",
            manager,
            ["--cluster.listen-address=", "--storage.path=a"],
        ),
        (
            "prometheus",
            "prometheus.yml",
            prometheus,
            ["--storage.tsdb.path=p", "--rules.alert.resend-delay=1s"],
        ),
    ]:
        listen = [f"--config.file={lab.folder / file}", f"--web.listen-address={address}"]
        lab.spawn(program, need(program), *listen, *flags).wait_to_say("Listening on")

    def query(expression):
        status, text = ask(prometheus, f"/api/v1/query?{urllib.parse.urlencode({'query': expression})}")
        return json.loads(text)["data"]["result"] if status == 200 else None

    counters = wait_for(lambda: query("sliceprof_job_incidents_total{kind!='pause'}"), "a scrape", every=0.3)
    assert [counter["value"][1] for counter in counters] == ["0"] * 3

    hang = job.hang('read "shard"')

    (alert,) = wait_for(lambda: webhook.messages, "the page")[0]["alerts"]
    assert alert["annotations"]["summary"] == f"train hangs on rank 1 ({hang['hosts'][0]}): {hang['cause']}"
    assert alert["annotations"]["dashboard"].startswith(f"{coordinator.url}/#/jobs/train/incidents/")
    for panel in json.loads((FILES / "grafana.json").read_text())["panels"]:
        assert query(panel["targets"][0]["expr"].replace("$job", ".*")), panel["title"]


def test_the_slow_rules_fire_when_they_should():
    command = [need("promtool"), "test", "rules", ROOT / "tests/fixtures/alerts.test.yaml"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
