"""The dashboard, in headless Chromium and as other sites and users would call it."""

import json
import re

import pytest
from harness import Coordinator, StandIn, wait_for
from harness.oncall import PretendJob, Webhook, ask
from harness.run import NO_TRIGGER
from harness.stalls import StallingJob, place, step_on
from harness.strangers import python_as_another_user
from playwright.sync_api import expect

expect.set_options(timeout=60_000)
MARKUP = "<img src=x onerror='alert(1)'>&amp;<!channel>"
RULES = """
[[caller]]
name = "red"
token_file = "red.token"
jobs = ["red-*"]

[[caller]]
name = "blue"
token_file = "blue.token"
jobs = ["blue-*"]

[[agent]]
name = "*"
token_file = "red.token"
jobs = ["*"]
"""


@pytest.fixture
def page(browser):
    page, trouble = browser.new_page(), []
    page.set_default_timeout(90_000)
    page.on("pageerror", lambda error: trouble.append(error))
    page.on("console", lambda said: "Content Security Policy" in said.text and trouble.append(said.text))
    page.on("request", lambda asked: asked.url.startswith("http://127.0.0.1:") or trouble.append(asked.url))
    yield page
    page.close()
    assert trouble == []


def test_a_real_hang_is_paged_shown_ended_and_accounted_for(lab, page):
    webhook = Webhook(lab)
    coordinator = Coordinator(lab, "--stall-after", "4s", "--webhook", webhook.url)
    flags = ["--abort-after", "8s", *NO_TRIGGER]
    job = StallingJob(coordinator, "blocking", 2, flags=flags)
    step_on(job)

    job.order("sleep", 1)

    began = webhook.wait_for("began")
    assert re.match(rf"train hangs on rank 1 \(\S+\): {re.escape(place('sleep'))}\. http", began["text"])
    page.goto(began["url"])
    expect(page.locator(".at-fault h2")).to_contain_text("Rank 1")
    expect(page.locator(".at-fault .frames li").first).to_contain_text("sleep")
    assert [rank.wait() for rank in job.ranks] == [-9, -9]
    assert place("sleep") in job.ranks[0].stderr.partition("--abort-after")[0]
    assert "ended by --abort-after" in webhook.wait_for("ended")["text"]
    (session,) = coordinator.logdir.glob(f"plugins/profile/*{began['incident']['capture_id'][:4]}")
    assert len(list(session.glob("*.stacks.json"))) == 2

    step_on(StallingJob(coordinator, "blocking", 2, flags=flags))

    expect(page.locator("#split")).to_contain_text(re.compile("Cost:.*stalled.*restarts.*start-up"))
    page.click("nav >> text=train")
    expect(page.locator("#attempts .tag")).to_have_text(["training", "failed"])
    expect(page.locator("#incidents")).to_contain_text("hang, aborted")
    assert [one["event"] for one in webhook.messages if one["incident"]["kind"] == "hang"] == [
        "began",
        "ended",
    ]

    page.get_by_role("button", name="Capture 5 steps").click()
    expect(page.locator("#hosts-of-capture tbody tr")).to_have_count(2)
    page.get_by_role("link", name="Open the full report").click()
    expect(page.locator("#heat canvas")).to_be_visible()
    page.locator("#heat canvas").click()
    assert "host=" in page.url


def test_a_hang_shows_by_itself_as_text_on_a_phone_and_after_a_restart(lab, page):
    coordinator = Coordinator(lab, "--stall-after", "1s")
    page.set_viewport_size({"width": 360, "height": 700})
    page.goto(coordinator.url)
    expect(page.locator("pre")).to_contain_text(f"sliceprof run --coordinator {coordinator.url}")

    PretendJob(coordinator, "calm")
    hang = PretendJob(coordinator, "troubled").hang(MARKUP)

    expect(page.locator("#jobs tbody .tag").first).to_have_text("hangs")
    page.keyboard.press("/")
    page.keyboard.type("troub")
    expect(page.locator("#jobs tbody th")).to_have_text(["troubled"])
    for key in ("Tab", "Tab", "Enter"):
        page.keyboard.press(key)
    expect(page.locator(".at-fault .frames b").first).to_have_text(MARKUP)
    incident = page.url
    for address, title in [("#/", "troubled"), ("#/jobs/troubled", "troubled"), ("#/nodes", "node")]:
        page.goto(f"{coordinator.url}/{address}")
        expect(page.locator("h1")).to_contain_text(title)
        expect(page.locator("main")).to_contain_text(MARKUP)
        assert page.evaluate("[document.images.length, document.documentElement.scrollWidth]") == [0, 360]

    assert coordinator.run("wait", hang["capture_id"]).status == 0
    coordinator.process.kill()
    expect(page.locator("#stale")).to_contain_text("stale")
    for stacks in coordinator.logdir.rglob("*.stacks.json"):
        stacks.unlink()
    coordinator.process.start()
    expect(page.locator("#stale")).to_be_hidden()
    page.goto(incident)
    page.reload()
    expect(page.locator(".at-fault .frames b").first).to_have_text(MARKUP)


