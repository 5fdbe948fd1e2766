"""Plain TPU VMs. Each worker's metadata server is a mock on loopback."""

import contextlib
import shutil

import pytest
from harness import ROOT, Agent, Coordinator, Outcome, StandIn, need
from harness.cloud import Cloud, Workers

HOSTS = ["w-0.invalid", "w-1.invalid"]


@pytest.fixture
def new_vm(lab):
    with contextlib.ExitStack() as clouds:

        def new_vm(*worker, **tpu_env):
            cloud = clouds.enter_context(Cloud(lab))
            if worker:
                cloud.become_worker(*worker, **tpu_env)
            return cloud

        yield new_vm


@pytest.fixture
def install(lab):
    """Runs the installer from a folder like the one that the docs copy to each worker."""
    copied = shutil.copytree(ROOT / "deploy/systemd", lab.folder / "home")
    # The real binary is large, and the installer only copies it.
    (copied / "sliceprof").write_text(f'#!/bin/sh\nexec "{lab.binaries}/sliceprof" "$@"\n')
    env = {"DESTDIR": str(lab.folder / "root")}
    return lambda *flags: Outcome(lab.spawn("install", copied / "install-agent", *flags, env=env))


def ports(*addresses):
    return ",".join(address.split(":")[1] for address in addresses)


def places(result):
    assert result.status == 0, result
    return [(target["rank"], target.get("slice"), target["address"]) for target in result.json["targets"]]


@pytest.mark.parametrize("form", ["{host}", "t1v-n-w-{place}:40{place}:{host}"])
def test_the_cli_finds_its_slices_workers_in_worker_order(lab, sliceprof, new_vm, form):
    with Workers(StandIn(lab, "--count", 3).addresses, 9012) as workers:
        endpoints = [form.format(host=host, place=place) for place, host in enumerate(workers.hosts)]
        flags = ["--tpu-vm", "--logdir", "logs", "--duration", "500ms", "--json"]

        result = sliceprof("capture", *flags, env=new_vm("llama", endpoints, 1).env)

    assert places(result) == [(rank, None, address) for rank, address in enumerate(workers.addresses)]


def test_agents_with_the_same_flags_form_one_job_across_slices(lab, new_vm):
    coordinator, addresses = Coordinator(lab), StandIn(lab, "--count", 4).addresses
    for rank, address in enumerate(addresses):
        slice_id, worker = divmod(rank, 2)
        vm = new_vm(f"llama-{slice_id}", HOSTS, worker, MEGASCALE_NUM_SLICES=2, MEGASCALE_SLICE_ID=slice_id)
        Agent(coordinator, f"vm-{rank}", "--tpu-vm", "--ports", ports(address), env=vm.env)
    coordinator.wait_for_agents(4, "llama")

    result = coordinator.capture(job="llama")

    assert places(result) == [(rank, rank // 2, address) for rank, address in enumerate(addresses)]


def test_an_agent_waits_for_metadata_and_a_worker_without_one_is_missing(lab, new_vm):
    coordinator, addresses = Coordinator(lab), StandIn(lab, "--count", 2).addresses
    vm = new_vm("llama", HOSTS, 1)
    vm.outage = 4
    Agent(coordinator, "vm-1", "--tpu-vm", "--job", "train", "--ports", ports(*addresses), env=vm.env)
    coordinator.wait_for_agents(2)

    assert coordinator.capture().outcomes == ["missing", "missing", "captured", "captured"]


def test_metadata_is_read_only_when_asked_for(lab, new_vm):
    coordinator, vm = Coordinator(lab), new_vm("llama", HOSTS, 0)
    coordinator.agents([StandIn(lab).address], envs=[vm.env])

    assert coordinator.capture().status == 0
    assert vm.paths == []


@pytest.mark.parametrize(
    ("worker", "cause"),
    [
        ((), "this is not a TPU VM"),
        (("llama", HOSTS, 2), "names worker 2 of 2"),
        (("llama", ["w-0:7"], 0), "neither a host nor NAME:ID:IP"),
    ],
)
def test_an_agent_does_not_guess_its_place(lab, new_vm, worker, cause):
    result = Outcome(Agent(Coordinator(lab), "vm", "--tpu-vm", env=new_vm(*worker).env).process)

    assert result.status == 1 and cause in result.stderr, result


def test_the_cli_says_what_to_use_on_another_kind_of_vm(sliceprof, new_vm):
    result = sliceprof("doctor", "--tpu-vm", env=new_vm().env)

    assert result.status == 2 and "not a TPU VM; use --tpu NAME" in result.stderr, result


def test_the_installed_unit_is_valid_and_its_command_joins_the_job(lab, install, new_vm):
    coordinator, profiler, root = Coordinator(lab), StandIn(lab), lab.folder / "root"
    (lab.folder / "my token").write_text("lab-token-not-a-secret")

    flags = ["--ports", ports(profiler.address), "--token_file", lab.folder / "my token"]
    assert install("--coordinator", coordinator.url, *flags).status == 0

    assert (root / "etc/sliceprof/token-file").stat().st_mode & 0o777 == 0o640
    unit = (root / "etc/systemd/system/sliceprof-agent.service").read_text()
    settings = dict(line.split("=", 1) for line in unit.splitlines() if "=" in line)
    flags = (root / settings["EnvironmentFile"][1:]).read_text().removeprefix("AGENT_FLAGS=").strip('"\n')
    command = f" {settings['ExecStart']}".replace("$AGENT_FLAGS", flags)
    command = command.replace(" /", f" {root}/").replace("=/", f"={root}/")
    lab.spawn("agent", *command.split(), env=new_vm("llama", HOSTS[:1], 0).env)
    coordinator.wait_for_agents(1, "llama")
    assert coordinator.capture(job="llama").outcomes == ["captured"]

    moved = lab.folder / "sliceprof-agent.service"
    moved.write_text(unit.replace("ExecStart=", f"ExecStart={root}"))
    verdict = Outcome(lab.spawn("verify", need("systemd-analyze"), "verify", moved))
    assert verdict.status == 0 and "sliceprof" not in verdict.stderr, verdict


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--job", "train"], "no coordinator is given"),
        (["--coordinator=http://127.0.0.1:1", "--job", 'a "b"'], "special character"),
        (["--coordinator=http://127.0.0.1:1", "--token-file"], "names no file"),
    ],
)
def test_the_installer_refuses_bad_flags_before_it_changes_anything(lab, install, flags, cause):
    result = install(*flags)

    assert result.status == 2 and cause in result.stderr, result
    assert not (lab.folder / "root").exists()
