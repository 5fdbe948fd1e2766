"""The dashboard in Chromium, with 999 small jobs and one of 9,216 ranks, and what it does to skew."""

import contextlib
import itertools
import statistics
import threading
import time
from collections.abc import Callable, Iterator

import grpc
from harness import Coordinator, Lab, StandIn, need, wait_for
from harness.fleet import MadeUpJob
from harness.oncall import ask
from measure import Row
from playwright.sync_api import sync_playwright

JOBS, RANKS, VIEWERS, TRIALS = 1000, 9216, 20, 9
# From a click to the frame after the one that answers it.
CLICK = """(selector) => new Promise((done) => {
  const began = performance.now();
  const painted = () => requestAnimationFrame(() => setTimeout(() => done(performance.now() - began)));
  addEventListener("hashchange", painted, { once: true });
  document.querySelector(selector).click();
})"""


@contextlib.contextmanager
def repeating(work: Callable[[], object], threads: int = 1) -> Iterator[None]:
    done = threading.Event()

    def repeat() -> None:
        while not done.is_set():
            work()

    for thread in (workers := [threading.Thread(target=repeat) for _ in range(threads)]):
        thread.start()
    try:
        yield
    finally:
        done.set()
        for thread in workers:
            thread.join()


@contextlib.contextmanager
def fleet(coordinator: Coordinator) -> Iterator[None]:
    channel = grpc.insecure_channel(coordinator.address, [("grpc.enable_http_proxy", 0)])
    channels = [
        grpc.insecure_channel(coordinator.address, [("grpc.enable_http_proxy", 0), ("n", n)])
        for n in range(10)
    ]
    small = [MadeUpJob(channels[n % 10], f"sweep-{n}", 1, 0.2 + n % 7 / 10) for n in range(JOBS - 1)]
    large, turns = MadeUpJob(channel, "pretrain", RANKS), itertools.count()
    large.shares[5000] = 0.4

    def report() -> None:
        """A large job's ranks report 1,000 times a second between them."""
        turn = next(turns)
        large.report(range(turn % 36 * 256, turn % 36 * 256 + 256))
        for job in small[turn % 8 :: 8]:
            job.report()
        time.sleep(0.25)

    with repeating(report):
        wait_for(
            lambda: '"rank":5000' in ask(coordinator.address, "/ui/job?name=pretrain")[1],
            "the ranks",
            every=1,
        )
        time.sleep(10)
        yield
    for job in [large, *small]:
        job.close()


def views_and_skew(lab: Lab) -> Iterator[Row]:
    coordinator = Coordinator(lab)
    with fleet(coordinator), sync_playwright() as playwright:
        page = playwright.chromium.launch(
            executable_path=need("chromium"), args=["--no-proxy-server"]
        ).new_page()
        for what, address, drawn, link in [
            (f"{JOBS:,} jobs", "#/", "#jobs tbody tr", "#jobs footer a"),
            (f"a job of {RANKS:,} ranks", "#/jobs/pretrain", "#map canvas", "nav a"),
        ]:
            loads, clicks = [], []
            for _ in range(TRIALS):
                page.goto("about:blank")
                page.goto(f"{coordinator.url}/{address}")
                when = f"document.querySelector('{drawn}') && performance.now()"
                loads.append(page.wait_for_function(f"() => {when}").json_value())
                clicks.append(page.evaluate(CLICK, link))
            load, click = statistics.median(loads), statistics.median(clicks)
            measured = f"{load:.0f} ms; {click:.0f} ms"
            yield Row(
                f"The view of {what}: drawn; a click answered",
                "1 s; 100 ms",
                measured,
                "",
                load < 1000 and click < 100,
            )
        page.close()

        def view() -> None:
            ask(coordinator.address, "/ui/jobs")
            time.sleep(1)
            ask(coordinator.address, "/ui/job?name=pretrain")
            time.sleep(1)

        def skew() -> float:
            return float(
                statistics.median(coordinator.capture().json["start_skew_us"] for _ in range(TRIALS))
            )

        coordinator.agents(StandIn(lab, "--count", 4).address.split(","))
        alone = skew()
        with repeating(view, VIEWERS):
            watched = skew()
        what = f"Start skew of four hosts while {VIEWERS} clients poll as the page does"
        yield Row(
            what,
            "as with none, within 1 ms",
            f"{watched:.0f} µs",
            f"with none: {alone:.0f} µs",
            watched < alone + 1000,
        )
