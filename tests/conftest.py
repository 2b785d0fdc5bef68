"""Sandbox fixtures for every test folder. tests/sandbox/lab.py says what a lab can do."""

import gc
from contextlib import ExitStack
from functools import cache

import pytest

from sparkfleet.sandbox import machine
from tests.sandbox.lab import await_removals, started

_obstacle = cache(machine.obstacle)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What the imports make stays, so the collector need never walk it."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if {"new_lab", "new_module_lab"} & set(item.fixturenames):
            item.add_marker(pytest.mark.sandbox)
        if item.get_closest_marker("sandbox"):
            item.add_marker(pytest.mark.slow)
    # Real vLLM keeps every core busy. The stream beside this one makes better use of the other tests' waits.
    items.sort(key=lambda item: item.path.name == "test_real_engine.py")


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    if item.get_closest_marker("sandbox") and (reason := _obstacle()):
        pytest.skip(reason)


@pytest.fixture(scope="session", autouse=True)
def _no_disk_is_left():
    yield
    await_removals()


def _lab_factory():
    with ExitStack() as stack:
        yield lambda *args, **options: stack.enter_context(started(*args, **options))


# Each is a function with the arguments of `started`; its labs last for one test, or for one module.
new_lab = pytest.fixture(_lab_factory, name="new_lab")
new_module_lab = pytest.fixture(_lab_factory, name="new_module_lab", scope="module")


@pytest.fixture
def borrow(request):
    """`borrow(snapshot)` is its lab, for a test that tidies up. If the test fails, the lab is rewound."""
    failures, borrowed = request.session.testsfailed, []

    def lend(snapshot):
        snapshot.lab.unused_snapshot = None
        borrowed.append(snapshot)
        return snapshot.lab

    yield lend
    if request.session.testsfailed > failures:
        for snapshot in borrowed:
            snapshot.rewind()
