"""The release's tests that a corrected result changes. Each must fail, and no other may."""

import pytest

PROBE = "A step is a run on the devices, so the probe of --steps has the device tracer on."
NO_MARKERS = "Steps come from program runs, so a job or session without markers has steps too."

CHANGED = {
    "test_steps_finds_short_and_long_steps_with_probes_that_are_not_published[10-1]": PROBE,
    "test_steps_finds_short_and_long_steps_with_probes_that_are_not_published[700-2]": PROBE,
    "test_with_no_step_markers_steps_names_the_annotation_to_add": NO_MARKERS,
    "test_sessions_that_cannot_be_compared_never_pass[new0-0 whole steps]": NO_MARKERS,
    "test_a_session_without_steps_still_gives_a_page": NO_MARKERS,
    "test_a_regression_exits_4_with_the_op_and_the_host_that_moved": (
        "compare lists the op that grew before the collective in which the others wait for it."
    ),
    "test_the_page_leads_with_the_finding_and_draws_the_wait": (
        "A finding need not be a late host, so the page's first heading is 'Hosts, step by step'."
    ),
    "test_names_from_traces_stay_text": (
        "The page's timeline draws the cause in a class of its own, where the test does not look for it."
    ),
    "test_the_charts_crds_are_what_the_binary_prints": (
        "The CRDs have gained the optional field freezeImmune and the backend stacks. "
        "The test compares all their text."
    ),
    "test_a_coordinator_waits_for_etcd_and_outlasts_its_restart": (
        "A save that fails ends the term before the lease lapses, and the test waits for that log line."
    ),
}


def pytest_collection_modifyitems(items):
    for item in items:
        if item.name in CHANGED:
            item.add_marker(pytest.mark.xfail(reason=CHANGED[item.name], strict=True))
