"""Marks each test with what it needs, as its fixtures tell, so that `-m quick` needs no upkeep, and marks the cases that `make test` leaves out."""

import collections
import inspect
import zlib

import pytest

# `docker` and `kubernetes` are here too, since a parameter names them without their own fixtures.
NEEDS = {
    "engine": "engine",
    "docker": "engine",
    "bubblewrap": "bubblewrap",
    "cluster": "cluster",
    "kubernetes": "cluster",
    "services": "queue",
    "index": "installer",
    "upstream": "installer",
    "channel": "installer",
    "gateway": "installer",
    "wheel": "packaging",
}


def needs_of(fixtures):
    return {NEEDS[name] for name in fixtures if name in NEEDS}


def marks_of(item):
    return {mark.name for mark in item.iter_markers()}


def named_by_parameters(item):
    """The fixtures that `getfixturevalue` may be asked for: `docker` for the parameter `docker-plain`."""
    parameters = dict(item.callspec.params) if hasattr(item, "callspec") else {}
    if "request" not in inspect.signature(item.function).parameters:
        # The test's own parameters are then only data.
        for mark in item.iter_markers("parametrize"):
            names = mark.args[0] if mark.args else mark.kwargs["argnames"]
            for name in names.split(",") if isinstance(names, str) else names:
                if not mark.kwargs.get("indirect"):
                    parameters.pop(name.strip(), None)
    return [value.partition("-")[0] for value in parameters.values() if isinstance(value, str)]


def pytest_itemcollected(item):
    for need in needs_of([*item.fixturenames, *named_by_parameters(item)]):
        item.add_marker(need)
    if marks_of(item).isdisjoint(NEEDS.values()):
        item.add_marker("quick")


# Before pytest's own, which selects by mark.
@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A pod costs far more than a container. So of a test's cases that also run on Docker, only one is usual on Kubernetes."""
    ids, twins = {item.nodeid for item in items}, collections.defaultdict(list)
    for item in items:
        test, _, case = item.nodeid.partition("[")
        on_docker = f"{test}[{case.replace('kubernetes', 'docker')}"
        if "cluster" in marks_of(item) and "kubernetes" in case and on_docker in ids:
            twins[test].append(item)
    for test, cases in twins.items():
        # Not always the first, or plain exec would never be the one.
        for number, item in enumerate(cases):
            if number != zlib.crc32(test.encode()) % len(cases):
                item.add_marker("thorough")


@pytest.fixture(autouse=True)
def _is_marked_with_all_it_used(request):
    yield
    unmarked = needs_of(request.fixturenames) - marks_of(request.node)
    assert not unmarked, f"this test got a fixture by name; give it the marks {sorted(unmarked)}"
