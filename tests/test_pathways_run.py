"""A Pathways client under `sliceprof run`: pathwaysutils' own code, with no Pathways behind it."""

import json
import sys

from harness import ROOT, Outcome, free_port, wait_for
from harness.pathways import object_url, read_object
from harness.run import NO_TRIGGER, run
from harness.services import Gcs


def test_a_capture_traces_as_many_workers_as_were_asked_for_and_never_the_client_alone(lab, sliceprof):
    gcs, port, trace_on = Gcs(lab), free_port(), lab.folder / "trace-on"
    client = [
        sys.executable,
        "-P",
        ROOT / "tests/lab/harness/pathways_stubbed.py",
        "train",
        object_url(gcs, ""),
    ]
    env = gcs.env | {"JAX_NUM_CPU_DEVICES": "8"}
    job = run(lab, *client, trace_on, flags=["--port", port, *NO_TRIGGER], env=env)
    wait_for(
        lambda: any(one["phase"] == "training" for one in sliceprof("status", "--json").lines),
        "steps",
        240,
        0.5,
    )

    def capture(*flags):
        return lab.start("capture", "--logdir", f"{gcs.url}/logs", "--json", *flags, env=gcs.env)

    def asked():
        return [
            json.loads(line)["profileRequest"] for line in job.stdout.splitlines() if line.startswith("{")
        ]

    for flags, hosts in [([], 8), (["--hosts", "sample:3"], 3)]:
        result = Outcome(capture("--duration", "300ms", *flags))
        assert (result.outcomes, result.json["backend"]) == (["captured"], "pathways"), result
        assert asked()[-1]["maxNumHosts"] == hosts
        (target,) = result.json["targets"]
        assert all(
            url.startswith(asked()[-1]["traceLocation"]) and read_object(gcs, url) for url in target["files"]
        )

    assert "gs:// logdir" in sliceprof("capture", "--duration", "300ms").stderr
    direct = sliceprof("capture", "--service_addr", f"127.0.0.1:{port}", "--logdir", "logs", "--json")
    assert direct.status == 1 and "this is a Pathways client" in direct.json["targets"][0]["message"], direct

    long = capture("--duration", "200s")
    wait_for(lambda: job.stdout.count("tracing") == 3, "the window")
    (lab.folder / "draft").write_text(f"{gcs.url}/own")
    (lab.folder / "draft").rename(trace_on)
    assert job.wait() == 0 and asked()[-1]["traceLocation"] == f"{gcs.url}/own"
    assert "ended the window early" in json.dumps(Outcome(long).json)
