"""Gives each test that takes `entry` every entry that it applies to."""

import pytest

from tests.contract.entry import FAMILIES, load_entries


def pytest_configure(config):
    config.addinivalue_line("markers", "entries(where): run for the contract entries that satisfy the predicate")
    config.addinivalue_line("markers", "new_variant: compiles more kernels, so is slow unless the entry is thorough")


def pytest_generate_tests(metafunc):
    if "entry" in metafunc.fixturenames:
        marker = metafunc.definition.get_closest_marker("entries")
        entries = [entry for family in FAMILIES for entry in load_entries(family)]
        entries = [entry for entry in entries if marker is None or marker.kwargs["where"](entry)]
        metafunc.parametrize("entry", entries, ids=[entry.name for entry in entries])


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        entry, backend = parameters.get("entry"), parameters.get("backend")
        if not hasattr(entry, "exempt"):
            continue
        test = item.originalname.removeprefix("test_")
        if reason := entry.exempt.get(test) or entry.exempt.get(f"{test}:{backend}"):
            item.add_marker(pytest.mark.skip(reason=reason))
        if item.get_closest_marker("new_variant") and not entry.thorough and backend != "reference":
            item.add_marker(pytest.mark.slow)
