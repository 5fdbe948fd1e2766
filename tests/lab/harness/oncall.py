"""What the tests of the dashboard, the webhook and the alerts share."""

import http.client
import http.server
import json
import operator
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from harness.lab import ROOT, Arg, Lab, wait_for
from harness.product import Coordinator
from harness.run import NO_TRIGGER, run, wait_for_status

PRETENDER = ROOT / "tests/lab/harness/pretender.py"
SECRET = "T0/B0/secret-of-the-channel"


class Webhook:
    """Takes messages as Slack does. It answers with `status`, or holds the request while that is `None`."""

    def __init__(self, lab: Lab) -> None:
        self.status: int | None = 200
        self.messages: list[Any] = []
        self.attempts = 0
        webhook, closed = self, threading.Event()

        class Handler(http.server.BaseHTTPRequestHandler):
            def do_POST(self) -> None:
                body, status = (
                    json.loads(self.rfile.read(int(self.headers["content-length"]))),
                    webhook.status,
                )
                if status == 200 and self.path == f"/{SECRET}":
                    webhook.messages.append(body)
                webhook.attempts += 1
                if status is None:
                    closed.wait()
                    return
                self.send_response(status)
                self.end_headers()

            def log_message(self, *_: object) -> None:
                pass

        server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        lab.cleanups += [lambda _: closed.set(), lambda _: server.shutdown(), lambda _: server.server_close()]
        self.url = f"http://127.0.0.1:{server.server_port}/{SECRET}"

    def wait_for(self, event: str, kind: str = "hang") -> Any:
        def is_it(message: Any) -> bool:
            return (message["event"], message["incident"]["kind"]) == (event, kind)

        return wait_for(lambda: next(filter(is_it, self.messages), None), f"a {kind} to have {event}", 120)


class PretendJob:
    """Ranks of `pretender.py`, each under a real `run`."""

    def __init__(
        self,
        coordinator: Coordinator,
        job: str = "train",
        size: int = 2,
        flags: Sequence[Arg] | Callable[[int], Sequence[Arg]] = (),
    ) -> None:
        self.coordinator, self.job = coordinator, job
        self._orders = coordinator.lab.folder / f"orders-{job.replace('/', '-')}"
        self.order("")
        self.ranks = [
            run(
                coordinator.lab,
                *[sys.executable, "-S", str(PRETENDER), str(rank), str(size), str(self._orders)],
                coordinator=coordinator,
                job=job,
                flags=[*NO_TRIGGER, *(flags(rank) if callable(flags) else flags)],
            )
            for rank in range(size)
        ]

    def order(self, order: str) -> None:
        draft = self._orders.with_name("draft")
        draft.write_text(order)
        draft.replace(self._orders)

    def wait_for(self, condition: Callable[[Any], object], what: str) -> Any:
        return wait_for_status(self.coordinator, condition, what, self.job)

    def wait_for_steps(self) -> Any:
        def steps(now: Any) -> bool:
            paces = [rank["step_time_ms"] for rank in now["ranks"] if not rank["gone"]]
            return now["state"] == "running" and len(paces) == len(self.ranks) and all(paces)

        return self.wait_for(steps, "steps")

    def resume(self) -> None:
        """Returns once every agent has read a new step, whether or not the coordinator can hear of it."""

        def latest() -> list[int]:
            return [int(rank.stdout.split("\n")[-2]) for rank in self.ranks]

        stuck = latest()
        self.order("")
        wait_for(lambda: all(map(operator.gt, latest(), stuck)), "the agents to read a step")

    def hang(self, function: str = "read_shard") -> Any:
        """Gives the incident."""
        self.wait_for_steps()
        self.order(f"hang {function}")
        return self.wait_for(lambda now: now["state"] == "stalled", "the hang")["incidents"][-1]


def ask(
    address: str, path: str, method: str = "GET", body: Any = None, headers: Mapping[str, str] | None = None
) -> tuple[int, str]:
    connection = http.client.HTTPConnection(address, timeout=60)
    sent = {"content-type": "application/json", **(headers or {})}
    connection.request(method, path, None if body is None else json.dumps(body), sent)
    with connection.getresponse() as response:
        answer = response.status, response.read().decode()
    connection.close()
    return answer
