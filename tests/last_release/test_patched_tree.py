"""A tree that the last release patched, moved since with its patches to another folder."""

import json

import pytest

from sparkfleet.patches.local import state
from tests.last_release import patched_tree
from tests.last_release.patched_tree import PATCHES
from tests.last_release.stored import is_within, unpack
from tests.patches.support import diff, refused, snapshot, sparkfleet, verdicts

JOURNAL = ".sparkfleet-patches"


@pytest.fixture
def tree(tmp_path, monkeypatch):
    monkeypatch.chdir(unpack("patched.tar.gz", tmp_path))
    return tmp_path / "tree"


def files_of(tree):
    """Without the folders' modes, which are the umask's."""
    return {path: found if found[0] is not False else "folder" for path, found in snapshot(tree).items()}


@pytest.fixture
def original(tmp_path):
    patched_tree.write_unpatched(tmp_path / "original")
    return files_of(tmp_path / "original/tree")


def test_its_journal_is_written_again_with_every_value_and_every_saved_file(tree):
    written = {path.name: path.read_bytes() for path in (tree / JOURNAL).iterdir()}
    applied, unfinished = state.load(tree / JOURNAL)
    again = {name: file.content for name, file in state.dump(applied, unfinished).items()}
    assert len(applied) == len(PATCHES)
    assert is_within(json.loads(written.pop(state.INDEX)), json.loads(again.pop(state.INDEX)))
    assert again == written


@pytest.mark.parametrize("command", ["check", "apply"])
def test_its_patches_count_as_applied_and_do_not_run_again(tree, command):
    before = snapshot(tree)
    assert verdicts(command, tree, *PATCHES) == ["applied"] * len(PATCHES)
    assert snapshot(tree) == before


def test_it_is_reverted_to_its_original_bytes_and_modes(tree, original):
    assert files_of(tree) != original
    assert sparkfleet("patch", "revert", tree, *PATCHES).exit_code == 0
    assert files_of(tree) == original


def test_it_is_reverted_after_a_new_patch_has_joined_its_journal(tree, original, tmp_path):
    (tmp_path / "new.diff").write_text(diff("vllm/added/kernel.py", "NEW = True\n", "NEW = 2\n"))
    assert verdicts("apply", tree, "new.diff") == ["applies"]
    assert sparkfleet("patch", "revert", tree, *PATCHES, "new.diff").exit_code == 0
    assert files_of(tree) == original


@pytest.mark.parametrize("command", ["check", "apply", "revert"])
def test_a_journal_of_a_newer_format_is_refused_by_name(tree, command):
    index = tree / JOURNAL / state.INDEX
    index.write_text(json.dumps(json.loads(index.read_text()) | {"format": 2}))
    before = snapshot(tree)
    assert f"{index} has format 2" in refused("patch", command, tree, *PATCHES)
    assert snapshot(tree) == before
