"""The files of a rank 0 that the last release deployed twice. Of the model, only config.json is kept."""

import json
import re
import shlex
import sys
from importlib import import_module
from pathlib import Path

import pytest

from sparkfleet.cuda.wants import TUNING
from sparkfleet.fabric import netplan
from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.node import disk, fusions, state
from sparkfleet_runtime.node.artifacts import manifest, origins, survey
from sparkfleet_runtime.node.artifacts import store as artifacts
from sparkfleet_runtime.node.builds import release_record, releases, stamps
from sparkfleet_runtime.node.builds import store as builds
from sparkfleet_runtime.node.fabric import arp
from sparkfleet_runtime.node.layout import Layout
from sparkfleet_runtime.node.serving import control, keys, report, units
from sparkfleet_runtime.node.serving.parts import real_machine
from sparkfleet_runtime.node.state import launch_part
from tests.last_release.stored import API_KEY, HUB_MODEL, STORED, is_within, unpack

TUNING_PY = "venv/lib/python3.11/site-packages/vllm/tuning.py"


@pytest.fixture
def node(tmp_path, monkeypatch):
    """The node's /."""
    unpack("node.tar.gz", tmp_path)
    # They lead to the node's Python, which this machine may keep elsewhere.
    for python in tmp_path.glob("opt/sparkfleet/*/*/venv/bin/python"):
        python.unlink()
        python.symlink_to(sys.executable)
    monkeypatch.setattr(report, "_PATH", tmp_path / "run/sparkfleet/watch.json")
    monkeypatch.setattr(units, "_FOLDER", tmp_path / "etc/systemd/system")
    return tmp_path


@pytest.fixture
def layout(node):
    return Layout(node / "opt/sparkfleet")


def written(path):
    return json.loads(path.read_text())


def current(layout):
    return written(layout.root / "state.json")["current"]


def test_its_state_comes_through_with_both_launches(layout):
    stored = written(layout.root / "state.json")
    assert state.inspect(layout, disk) == (stored | {"format": 2, "terms": None, "abandoned": []}, [])
    for deployment in (stored["current"], stored["previous"]):
        proof = {"token": deployment["token"], "answers": deployment["answers"]}
        assert launch_part(deployment) | proof == deployment


def test_its_watchdog_and_its_key_are_known(node, layout, monkeypatch):
    monkeypatch.setattr(units, "watching", lambda: True)
    found = control.survey(real_machine(layout))
    assert is_within(written(node / "run/sparkfleet/watch.json"), found["watch"])
    assert found["key"] == keys.digest(API_KEY)


@pytest.mark.parametrize("unit", [units.SERVE, units.WATCH])
def test_its_unit_starts_a_module_that_the_agent_still_has(node, unit):
    command = re.search(r"^ExecStart=(.*)", units.installed()[unit], re.MULTILINE)[1]
    *_, agent, root, module = shlex.split(command)
    assert Path(agent) == Layout(Path(root)).agent
    assert callable(import_module(f"sparkfleet_runtime.node.{module}").main)


def test_its_files_under_etc_are_what_would_be_written_now(node):
    for path, text in TUNING.items():
        assert (node / path.lstrip("/")).read_text() == text

    own = (node / "etc/netplan/99-sparkfleet.yaml").read_text()
    addresses = netplan.own_addresses({"own_netplan": own})
    assert netplan.render(addresses, network_manager=True) == own

    rules = (node / arp.SYSCTLS.relative_to("/")).read_text()
    assert arp.render(re.findall(r"conf/(\w+)/arp_ignore", rules)) == rules


def test_the_record_of_each_environment_comes_through(layout):
    paths = list(layout.root.glob("*/*/release.json"))
    assert len(paths) == 3
    for path in paths:
        assert release_record.read(path.parent) == written(path)


