"""What each reader makes of a damaged record, and the file operations that they share."""

import json
import py_compile
import stat

import pytest

from sparkfleet.patches.local import state as journal
from sparkfleet_runtime.errors import InputError
from sparkfleet_runtime.node import disk, files, fusions, records, state
from sparkfleet_runtime.node.artifacts import manifest
from sparkfleet_runtime.node.builds import contents, release_record, stamps
from sparkfleet_runtime.node.layout import Layout
from tests.last_release.stored import unpack

DAMAGE = {
    "empty": b"",
    "cut short": b'{"format": 1, "ver',
    "not text": b"\xff\x00\xfe",
    "a list": b"[]",
    "nested too deep": b"[" * 100_000,
    "no format": b"{}",
    "a format in quotes": b'{"format": "2", "version": "2"}',
    "no fields": b'{"format": 1, "version": 1}',
}
damaged = pytest.mark.parametrize("content", DAMAGE.values(), ids=DAMAGE)


@pytest.fixture
def layout(tmp_path):
    return Layout(unpack("node.tar.gz", tmp_path) / "opt/sparkfleet")


@damaged
def test_a_record_that_can_be_worked_out_again_counts_as_missing(layout, content):
    launch = state.read(layout)["current"]
    release = layout.release(launch["release"])
    artifact = layout.artifact(launch["artifact"])
    for name in (release_record.NAME, contents.NAME, "checks.json"):
        (release / name).write_bytes(content)
    (artifact / manifest.RECORD).write_bytes(content)
    (layout.root / "fusions/outcome.json").write_bytes(content)

    assert release_record.read(release) is None
    assert not contents.has_sound_bytecode(release)
    assert stamps.find(layout, launch, stamps.BACKEND) is None
    assert manifest.read_record(artifact) is None
    assert fusions.survey(layout)["outcome"] is None


@damaged
def test_a_record_that_nothing_can_replace_is_named_as_damaged(tmp_path, content):
    (tmp_path / "state.json").write_bytes(content)
    stored = state.inspect(Layout(tmp_path), disk)
    assert stored.state is None
    assert stored.damage[0].startswith(f"{tmp_path}/state.json is damaged (")
    with pytest.raises(InputError, match=r"state\.json is damaged .* Reinstall the package"):
        journal.load(tmp_path)


def test_a_record_that_an_editor_saved_with_a_byte_order_mark_is_read(tmp_path):
    (tmp_path / "record.json").write_text('{"format": 1}', encoding="utf-8-sig")
    assert records.read(tmp_path / "record.json", 1) == {"format": 1}


def test_writing_replaces_the_file_and_leaves_its_other_links_and_no_draft(tmp_path):
    path = tmp_path / "record.json"
    records.write(path, {"format": 1, "serial": 1})
    (tmp_path / "link").hardlink_to(path)
    records.write(path, {"format": 1, "serial": 2}, mode=0o640)

    assert {file.name: json.loads(file.read_text())["serial"] for file in tmp_path.iterdir()} == {
        "record.json": 2,
        "link": 1,
    }
    assert stat.S_IMODE(path.stat().st_mode) == 0o640


def test_bytecode_is_dropped_for_that_file_alone_whatever_its_name(tmp_path):
    compiled = {}
    for name in ("[a].py", "a.py"):
        (tmp_path / name).touch()
        compiled[name] = py_compile.compile(tmp_path / name)
    assert list(map(str, files.drop_bytecode(tmp_path / "[a].py"))) == [compiled["[a].py"]]
    assert list(map(str, tmp_path.rglob("*.pyc"))) == [compiled["a.py"]]
