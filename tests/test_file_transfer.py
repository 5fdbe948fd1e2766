"""Servers that write their trace to a file, as PyTorch/XLA's does. tests/heavy has the real one."""

import concurrent.futures
import contextlib
import json
import urllib.request
from pathlib import Path

import grpc
import pytest
from harness import Agent, Coordinator, Outcome, StandIn, free_port, wait_for
from harness.pathways import HTTP, object_url, read_object
from harness.product import target
from harness.services import Gcs

SERVICE = "tensorflow.ProfilerService"
OBJECT_STORE_TRIES = 5
EMIT_XSPACE = b"\x48\x01"


def delimited_fields(message):
    position, fields = 0, {}

    def varint():
        nonlocal position
        value = shift = 0
        while (byte := message[position]) & 0x80:
            value, shift, position = value | (byte & 0x7F) << shift, shift + 7, position + 1
        position += 1
        return value | byte << shift

    while position < len(message):
        tag, value = varint(), varint()
        if tag & 7 == 2:
            fields[tag >> 3], position = message[position : position + value], position + value
    return fields


def to_disk(path, trace):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(trace)


@pytest.fixture
def serve():
    """Starts a gRPC server with the given methods of a profiler's, and gives its address."""

    def start(**methods):
        handlers = {name: grpc.unary_unary_rpc_method_handler(method) for name, method in methods.items()}
        handler = grpc.method_handlers_generic_handler(SERVICE, handlers)
        server = grpc.server(concurrent.futures.ThreadPoolExecutor(2), [handler])
        address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
        server.start()
        cleanup.callback(server.stop, None)
        return address

    with contextlib.ExitStack() as cleanup:
        yield start


@pytest.fixture
def file_writer(lab, serve):
    """Puts a server in front of a stand-in that gives each trace to `save`, and replies with none."""

    def start(save=to_disk):
        profiler = StandIn(lab)
        channel = cleanup.enter_context(
            grpc.insecure_channel(profiler.address, [("grpc.enable_http_proxy", 0)])
        )

        def profile(request, context):
            root, session, host = (delimited_fields(request).get(field, b"").decode() for field in (5, 6, 7))
            trace = delimited_fields(channel.unary_unary(f"/{SERVICE}/Profile")(request + EMIT_XSPACE))[8]
            try:
                save(f"{root}/{session}/{host}.xplane.pb", trace)
            except OSError as error:
                context.abort(grpc.StatusCode.INTERNAL, str(error))
            return b""

        terminate = channel.unary_unary(f"/{SERVICE}/Terminate")
        profiler.address = serve(Profile=profile, Terminate=lambda request, _: terminate(request))
        return profiler

    with contextlib.ExitStack() as cleanup:
        yield start


def sharing_only(folder):
    """As on another host: what it writes anywhere else never reaches us."""

    def save(path, trace):
        if path.startswith(("/dev/null/", f"{folder}/")):
            to_disk(path, trace)

    return save


def leftovers(lab):
    return list(lab.folder.rglob(".sliceprof-handover*"))


def test_an_agent_takes_the_file_from_tmpdir_and_leaves_nothing(lab, file_writer):
    coordinator = Coordinator(lab)
    coordinator.agents([file_writer().address, StandIn(lab).address])

    result = coordinator.capture()

    assert result.outcomes == ["captured", "captured"], result
    assert result.json["targets"][0]["start_delay_us"] is not None
    assert leftovers(lab) == []


def test_a_direct_capture_falls_back_on_a_logdir_that_both_reach(lab, file_writer, direct):
    result = direct([file_writer(sharing_only(lab.folder / "logs")).address])

    assert result.outcomes == ["captured"], result
    assert leftovers(lab) == []


def test_a_bucket_will_do_and_the_jobs_copy_is_removed(lab, file_writer, direct):
    gcs, written = Gcs(lab), []

    def save(path, trace):
        if not path.startswith("gs://"):
            return sharing_only("/nothing")(path, trace)
        written.append(path)
        HTTP.open(urllib.request.Request(object_url(gcs, path), trace, method="PUT")).close()

    result = direct([file_writer(save).address], "--logdir", f"{gcs.url}/logs", env=gcs.env)

    assert result.outcomes == ["captured"], result
    [stored] = result.json["targets"]
    assert len(read_object(gcs, f"{result.json['path']}/{stored['file']}")) == stored["bytes"]
    with pytest.raises(OSError, match="404"):
        read_object(gcs, written[-1])


