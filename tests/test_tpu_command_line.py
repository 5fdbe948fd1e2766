"""capture_tpu_profile's command line. The Cloud TPU API and the metadata server are mocks on loopback."""

import concurrent.futures

import grpc
import pytest
from harness import JaxJob, Outcome, StandIn
from harness.cloud import Cloud, Workers


@pytest.fixture
def cloud(lab):
    with Cloud(lab) as cloud:
        lab.env |= cloud.env
        yield cloud
    assert not [process for process in lab.processes if cloud.token in process.stdout + process.stderr]


@pytest.fixture
def workers(lab):
    with Workers(StandIn(lab, "--count", 3).addresses, 8466) as workers:
        yield workers


@pytest.fixture
def old_name(lab, cloud):
    link = lab.folder / "capture_tpu_profile"
    link.symlink_to(lab.binaries / "sliceprof")
    return lambda *flags: Outcome(lab.spawn("capture_tpu_profile", link, *flags))


@pytest.fixture
def capture(lab, cloud, sliceprof):
    usual = ["--logdir", lab.folder / "logs", "--duration_ms=100", "--json", "--log-level=debug"]
    return lambda *flags: sliceprof("capture", *usual, *flags)


@pytest.fixture
def monitored():
    """A server with `Monitor`, which echoes its request in hex."""

    def monitor(request, _):
        text = f"TPU type: v3\nrequest {request.hex()}\x1b[2J".encode()
        return b"\x0a" + bytes([len(text)]) + text

    methods = {"Monitor": grpc.unary_unary_rpc_method_handler(monitor)}
    handler = grpc.method_handlers_generic_handler("tensorflow.ProfilerService", methods)
    server = grpc.server(concurrent.futures.ThreadPoolExecutor(1), [handler])
    address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    yield address
    server.stop(None).wait()


def captured(result):
    assert result.status == 0, result
    return [target["address"] for target in result.json["targets"]]


def test_a_tpus_name_gives_all_its_workers_with_the_vms_own_project_and_zone(cloud, workers, capture):
    cloud.add_tpu("llama", workers.hosts)
    cloud.outage = 1

    assert captured(capture("--tpu", "llama")) == workers.addresses


def test_the_project_the_zone_the_port_and_several_slices_can_be_given(lab, cloud, capture):
    with Workers(StandIn(lab, "--count", 2).addresses, 9999) as workers:
        for number, host in enumerate(workers.hosts):
            cloud.add_tpu(f"llama-{number}", [host], project="example.com:ml", zone="europe-west4-a")
        where = ["--gcp_project=example.com:ml", "--tpu_zone=europe-west4-a"]

        assert captured(capture("--tpu=llama-0,llama-1", "--ports=9999", *where)) == workers.addresses


def test_a_workers_list_chooses_and_its_bare_hosts_take_the_service_port(cloud, workers, capture):
    cloud.add_tpu("llama", workers.hosts)
    first, second, third = workers.hosts
    chosen = ["--workers_list", f"{second}, {third}:8470"]

    assert captured(capture("--service_addr", f"grpc://{first}:8470", *chosen)) == workers.addresses[1:]
    assert captured(capture("--tpu", "llama", *chosen)) == workers.addresses[1:]


def test_addresses_win_over_a_name_and_ask_nothing_of_the_cloud(cloud, workers, capture):
    both = capture("--tpu", "llama", "--service_addr", workers.addresses[0], "--workers_list=")

    assert captured(both) == workers.addresses[:1]
    assert "using --service_addr" in both.stderr
    assert captured(capture("--tpu", f"grpc://{workers.hosts[1]}:8470")) == workers.addresses[1:2]
    assert cloud.paths == []


@pytest.mark.parametrize(
    ("flags", "status", "cause"),
    [
        (["--tpu=typo"], 2, "there is no TPU typo in zone us-central2-b of project lab-project"),
        (["--tpu=preempted"], 2, "is PREEMPTED, not READY"),
        (["--tpu=private"], 2, "tpu.nodes.get"),
        (["--tpu=garbled"], 1, "the reply is not a node"),
        (["--tpu=../operations"], 2, "is not a name"),
        (["--tpu=typo", "--tpu_zone=a/b"], 2, "is not a name"),
        (["--tpu=typo", "--ports=0"], 2, "from 1 to 65535"),
        (["--tpu=typo", "--job=train"], 2, "cannot be used with"),
        (["--workers_list=127.0.0.1"], 2, "nothing to capture"),
    ],
)
def test_a_tpu_that_cannot_be_captured_is_refused_with_the_cause(lab, cloud, capture, flags, status, cause):
    cloud.add_tpu("preempted", [], state="PREEMPTED")
    cloud.nodes[cloud.node_path("private")] = (403, {"error": {"message": f"{cloud.token} may not"}})
    cloud.nodes[cloud.node_path("garbled")] = (200, "<html>")

    result = capture(*flags)

    assert result.status == status and cause in result.stderr, result
    assert not (lab.folder / "logs").exists()