def test_its_release_is_complete_and_its_patch_is_held_to_the_record(layout):
    id = current(layout)["release"]
    record = written(layout.release(id) / "release.json")
    found = releases.inspect(layout, id)
    assert (found["complete"], found["drift"]) == (True, {})
    assert (found["patches"], found["warnings"]) == (record["patches"], record["warnings"])

    (layout.release(id) / TUNING_PY).write_text("BLOCK = 64\n")
    patched = record["patched"]["vllm"]["files"]["vllm/tuning.py"]
    assert releases.inspect(layout, id)["drift"] == {TUNING_PY: patched}


def test_its_previous_release_is_ours_to_prune(layout):
    previous = written(layout.root / "state.json")["previous"]["release"]
    layout.logs.mkdir()
    assert releases.prune(layout, []) == [previous]


def test_its_stamps_outlast_a_new_one(layout):
    launch = launch_part(current(layout))
    path = layout.release(launch["release"]) / "checks.json"
    before = written(path)
    stamps.record(layout, launch, stamps.BACKEND, {"state": "passed", "text": "new", "backend": "fused"})
    assert is_within(before, written(path))
    assert len(written(path)["passed"]) == len(before["passed"]) + 1 == 2


def test_what_it_compiled_is_found_without_a_receipt(layout):
    assert builds.keys(layout) == ["fork"]
    assert builds.require(layout, "fork").read_text() == "compiled"


def test_its_fusions_come_through(layout):
    outcome = written(layout.root / "fusions/outcome.json")
    del outcome["format"]
    id = (layout.root / "fusions/current").readlink().parent.name
    assert fusions.survey(layout) == {"outcome": outcome, "current": id, "on": False}


def test_its_artifact_keeps_its_id_and_lacks_only_what_the_fixture_leaves_out(layout):
    id = current(layout)["artifact"]
    record = written(layout.artifact(id) / manifest.RECORD)
    assert manifest.read_record(layout.artifact(id)) == record

    left_out = sorted(record["files"].keys() - {"config.json"})
    assert artifacts.inspect(layout, id) == {"complete": True, "drifted": left_out}
    assert artifacts.verify(layout, id) == left_out


def test_its_note_of_a_hub_revision_comes_through(layout):
    (note,) = layout.root.glob("artifacts/.origins/*.json")
    assert origins.recall(layout, HUB_MODEL) == written(note)


def test_the_controllers_note_of_the_model_comes_through_and_vouches_for_no_other_folder(layout):
    note = manifest.read_versioned(STORED / "model-note.json")
    assert note == written(STORED / "model-note.json")
    id = current(layout)["artifact"]
    assert manifest.identify(note["files"]) == id
    assert survey.look(str(layout.artifact(id)), note, [])["problems"]


@pytest.mark.parametrize(
    ("pattern", "key", "read"),
    [
        ("state.json", "format", lambda layout, _: state.read(layout)),
        (
            "releases/*/release.json",
            "format",
            lambda layout, launch: releases.inspect(layout, launch["release"]),
        ),
        ("releases/*/checks.json", "format", lambda layout, launch: stamps.backend(layout, launch)),
        ("fusions/outcome.json", "format", lambda layout, _: fusions.survey(layout)),
        (
            f"artifacts/*/{manifest.RECORD}",
            "version",
            lambda layout, launch: artifacts.verify(layout, launch["artifact"]),
        ),
        ("artifacts/.origins/*.json", "version", lambda layout, _: origins.recall(layout, HUB_MODEL)),
    ],
)
def test_a_newer_format_is_refused_by_name(layout, pattern, key, read):
    launch = launch_part(current(layout))
    for path in layout.root.glob(pattern):
        path.write_text(json.dumps(written(path) | {key: 3}))
    with pytest.raises(SparkfleetError, match=rf"{re.escape(path.name)} has format 3.* Upgrade sparkfleet"):
        read(layout, launch)


def test_a_newer_note_on_the_controller_is_refused_by_name(tmp_path):
    note = tmp_path / "note.json"
    note.write_text(json.dumps(written(STORED / "model-note.json") | {"version": 2}))
    with pytest.raises(SparkfleetError, match=r"note\.json has format 2.* Upgrade sparkfleet"):
        manifest.read_versioned(note)
