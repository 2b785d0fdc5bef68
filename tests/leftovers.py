"""Empties, before each test, what the product remembers for as long as its process lives.

pyproject.toml loads this plugin. It imports nothing of ours, so the GPU tests run without the controller.
"""

import sys

import pytest

_REMEMBERED = {
    "sparkfleet.site.secrets": "_known",
    "sparkfleet_runtime.node.artifacts.hub": "_read",
    "sparkfleet_runtime.node.builds.digests": "_known",
    "sparkfleet_runtime.node.system.gpu": "_hung",
}


@pytest.fixture(autouse=True)
def nothing_is_remembered():
    for module, name in _REMEMBERED.items():
        if module in sys.modules:
            getattr(sys.modules[module], name).clear()
