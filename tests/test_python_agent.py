"""The agent's HTTP API for the job: who may call it, and what becomes of an uploaded trace."""

import contextlib
import hashlib
import itertools
import os
import signal
import subprocess

import pytest
from harness import Agent, Coordinator, Outcome, StandIn, free_port, need, wait_for
from harness.injob import listening_agents, manifests, script
from harness.product import target
from harness.services import S3

import sliceprof as client
from sliceprof import _agent

# What `nsys profile` does for a program: some time after the range ends it writes a report, with a pause.
FAKE_CUDART = r"""
#include <stdio.h>
#include <stdlib.h>
int cudaProfilerStart(void) { puts("range starts"); return fflush(stdout); }
int cudaProfilerStop(void) {
    puts("range ends"); fflush(stdout);
    return system("(printf half; until [ -e go-on ]; do sleep 0.1; done; "
                  "printf ' and whole[END]') > new.nsys-rep &");
}
"""


@pytest.fixture
def served(lab, monkeypatch):
    """A job of one stand-in, for which this process speaks."""
    coordinator, profiler, endpoint = Coordinator(lab), StandIn(lab), f"127.0.0.1:{free_port()}"
    listening_agents(coordinator, [profiler.address], [endpoint])
    coordinator.profiler = profiler
    coordinator.job_env = {"SLICEPROF_AGENT": endpoint, "SLICEPROF_PORT": profiler.address.rpartition(":")[2]}
    for name, value in coordinator.job_env.items():
        monkeypatch.setenv(name, value)
    return coordinator


@pytest.fixture
def cudart(lab):
    """The environment in which a job finds the fake."""
    build = [need("cc"), "-shared", "-fPIC", "-xc", "-", "-o", lab.folder / "libcudart.so"]
    subprocess.run(build, input=FAKE_CUDART.encode(), check=True)
    return {"LD_LIBRARY_PATH": str(lab.folder)}


def upload(file, **query):
    query = {"label": "t", "backend": "xla", "all_processes": "true", "start_ns": 0, "duration_ns": 1} | query
    with contextlib.closing(_agent.Agent()) as agent, file.open("rb") as content:
        return agent.upload("/v1/traces", query, content)


def test_a_process_that_is_not_a_target_is_refused(served, monkeypatch):
    monkeypatch.delenv("SLICEPROF_PORT")
    with pytest.raises(client.Error, match=r"has no target at 127\.0\.0\.1 .* set SLICEPROF_PORT"):
        client.capture(0.1)
    assert served.profiler.calls() == []


def test_the_right_port_from_the_wrong_host_is_refused(served, monkeypatch):
    endpoint = f"127.0.0.1:{free_port()}"
    # An address reserved for documentation. No capture of this job is made, so nothing dials it.
    agent = Agent(served, "far", "--target", target(0, 1, "192.0.2.1:9012", "far"), "--listen", endpoint)
    agent.process.wait_to_say("listening for the job")
    monkeypatch.setenv("SLICEPROF_AGENT", endpoint)
    monkeypatch.setenv("SLICEPROF_PORT", "9012")
    with pytest.raises(client.Error, match="agent far has no target"):
        _agent.ask("POST", "/v1/steps", {"steps": [(1, None)]})


def test_a_job_cannot_read_or_stop_a_capture_that_it_did_not_ask_for(served):
    theirs = client.Capture(served.capture().json["id"])
    for attempt in (theirs.wait, theirs._stop):
        with pytest.raises(client.Error, match="did not ask for capture"):
            attempt()


def test_a_bad_request_is_refused_with_its_cause_and_touches_no_profiler(served):
    for options, cause in [
        ({"duration_secs": 10**6}, "give one from 1 ms to 1 h"),
        ({"duration_secs": 1, "hosts": "7"}, "no rank 7"),
        ({"duration_secs": 1, "logdir": str(served.lab.folder / "elsewhere")}, "is not allowed"),
    ]:
        with pytest.raises(client.Error, match=cause):
            client.capture(**options)
    assert served.profiler.calls() == []


def test_a_lease_ends_with_its_process_even_if_a_forked_child_lives_on(served, lab):
    code = """
        import os, time
        lease = sliceprof._lease.Lease()
        if os.fork() == 0:
            print("forked")
        time.sleep(60)
        """
    holder = script(lab, code, served.job_env)
    holder.wait_to_say("forked")
    assert served.capture().outcomes == ["busy"]
    assert served.profiler.calls() == []

    # Only the parent. The lab ends the whole group later.
    os.kill(holder.child.pid, signal.SIGKILL)
    os.waitid(os.P_PID, holder.child.pid, os.WEXITED | os.WNOWAIT)
    assert served.capture().outcomes == ["captured"]