def test_a_tenant_signs_in_and_sees_only_its_own_jobs_and_their_nodes(lab, page):
    for tenant in ("red", "blue"):
        (lab.folder / f"{tenant}.token").write_text(f"secret-of-{tenant}-0123456789\n")
    (lab.folder / "access.toml").write_text(RULES)
    coordinator = Coordinator(lab, "--access-file", lab.folder / "access.toml", "--stall-after", "1s")
    coordinator.reach += ["--token-file", lab.folder / "red.token"]
    capture = PretendJob(coordinator, "red-1").hang()["capture_id"]

    page.goto(f"{coordinator.url}/#/jobs/red-1")
    for token, answer in [("wrong", "not that of a caller"), (" secret-of-red-0123456789 ", "read_shard")]:
        page.fill("#token", token)
        page.keyboard.press("Enter")
        expect(page.locator("#summary")).to_contain_text(answer)
    (cookie,) = page.context.cookies()
    assert (cookie["httpOnly"], cookie["sameSite"]) == (True, "Strict")
    assert "secret" not in page.url + cookie["value"] + page.evaluate("JSON.stringify(localStorage)")

    def answers(**headers):
        paths = ["jobs", "nodes", "job?name=red-1", f"capture?id={capture}", f"report?id={capture}"]
        asked = [ask(coordinator.address, f"/ui/{path}", headers=headers) for path in paths]
        wanted = {"job": "red-1", "is_stacks": True}
        asked.append(ask(coordinator.address, "/ui/captures", "POST", wanted, headers))
        return [(status, "read_shard" in text) for status, text in asked]

    session = f"{cookie['name']}={cookie['value']}"
    assert answers(cookie=session) == [(200, True)] * 4 + [(409, False), (200, False)]
    assert (
        answers(authorization="Bearer secret-of-blue-0123456789") == [(200, False)] * 2 + [(403, False)] * 4
    )
    page.get_by_role("button", name="Sign out").click()
    expect(page.locator("#token")).to_be_visible()
    assert answers(cookie=session) == answers() == [(401, False)] * 6


@pytest.mark.parametrize("is_relayed", [False, True])
def test_other_sites_and_other_users_are_refused(lab, is_relayed):
    coordinator = Coordinator(lab, "--public-url", "https://prof.example/team")
    coordinator.agents([StandIn(lab).address])
    address, wanted = coordinator.address, {"job": "train", "is_stacks": False}
    if is_relayed:
        relay = coordinator.start("dashboard", "--port", "0", "--job", "train")
        link = wait_for(lambda: re.fullmatch(r"http://(.*)/#/jobs/train\n", relay.stdout), "the link")
        address = link[1]
    rebound = {"host": "other.example:7450", "origin": "http://other.example:7450"}

    refused = [
        ask(address, "/ui/jobs", headers={"host": rebound["host"]}),
        ask(address, "/ui/jobs", headers={"sec-fetch-site": "same-site"}),
        ask(address, "/ui/captures", "POST", wanted, rebound),
        ask(address, "/ui/captures", "POST", wanted, {"origin": "http://127.0.0.1:1"}),
        ask(address, "/ui/captures", "POST", wanted, {"origin": "null"}),
        ask(address, "/sliceprof.v1.Coordinator/ListJobs", "POST", "", rebound),
    ]

    assert [status for status, _ in refused] == [403] * 6
    assert ask(address, "/ui/captures", "POST", wanted, {"content-type": "text/plain"})[0] == 400
    assert coordinator.run("list", "--json").lines == []
    assert ask(address, "/", headers={"sec-fetch-site": "cross-site"})[0] == 200
    assert ask(address, "/ui/jobs", headers={"host": "prof.example"})[0] == (403 if is_relayed else 200)
    assert [job["job"] for job in json.loads(ask(address, "/ui/jobs")[1])["jobs"]] == ["train"]
    assert ask(address, "/ui/captures", "POST", wanted, {"origin": f"http://{address}"})[0] == 200
    get = "c = http.client.HTTPConnection(sys.argv[1]); c.request('GET', '/ui/jobs')"
    stranger = python_as_another_user(lab, f"{get}; print(c.getresponse().status)", address)
    assert (stranger.wait(), stranger.stdout) == (0, "403\n")
