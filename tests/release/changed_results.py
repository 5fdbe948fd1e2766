"""The release's tests that a corrected result changes. Each must fail, and no other may."""

import pytest

CHANGED = {}


def pytest_collection_modifyitems(items):
    for item in items:
        if reason := CHANGED.get(item.nodeid.removeprefix("tests/")):
            item.add_marker(pytest.mark.xfail(reason=reason, strict=True))
