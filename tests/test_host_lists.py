"""`--service_addr` as people type and save it, completions, and the short help."""

import json
import subprocess

import pytest
from harness import StandIn, free_port


@pytest.fixture
def hosts(lab):
    return StandIn(lab, "--count", 3).addresses


def checked(sliceprof, *flags, **options):
    result = sliceprof("doctor", "--json", *flags, **options)
    assert result.status == 0, result
    return [target["address"] for target in result.json["targets"]]


def test_no_host_is_dropped_when_the_flag_is_repeated_or_the_shell_expands_a_range(sliceprof, hosts):
    assert checked(sliceprof, *(f"--service_addr={host}" for host in hosts)) == hosts
    assert checked(sliceprof, "--service_addr", *hosts) == hosts
    assert (
        checked(sliceprof, "--service_addr", hosts[0], *(f"--workers_list={host}" for host in hosts)) == hosts
    )


def test_a_range_gives_its_hosts_in_order(sliceprof):
    port = free_port()
    result = sliceprof("doctor", "--json", "--service_addr", f"127.0.0.{{9..11}}:{port}")

    assert [target["address"] for target in result.json["targets"]] == [
        f"127.0.0.{n}:{port}" for n in (9, 10, 11)
    ]


@pytest.mark.parametrize(
    "save",
    [
        lambda hosts: "\n".join(hosts).encode(),
        lambda hosts: ("# slice 0\r\n\r\n" + "  # up\r\n".join(hosts) + "\r\n").encode("utf-8-sig"),
        lambda hosts: "\r\n".join(hosts).encode("utf-16"),
        lambda hosts: ";".join(hosts).encode(),
        lambda hosts: json.dumps(hosts, indent=2).encode(),
        lambda hosts: "".join(f'"{host}" slots=8\n' for host in hosts).encode(),
    ],
    ids=["plain", "notepad", "powershell", "gcloud", "json", "mpi"],
)
def test_a_file_is_read_as_it_was_saved(lab, sliceprof, hosts, save):
    (lab.folder / "my hosts").write_bytes(save(hosts))

    assert checked(sliceprof, "--service_addr=@~/my hosts", env={"HOME": str(lab.folder)}) == hosts


def test_bare_hosts_on_standard_input_take_the_ports(sliceprof, hosts):
    ports = ",".join(host.split(":")[1] for host in hosts)

    assert checked(sliceprof, "--service_addr", "@-", "--ports", ports, stdin=b"127.0.0.1\n") == hosts


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (None, "No such file"),
        ("# none yet\n", "names none"),
        ("127.0.0.1:1\n\n127.0.0.2\n", 'line 3: address "127.0.0.2" has no port'),
        ("127.0.0.{3..1}:1\n", 'line 1: "127.0.0.{3..1}:1" has a bad range'),
    ],
)
def test_a_bad_file_is_named_with_its_line(lab, sliceprof, text, words):
    file = lab.folder / "hosts.txt"
    if text:
        file.write_text(text)

    result = sliceprof("doctor", "--service_addr", f"@{file}")

    assert result.status == 2 and str(file) in result.stderr and words in result.stderr, result


def test_bash_completes_a_flag(sliceprof):
    ask = "COMP_WORDS=(sliceprof capture --ste) COMP_CWORD=2; _sliceprof sliceprof --ste capture"
    script = sliceprof("completions", "bash").stdout + ask + "; echo $COMPREPLY"

    assert subprocess.run(["bash"], input=script, capture_output=True, text=True).stdout == "--steps\n"
    assert all("service-addr" in sliceprof("completions", shell).stdout for shell in ["zsh", "fish"])


def test_the_short_help_fits_a_screen_and_begins_with_what_to_capture(sliceprof):
    short, whole = (sliceprof("capture", flag, env={"COLUMNS": "100"}).stdout for flag in ["-h", "--help"])

    assert len(short.splitlines()) <= 32 and short.partition("Options:")[2].split()[0] == "--service-addr"
    assert "--nsys-session" in whole and "--nsys-session" not in short
