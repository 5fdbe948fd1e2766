"""Four TPU pods: the real coordinator and agents, on stand-in profilers.

HOSTS in the environment sets another size, and RUNS another number of runs.
"""

import os
import shutil
import sys
import time
import urllib.request
from collections.abc import Iterator
from statistics import median
from typing import NamedTuple

from harness import Coordinator, Lab, Outcome, StandIn, wait_for
from harness.certificates import Authority
from harness.lab import Arg
from harness.services import S3, Etcd
from measure import Row, busy_disk, cpu_seconds, spread, timed

POD = 2304
HOSTS, RUNS = int(os.environ.get("HOSTS", 4 * POD)), int(os.environ.get("RUNS", 10))
# Twenty steps of more ops than a summary keeps, so that it is as large as a real job's.
TRACE = ["--step-ms", "100", "--ops", "128"]
WINDOW_SECONDS, CAPTURE_LIMIT_SECONDS = 2, 1800
# Agents settle their estimate of the coordinator's clock within this.
SETTLE_SECONDS, IDLE_SECONDS = 20, 4


class Figures(NamedTuple):
    armed_seconds: float
    arming_cpu_seconds: float
    captured: int
    mib: float
    cpu_seconds: float
    idle_cores: float
    idle_mib: float
    seconds: float
    state_bytes: float
    uncertainty_ms: float


def stand_ins(lab: Lab, size: int, *flags: Arg) -> list[StandIn]:
    """A process for each pod."""
    return [StandIn(lab, "--count", min(POD, size - first), *flags) for first in range(0, size, POD)]


class Job:
    """Agents in a process for each pod, with TLS, tokens and a MinIO bucket."""

    def __init__(self, lab: Lab, size: int, store: str) -> None:
        self.size, self.profilers = size, stand_ins(lab, size, *TRACE)
        authority, bucket = Authority(lab.folder / "tls"), S3(lab)
        certificate, key = authority.issue("coordinator")
        rules = ""
        for role in ["caller", "agent"]:
            (lab.folder / role).write_text(os.urandom(32).hex())
            rules += f'[[{role}]]\nname = "*"\ntoken_file = "{role}"\njobs = ["train"]\n'
        (lab.folder / "access.toml").write_text(rules)
        flags: list[Arg] = [
            "--tls-cert",
            certificate,
            "--tls-key",
            key,
            "--access-file",
            lab.folder / "access.toml",
        ]
        flags += ["--etcd", Etcd(lab).url] if store == "etcd" else []
        self.coordinator = Coordinator(lab, *flags, logdir=bucket.url, env=bucket.env)
        self.coordinator.reach += ["--tls-ca", authority.file]
        # Each agent would otherwise load all the system's roots for its bucket, into one shared process.
        env = bucket.env | {"SSL_CERT_FILE": str(authority.file), "SSL_CERT_DIR": ""}
        for pod, profilers in enumerate(self.profilers):
            job: list[Arg] = ["--job", "train", "--size", size, "--first-rank", pod * POD]
            job += ["--addresses", profilers.address, "--state-dir", lab.folder / "agents"]
            reach = [*self.coordinator.reach, "--token-file", lab.folder / "agent"]
            lab.spawn("swarm", lab.standin, "swarm", *job, *reach, env=env)
        self.coordinator.reach += ["--token-file", lab.folder / "caller"]
        self.coordinator.wait_for_agents(size, seconds=300)

    def state_bytes(self) -> float:
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        lines = opener.open(f"http://{self.coordinator.metrics}/metrics").read().decode().splitlines()
        return next(float(line.split()[1]) for line in lines if line.startswith("sliceprof_state_written"))

    def capture(self) -> Figures:
        process = self.coordinator.process
        before_idling = cpu_seconds(process.child.pid)
        time.sleep(IDLE_SECONDS)
        idle_mib = process.memory_mib()
        before, written, asked = cpu_seconds(process.child.pid), self.state_bytes(), time.time_ns()
        client = self.coordinator.start(
            "capture", "--job", "train", "--duration", f"{WINDOW_SECONDS}s", "--json"
        )
        used = [(asked, 0.0)]

        def has_ended() -> bool:
            used.append((time.time_ns(), cpu_seconds(process.child.pid) - before))
            return not client.alive

        wait_for(has_ended, "the capture", CAPTURE_LIMIT_SECONDS, every=0.1)
        result, (ended, cpu) = Outcome(client), used[-1]
        armed = max(call["at_ns"] for pod in self.profilers for call in pod.calls("window"))
        figures = Figures(
            armed_seconds=(armed - asked) / 1e9,
            arming_cpu_seconds=next(cpu for at, cpu in used if at >= armed),
            captured=result.outcomes.count("captured"),
            mib=process.memory_mib("VmHWM"),
            cpu_seconds=cpu,
            idle_cores=(before - before_idling) / IDLE_SECONDS,
            idle_mib=idle_mib,
            seconds=(ended - asked) / 1e9,
            state_bytes=(self.state_bytes() - written) / self.size,
            uncertainty_ms=result.json["start_skew_uncertainty_us"] / 1000,
        )
        print(figures, file=sys.stderr)  # the table is half an hour away
        return figures

    def restart(self) -> float:
        """The seconds until every agent is back."""
        self.coordinator.process.kill()
        self.coordinator.process.start()
        self.coordinator.wait_for_agents(self.size, seconds=300)
        return time.monotonic() - self.coordinator.process.started