def test_a_trace_is_stored_once_however_often_it_is_sent_and_a_bad_one_never(served, direct, lab):
    (trace,) = direct([served.profiler.address]).session.glob("*.xplane.pb")
    half, eventless = lab.folder / "half", lab.folder / "eventless"
    half.write_bytes(trace.read_bytes()[: trace.stat().st_size // 2])
    eventless.write_bytes(b"")

    with pytest.raises(client.Error, match="damaged"):
        upload(half)
    with pytest.raises(client.Error, match=r'subfolder "\.\." is not usable'):
        upload(trace, subfolder="../out")
    assert "no events" in upload(eventless, label="empty")["problem"]
    assert upload(trace) == upload(trace)

    (session,) = manifests(served.logdir)
    assert [folder for folder in session["path"].parent.iterdir() if folder.is_dir()] == [session["path"]]


def test_nsys_mode_marks_the_range_and_delivers_the_whole_report_while_the_job_goes_on(served, lab, cudart):
    (lab.folder / "processes/old.nsys-rep").write_text("an earlier run's[END]")
    code = """
        import pathlib
        is_whole = sliceprof._recorders._is_whole

        def finish_once_the_half_is_refused(written_ns, path):
            is_half, answer = pathlib.Path(path).read_text() == "half", is_whole(written_ns, path)
            if is_half and not answer:
                open("go-on", "w")
            return answer

        sliceprof._recorders._is_whole = finish_once_the_half_is_refused
        profiler = sliceprof.Profiler("nsys", skip_first_steps=1, steps=2)
        for step in range(100, 105):
            profiler.step(step)
            print(step)
        """
    job = Outcome(script(lab, code, served.job_env | cudart))

    assert job.stdout.splitlines() == ["100", "range starts", "101", "102", "range ends", "103", "104"], job
    (session,) = manifests(served.logdir)
    assert (session["backend"], session["state"]) == ("nsys", "succeeded")
    assert (session["path"] / "worker-0.nsys-rep").read_text() == "half and whole[END]"
    assert session["targets"][0]["sha256"] == hashlib.sha256(b"half and whole[END]").hexdigest()


def test_an_agent_whose_port_is_taken_says_so(served):
    agent = Agent(served, "second", "--listen", served.job_env["SLICEPROF_AGENT"])
    wait_for(lambda: not agent.process.alive, "the agent to give up")
    assert "choose another --listen" in agent.process.stderr


def test_an_uploaded_trace_reaches_a_bucket_from_hosts_with_and_without_credentials(lab, direct):
    bucket, profilers = S3(lab), StandIn(lab, "--count", 2, "--bytes", 10 << 20)
    coordinator, endpoints = Coordinator(lab, logdir=bucket.url, env=bucket.env), []
    for rank, env in enumerate([bucket.env, {}]):
        endpoints.append(f"127.0.0.1:{free_port()}")
        flags = ["--target", target(rank, 2, profilers.addresses[rank]), "--listen", endpoints[rank]]
        Agent(coordinator, f"worker-{rank}", *flags, env=env).process.wait_to_say("listening for the job")
    coordinator.wait_for_agents(2)
    traces = sorted(direct(profilers.addresses).session.glob("*.xplane.pb"))

    code = """
        query = dict(label="t", backend="xla", all_processes="true", start_ns=0, duration_ns=1)
        print(sliceprof._agent.Agent().upload("/v1/traces", query, open({!r}, "rb"))["path"])
        """
    senders = [
        script(
            lab,
            code.format(str(trace)),
            {"SLICEPROF_AGENT": endpoint, "SLICEPROF_PORT": address.split(":")[1]},
        )
        for trace, endpoint, address in zip(traces, endpoints, profilers.addresses, strict=True)
    ]
    (path,) = {Outcome(sender).stdout.strip() for sender in senders}

    assert path.startswith(f"{bucket.url}/plugins/profile/")
    report = Outcome.of(lab, "report", path, "--json", env=bucket.env).json
    assert [host["host"] for host in report["hosts"]] == ["worker-0", "worker-1"]


def test_start_trace_says_so_when_its_capture_has_failed_already(served, caplog):
    served.profiler.process.kill()

    with client.trace() as asked:
        assert f"not tracing: capture {asked.id} is failed" in caplog.text
        assert "nothing listens" in caplog.text

    assert asked.wait()["state"] == "failed"


def test_a_step_schedule_runs_though_the_numbers_restart_with_each_epoch(served):
    reporter, numbers = client.StepReporter(), itertools.cycle(range(5))
    create = ["schedule", "create", "--job", "train", "--every-steps", 12, "--duration", "50ms", "--json"]

    def after_a_step(*command):
        reporter.step(next(numbers))
        result = served.run(*command)
        return result.json if result.status == 0 else {}

    with contextlib.closing(reporter):
        schedule = wait_for(lambda: after_a_step(*create), "the steps to be heard")["id"]
        wait_for(lambda: after_a_step("schedule", "show", schedule, "--json")["started"], "a run", 30)


def test_a_trace_with_no_events_stays_out_of_the_folder_that_is_the_fallback(served, lab):
    code = """
        profiler = sliceprof.Profiler("xplane", {!r}, tracer=sliceprof.Tracer(host_level=0))
        with profiler:
            pass
        profiler.close()
        """
    job = Outcome(script(lab, code.format(str(served.logdir)), served.job_env))

    assert "no events" in job.stderr and "it is kept as" in job.stderr, job
    assert not list(served.logdir.rglob("*.xplane.pb"))


def test_nsys_mode_starts_no_backend_in_a_job_that_merely_imports_jax(lab, cudart):
    """As PyTorch jobs do through other packages. JAX's backend would take most of each GPU's memory."""
    code = """
        import jax, os
        with sliceprof.Profiler("nsys", "logs"):
            print(jax._src.xla_bridge.backends_are_initialized())
            os._exit(0)
        """
    assert Outcome(script(lab, code, cudart)).stdout.splitlines() == ["range starts", "False"]
