"""A node's state on a real disk: its seal, its spare, and the way from format 1."""

import grp
import json
import os

import pytest

from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.node import copies, disk, state
from sparkfleet_runtime.node.layout import Layout
from sparkfleet_runtime.node.serving import decide
from tests.last_release.stored import unpack

DAMAGE = {
    "cut short": lambda path: path.write_bytes(path.read_bytes()[:200]),
    "deleted": lambda path: path.unlink(),
    "another port": lambda path: path.write_text(path.read_text().replace("8000", "8001")),
    "an older format": lambda path: path.write_text(path.read_text().replace('"format": 2', '"format": 1')),
    "a list": lambda path: path.write_text("[]"),
}


@pytest.fixture
def layout(tmp_path, monkeypatch):
    """As the last release left it. This machine lacks the service's group."""
    monkeypatch.setattr(copies, "USER", grp.getgrgid(os.getgid()).gr_name)
    return Layout(unpack("node.tar.gz", tmp_path) / "opt/sparkfleet")


def test_format_1_is_written_back_as_format_2_with_nothing_lost(layout):
    old = json.loads(layout.state.read_text())
    state.write(layout, state.read(layout), disk)
    assert state.inspect(layout, disk) == (old | {"format": 2, "terms": None, "abandoned": []}, [])
    assert {path.stat().st_mode & 0o777 for path in layout.root.glob("state*.json")} == {0o640}


@pytest.mark.parametrize(("has_served", "wanted"), [(True, "running"), (False, "stopped")])
def test_a_trial_that_the_last_release_left_unproved_is_undone(layout, has_served, wanted):
    old = json.loads(layout.state.read_text())
    old |= {"trial": old["previous"], "previous": None, "current": old["current"] if has_served else None}
    layout.state.write_text(json.dumps(old))
    stored = state.read(layout)
    assert stored["trial"] == old["trial"]
    settled = decide.settled(stored, decide.forgotten(old["trial"]["token"]))
    assert (settled["current"], settled["trial"], settled["wanted"]) == (old["current"], None, wanted)


@pytest.mark.parametrize("name", ["state.json", "state.spare.json"])
@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_one_damaged_copy_is_named_and_costs_nothing(layout, name, damage):
    before = state.read(layout)
    state.write(layout, before, disk)
    damage(layout.root / name)
    found, [named] = state.inspect(layout, disk)
    assert found == before
    assert named.startswith(f"{layout.root / name} is ")


def test_a_newer_format_is_not_taken_for_damage(layout):
    state.write(layout, state.read(layout), disk)
    layout.state.write_text('{"format": 3}')
    with pytest.raises(SparkfleetError, match="Upgrade sparkfleet"):
        state.read(layout)