def test_a_bucket_that_throttles_the_jobs_copy_is_waited_for(lab, file_writer):
    gcs = Gcs(lab)

    def save(path, trace):
        if not path.startswith("gs://"):
            return sharing_only("/nothing")(path, trace)
        HTTP.open(urllib.request.Request(object_url(gcs, path), trace, method="PUT")).close()
        if profiler.calls("window"):
            gcs.set_faults(throttle=".sliceprof-handover", retry_after=1)

    profiler = file_writer(save)
    flags = ["--service_addr", profiler.address, "--logdir", f"{gcs.url}/logs", "--duration", "1s", "--json"]
    client = lab.start("capture", *flags, env=gcs.env)
    wait_for(lambda: len(gcs.throttled()) > OBJECT_STORE_TRIES, "more refusals than object_store bears")
    gcs.set_faults()

    assert Outcome(client).outcomes == ["captured"]


def test_having_no_folder_in_common_is_found_before_the_window(lab, file_writer, direct):
    (lab.folder / "shared").mkdir()
    profiler = file_writer(sharing_only(lab.folder / "shared"))

    result = direct([profiler.address])

    assert (result.outcomes, profiler.calls("window")) == (["failed"], []), result
    assert "--shared-dir" in result.json["targets"][0]["message"]
    assert direct([profiler.address], "--shared-dir", lab.folder / "shared").outcomes == ["captured"]


def test_half_a_file_is_a_failure(file_writer, direct):
    profiler = file_writer(
        lambda path, trace: to_disk(path, trace[:-9] if profiler.calls("window") else trace)
    )

    result = direct([profiler.address])

    assert result.outcomes == ["failed"], result
    assert "corrupt" in result.json["targets"][0]["message"]


def test_a_shared_folder_that_hangs_fails_only_the_targets_that_need_it(lab, file_writer):
    (shared := lab.folder / "shared").mkdir()
    addresses = [file_writer().address, file_writer().address, StandIn(lab).address]
    targets = [
        flag for rank, address in enumerate(addresses) for flag in ("--target", target(rank, 3, address))
    ]
    coordinator, hung = Coordinator(lab), lab.preload("hang") | {"HUNG_FOLDER": str(shared)}
    Agent(coordinator, "worker", *targets, "--shared-dir", shared, env=hung)
    coordinator.wait_for_agents(3)

    result = coordinator.capture()

    assert result.outcomes == ["failed", "failed", "captured"], result
    assert f"{shared}: we cannot write there: it does not answer" in result.json["targets"][0]["message"]


def test_an_export_that_fails_after_a_stop_is_not_recorded_again(lab, file_writer):
    def save(path, trace):
        if profiler.calls("window"):
            raise OSError("No space left on device")
        to_disk(path, trace)

    profiler, coordinator = file_writer(save), Coordinator(lab)
    coordinator.agents([profiler.address])
    cli = coordinator.start("capture", "--job", "train", "--open-ended", "--export-timeout", "20s", "--json")
    profiler.wait_until_armed()

    coordinator.run("stop", coordinator.run("list", "--json").json["id"])

    result = Outcome(cli)
    assert (result.outcomes, len(profiler.calls("window"))) == (["failed"], 1), result
    assert "No space left" in result.json["targets"][0]["message"]


def test_a_malformed_key_for_the_shared_bucket_is_not_repeated(lab, file_writer):
    coordinator, twice_encoded = Coordinator(lab), json.dumps(json.dumps({"private_key": "not-a-real-key"}))
    env = {"GOOGLE_SERVICE_ACCOUNT_KEY": twice_encoded, "GOOGLE_BASE_URL": f"http://127.0.0.1:{free_port()}"}
    coordinator.agents([file_writer().address], "--shared-dir", "gs://shared", envs=[env])

    result = coordinator.capture()

    assert result.outcomes == ["failed"], result
    assert "not-a-real-key" not in result.stdout and "credentials" in result.stdout


def test_a_proxy_with_no_profiler_behind_it_is_not_ready(serve, sliceprof):
    """A service mesh answers for its pod whether or not the job listens."""
    address = serve(Profile=lambda _, call: call.abort(grpc.StatusCode.UNAVAILABLE, "upstream connect error"))

    result = sliceprof("doctor", "--service_addr", address, "--json")

    assert result.outcomes == ["unreachable"], result
    assert "upstream connect error" in result.json["targets"][0]["message"]