def test_away_from_the_cloud_it_asks_for_the_project_and_then_for_credentials(cloud, capture):
    cloud.outage = 1000

    assert "give --gcp_project and --tpu_zone" in capture("--tpu=a").stderr
    assert "gcloud auth application-default" in capture("--tpu=a", "--gcp_project=p", "--tpu_zone=z").stderr


def test_under_the_old_name_the_defaults_are_two_seconds_and_three_attempts(lab, old_name):
    profiler = StandIn(lab, "--fault", "empty")

    result = old_name(f"--service_addr={profiler.address}", "--logdir=logs", "--duration_ms=0")

    assert result.status == 1, result
    # A host that hears of the window late is asked only for the rest of it.
    assert [1000 < call["duration_ms"] <= 2000 for call in profiler.calls("window")] == [True] * 3


def test_the_old_name_takes_absls_syntax_and_repeats_the_whole_window(lab, old_name):
    profilers = [StandIn(lab, "--fault", "empty-once") for _ in range(2)]
    flag_file = lab.folder / "flags"
    flag_file.write_text(f"# the slice\n--service_addr={profilers[0].address},{profilers[1].address}\n")
    switches = ["--noinclude_dataset_ops", "-nodisplay_timestamp", "--alsologtostderr"]
    numbers = [
        "-duration_ms",
        900,
        "--host_tracer_level=3",
        "--num_tracing_attempts=2",
        "--monitoring_level=0",
    ]

    result = old_name(f"--flagfile={flag_file}", "-logdir=~/logs", *switches, *numbers)

    assert result.status == 0, result
    assert len(list(lab.folder.glob("logs/plugins/profile/*/*.xplane.pb"))) == 2
    for profiler in profilers:
        asked = [
            (0 < call["duration_ms"] <= 900, call["levels"], call["dataset_ops"])
            for call in profiler.calls("window")
        ]
        assert asked == [(True, [3, 1, 0], False)] * 2


def test_the_same_switches_work_on_capture_which_tries_once(lab, capture):
    profiler = StandIn(lab, "--fault", "empty-once")

    result = capture("--service_addr", profiler.address, "--noinclude_dataset_ops", "--display_timestamp")

    assert result.outcomes == ["empty"], result
    assert [call["dataset_ops"] for call in profiler.calls("window")] == [False]


def test_flag_files_that_name_each_other_are_refused(lab, old_name):
    (lab.folder / "loop").write_text(f"--flagfile={lab.folder / 'loop'}")

    result = old_name("--flagfile", lab.folder / "loop")

    assert result.status == 2 and "in a loop" in result.stderr, result


def test_monitoring_prints_each_sample(monitored, old_name):
    result = old_name(
        "--service_addr", monitored, "--monitoring_level=2", "--num_queries=3", "--duration_ms=9"
    )

    assert result.status == 0, result
    # Fields 1 to 3: 9 ms, level 2, with a timestamp.
    assert result.stdout.count("TPU type: v3\nrequest 080910021801") == 3
    assert "\x1b" not in result.stdout


def test_monitoring_names_a_real_server_that_lacks_it_and_goes_on_with_the_rest(lab, monitored, sliceprof):
    jax = JaxJob(lab, 1).service_addr
    monitor = ["capture", "--monitoring_level=1", "--num_queries=2", "--json", "--service_addr"]

    alone, both = sliceprof(*monitor, jax), sliceprof(*monitor, f"{jax},{monitored}")

    assert alone.status == 1 and f"{jax} does not implement Monitor" in alone.stderr, alone
    assert both.status == 3, both
    assert [(line["address"], line["sample"]) for line in both.lines] == [(monitored, 0), (monitored, 1)]


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--monitoring_level=3", "give 1 or 2"),
        ("--num_queries=0", "at least 1"),
        ("--steps=2", "leave out"),
        ("--backend=nsys", "leave out"),
    ],
)
def test_monitoring_refuses_what_it_cannot_do(monitored, old_name, flag, cause):
    result = old_name("--service_addr", monitored, "--monitoring_level=1", flag)

    assert (result.status, result.stdout) == (2, "") and cause in result.stderr, result
