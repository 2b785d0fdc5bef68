"""A node as sparkfleet left it before there was a fast launch: tests/data/older_node, written by 81a876b."""

import json
import os
import shutil
from pathlib import Path

import pytest

from sparkfleet.site.engine_flags import last_value
from sparkfleet_runtime.node import files, state
from sparkfleet_runtime.node.builds import stamps
from sparkfleet_runtime.node.fabric import environment
from sparkfleet_runtime.node.layout import MARK, Layout
from sparkfleet_runtime.node.serving import launch, report, staged
from sparkfleet_runtime.node.state import launch_part

STORED = Path(__file__).parents[1] / "data/older_node"


@pytest.fixture
def layout(tmp_path, monkeypatch):
    read = files.read
    # The stamps were made without a driver.
    monkeypatch.setattr(files, "read", lambda path: None if str(path).startswith("/sys") else read(path))
    layout = Layout(shutil.copytree(STORED, tmp_path / "root"))
    for folder in (layout.release("release"), layout.artifact("artifact"), layout.cache):
        files.write(folder / MARK, "")
    return layout


def test_its_deployment_is_the_same_launch_to_go_back_to(layout):
    current = json.loads((STORED / "state.json").read_text())["current"]
    del current["token"], current["answers"]
    assert launch_part(state.read(layout)["current"]) == current


def test_its_rank_starts_as_it_did_with_the_backend_that_passed(layout, monkeypatch):
    started = []
    monkeypatch.setattr(staged, "lacking", lambda *_: [])  # Of that node, only the records are kept here.
    monkeypatch.setattr(launch, "own_rank", lambda *_: 1)
    monkeypatch.setattr(report, "load", lambda _: {"token": state.read(layout)["current"]["token"]})
    monkeypatch.setattr(environment, "for_rank", lambda *_: {})
    monkeypatch.setattr(os, "execve", lambda _, *call: started.extend(call))
    monkeypatch.chdir(layout.root)
    launch.main(layout, [])
    words, variables = started
    assert words[words.index("--headless") + 1 :] == state.read(layout)["current"]["args"]
    assert (variables["SPARKFLEET_BACKEND"], "SPARKFLEET_TUNING" in variables) == ("fused", False)


def test_its_stamps_outlast_a_new_one(layout):
    path = layout.release("release") / "checks.json"
    before = json.loads(path.read_text())["passed"]
    current = launch_part(state.read(layout)["current"])
    stamps.record(layout, current, "engine", {"state": "passed", "text": "new", "backend": None})
    after = json.loads(path.read_text())["passed"]
    assert all(stamp.items() <= after[key].items() for key, stamp in before.items())
    assert len(after) == len(before) + 1


def test_a_host_that_its_stack_gave_does_not_open_the_api(layout):
    stored = state.read(layout)["current"]
    stored["args"] += ["--host", "0.0.0.0"]
    assert last_value(launch.command(layout, stored, 0), "--host") == "127.0.0.1"