def runs(parent: Lab, size: int, store: str, count: int) -> tuple[list[Figures], list[Figures], float]:
    """Captures on a quiet disk, then a fifth of `count` beside a busy one, and the time of a restart."""
    with Lab(parent.folder / f"{store}-{size}", parent.binaries) as lab:
        job = Job(lab, size, store)
        time.sleep(SETTLE_SECONDS)
        quiet = [job.capture() for _ in range(count - count // 5)]
        with busy_disk(lab):
            busy = [job.capture() for _ in range(count // 5)]
        return quiet, busy, job.restart()


def agents(lab: Lab) -> Iterator[Row]:
    quarter, _, quarter_back = runs(lab, HOSTS // 4, "redb", min(RUNS, 2))
    whole, busy, whole_back = runs(lab, HOSTS, "redb", RUNS)

    def figures(field: str, of: list[Figures]) -> list[float]:
        return [getattr(run, field) for run in of]

    def row(what: str, target: str, field: str, form: str, holds: bool) -> Row:
        def of(some: list[Figures]) -> str:
            found = figures(field, some)
            return f"{spread(found, form)}, median {form.format(median(found))} of {len(found)}"

        measured = of(whole) + (f"; beside a busy disk {of(busy)}" if busy else "")
        return Row(
            f"{HOSTS:,} agents: {what}", target, measured, f"{HOSTS // 4:,} agents: {of(quarter)}", holds
        )

    def worst(field: str) -> float:
        return max(figures(field, whole + busy))

    def growth(field: str) -> float:
        return median(figures(field, whole)) / median(figures(field, quarter))

    yield row("all armed", "5 s", "armed_seconds", "{:.1f} s", worst("armed_seconds") <= 5)
    yield row("the coordinator's own CPU time until then", "", "arming_cpu_seconds", "{:.1f} s", True)
    yield row(
        "traces delivered", "all", "captured", "{:,.0f}", min(figures("captured", whole + busy)) == HOSTS
    )
    yield row("the coordinator's peak memory", "512 MiB", "mib", "{:.0f} MiB", worst("mib") < 512)
    cpu = growth("cpu_seconds")
    yield row(f"its CPU time, {cpu:.1f}× a quarter's", "4.4×", "cpu_seconds", "{:.1f} s", cpu <= 4.4)
    yield row("its CPU use before the capture", "", "idle_cores", "{:.2f} core", True)
    yield row("its memory before the capture", "", "idle_mib", "{:.0f} MiB", True)
    yield row("the whole command", "", "seconds", "{:.0f} s", True)
    yield row("state written for each host", "flat", "state_bytes", "{:,.0f} B", growth("state_bytes") <= 1.1)
    is_flat = growth("uncertainty_ms") <= 1.25
    yield row("stated uncertainty of the skew", "flat", "uncertainty_ms", "{:.2f} ms", is_flat)
    what = "All back after `kill -9` of the coordinator"
    yield Row(
        what,
        "10 s for a pod",
        f"{whole_back:.1f} s",
        f"{HOSTS // 4:,} agents: {quarter_back:.1f} s",
        quarter_back <= 10,
    )


def agents_on_etcd(lab: Lab) -> Iterator[Row]:
    (run,), _, back = runs(lab, HOSTS, "etcd", 1)
    yield Row(
        f"{HOSTS:,} agents on etcd, one run",
        "5 s; all; 512 MiB",
        f"armed in {run.armed_seconds:.2f} s; {run.captured:,} delivered; {run.mib:.0f} MiB",
        f"all back {back:.1f} s after `kill -9`, with a lease of 5 s",
        run.armed_seconds <= 5 and run.captured == HOSTS and run.mib < 512,
    )


def direct(parent: Lab) -> Iterator[Row]:
    def captures(size: int) -> list[list[float]]:
        """Memory, time, skew and its uncertainty, each for every run."""
        with Lab(parent.folder / str(size), parent.binaries) as lab:
            hosts, figures = lab.folder / "hosts", []
            hosts.write_text(
                "\n".join(pod.address for pod in stand_ins(lab, size, *TRACE, "--bytes", 200_000))
            )
            flags = ["--service_addr", f"@{hosts}", "--logdir", "logs", "--duration", f"{WINDOW_SECONDS}s"]
            for _ in range(min(RUNS, 3)):
                run = timed(lab.start("capture", *flags, "--json"), watch_memory=True)
                skew = (run.outcome.json[f"start_skew{part}_us"] / 1000 for part in ["", "_uncertainty"])
                figures.append([run.peak_mib, run.seconds, *skew])
                shutil.rmtree(run.outcome.session)
            return [list(column) for column in zip(*figures, strict=True)]

    def cost(of: list[list[float]]) -> str:
        return f"{spread(of[0], '{:.0f} MiB')}; {spread(of[1], '{:.0f} s')}"

    def stated(of: list[list[float]]) -> str:
        return f"{spread(of[2], '{:.0f} ms')}, ± {spread(of[3], '{:.1f} ms')}"

    small, large, quarter = captures(HOSTS // 4), captures(HOSTS), f"{HOSTS // 4:,} hosts"
    what = f"{HOSTS:,} hosts in direct mode, all captured"
    yield Row(what, "384 MiB", cost(large), f"{quarter}: {cost(small)}", max(large[0]) < 384)
    is_flat = sum(large[3]) <= 1.25 * sum(small[3])
    yield Row("Its start skew", "the uncertainty flat", stated(large), f"{quarter}: {stated(small)}", is_flat)


def machine(lab: Lab) -> Iterator[Row]:
    def seconds(targets: int) -> float:
        line = [lab.standin, "machine", str(targets)]
        return min(float(timed(lab.spawn("machine", *map(str, line))).outcome.stdout) for _ in range(5))

    small, large = seconds(POD), seconds(POD * 10)
    yield Row(
        f"{POD * 10:,} targets in the state machine alone",
        "under 20× for 10× the targets",
        f"{large * 1000:.0f} ms, {large / small:.1f}×",
        f"{POD:,} targets: {small * 1000:.1f} ms",
        large / small < 20,
    )


def failover(lab: Lab) -> Iterator[Row]:
    etcd, profilers = Etcd(lab), StandIn(lab, "--count", 4)
    leader = Coordinator(lab, "--etcd", etcd.url)
    leader.process.wait_to_say("ready")
    leader.reach = ["--coordinator", f"{leader.url},{Coordinator(lab, '--etcd', etcd.url).url}"]
    leader.agents(profilers.addresses)
    client = leader.start("capture", "--job", "train", "--duration", "2s")
    wait_for(lambda: len(profilers.calls("window")) == 4, "the window")
    time.sleep(1)

    killed = time.monotonic()
    leader.process.kill()
    status, seconds = Outcome(client).status, time.monotonic() - killed
    what = "From kill -9 of the leader mid-window to the capture's result"
    yield Row(
        what, "15 s", f"{seconds:.1f} s, exit {status}", "the lease is 5 s", status == 0 and seconds <= 15
    )
