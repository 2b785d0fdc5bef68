"""The node's check `flags`, against official vLLM where it finds a GPU."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from sparkfleet.site import engine_flags
from sparkfleet_runtime.node.layout import Layout
from sparkfleet_runtime.node.serving.launch import command
from tests.gpu import launches

pytestmark = pytest.mark.gpu

LAUNCH = {
    "release": "here",
    "addresses": ["127.0.0.1"] * 4,
    "served_name": "glm",
    "api_host": "127.0.0.1",
    "api_port": 8000,
    "master_port": 29501,
    "args": [],
}


def refusals(arguments):
    base = command(Layout(Path("/nonexistent")), LAUNCH, 0, Path("/nonexistent"))[1:]
    flags = [flag.words for flag in engine_flags.parse(arguments)]
    argv = [sys.executable, "-m", "sparkfleet_runtime.plugin.flags", json.dumps([base, flags])]
    return json.loads(subprocess.check_output(argv).splitlines()[-1])["refusals"]


def test_it_takes_the_default_launch():
    assert refusals(launches.arguments()) == []


def test_it_names_each_wrong_flag():
    misspelt, wrong = refusals([*launches.arguments(), "--max-modle-len", "9", "--dtype", "fp9"])
    assert "--max-modle-len" in misspelt
    assert "fp9" in wrong
