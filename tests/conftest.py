import collections
import os
import signal

import pytest
from harness import CannotRunHereError, JaxJob, Lab, MissingToolError, Outcome, need
from playwright.sync_api import sync_playwright
from recordings import Recording


def pytest_configure():
    """A shell starts a background command with SIGINT ignored, and every job of a test would inherit that."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_itemcollected(item):
    if "recording" in item.fixturenames or item.path.parent.name == "live":
        item.add_marker("live")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Tests that share a module's fixture go to one worker, and the others to whichever is free.

    Those groups are long and compute, and the others are short and mostly wait. So the groups are spread
    over the first part of the run, where they neither all start at once nor leave one worker to end alone.
    """
    if not hasattr(config, "workerinput"):
        return
    groups, singles = collections.defaultdict(list), []
    for item in items:
        if any(found[-1].scope == "module" for found in item._fixtureinfo.name2fixturedefs.values()):
            item.add_marker(pytest.mark.xdist_group(item.path.stem))
            groups[item.path].append(item)
        else:
            singles.append(item)
    place = {item: n / len(singles) for n, item in enumerate(singles)}
    place |= {item: n / len(groups) / 2 for n, group in enumerate(groups.values()) for item in group}
    items.sort(key=place.get)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """A missing program skips a test. Under CI a skip fails, unless this machine cannot run the test."""
    report = yield
    if call.excinfo and call.excinfo.errisinstance(MissingToolError):
        report.outcome, report.longrepr = "skipped", (str(item.path), 0, str(call.excinfo.value))
    is_excused = call.excinfo and call.excinfo.errisinstance(CannotRunHereError)
    if report.skipped and os.environ.get("CI") and not is_excused:
        report.outcome, report.longrepr = "failed", f"skipped under CI: {report.longrepr}"
    return report


@pytest.hookimpl(trylast=True)
def pytest_unconfigure(config):
    """The last thing that a run says is what it left out, and why."""
    terminal = config.pluginmanager.get_plugin("terminalreporter")
    if not terminal or not terminal.stats or hasattr(config, "workerinput"):
        return
    skipped = collections.defaultdict(collections.Counter)
    for report in terminal.stats.get("skipped", []):
        skipped[report.longrepr[2].removeprefix("Skipped: ")][report.nodeid.partition("::")[0]] += 1
    terminal.write_line("Skipped:" if skipped else "Nothing was skipped.")
    for reason, files in skipped.items():
        terminal.write_line(
            f"  {reason}: " + ", ".join(f"{count} in {file}" for file, count in files.items())
        )


@pytest.fixture
def lab(tmp_path):
    with Lab(tmp_path) as lab:
        yield lab
    logs = {process.stem.name: process.stderr for process in lab.processes}
    for name, log in logs.items():
        print(f"--- {name}\n{log[-1500:]}")  # shown for a test that failed
    assert not [name for name, log in logs.items() if "panicked at" in log]


@pytest.fixture
def sliceprof(lab):
    """Runs the binary to its end."""
    return lambda *args, **options: Outcome.of(lab, *args, **options)


@pytest.fixture
def direct(lab, sliceprof):
    """Captures 300 ms of the given addresses into `lab.folder / "logs"`."""

    def capture(addresses, *flags, **options):
        target = ["--service_addr", ",".join(addresses), "--logdir", lab.folder / "logs"]
        length = [] if {"--duration", "--steps"} & set(flags) else ["--duration_ms", 300]
        return sliceprof("capture", *target, *length, "--json", *flags, **options)

    return capture


@pytest.fixture
def recording(tmp_path):
    """Unpacks one of tests/fixtures/recordings."""
    return lambda name: Recording(name, tmp_path)


@pytest.fixture
def replay(recording, sliceprof):
    """A recording's truth, and the report on its session."""

    def run(name):
        recorded = recording(name)
        result = sliceprof("report", recorded.session, "--json")
        assert result.stdout, result
        return recorded.truth, result.json

    return run


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=need("chromium"), args=["--no-proxy-server"])


@pytest.fixture(scope="module")
def jax_job(tmp_path_factory):
    """Four real JAX processes whose clocks are wrong by up to 100 ms."""
    with Lab(tmp_path_factory.mktemp("jax")) as lab:
        yield JaxJob(lab, 4, clock_errors_ms=[0, 40, -25, 100])
