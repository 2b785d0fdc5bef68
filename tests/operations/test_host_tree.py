"""A tree that is read through calls is the same to a patch as a folder on this machine."""

import os
from pathlib import Path
from types import SimpleNamespace

import pytest

from sparkfleet.operations import sparse_copy
from sparkfleet.operations.host_tree import HostTree
from sparkfleet.patches.tree.conflict import Conflict
from sparkfleet.patches.tree.views import Folder
from sparkfleet_runtime.errors import InputError
from sparkfleet_runtime.node.trees import reading
from tests.patches.support import make_tree, snapshot

FILES = {f"pkg{a}/sub{b}/deep/é {b}.py": f"N = {a}{b}\n" for a in range(5) for b in range(6)}


class Direct:
    """Makes each call in this process."""

    host = SimpleNamespace(name="host", connector=None)

    def __init__(self):
        self.calls = []

    def call(self, function, root, *args):
        self.calls.append(function.__name__)
        return function(Path(root), *args)


@pytest.fixture
def root(tmp_path):
    make_tree(tmp_path / "outside", {"far.py": "FAR = 1\n"})
    root = make_tree(tmp_path / "tree", {**FILES, ".git/HEAD": "", "pkg0/__pycache__/a.pyc": "", "a.py": ""})
    (root / "near").symlink_to("pkg1")
    (root / "near.py").symlink_to("a.py")
    (root / "far").symlink_to(tmp_path / "outside")
    (root / "far.py").symlink_to(tmp_path / "outside/far.py")
    (root / "dangling").symlink_to("nothing")
    return root


def seen(tree, path):
    try:
        content = tree.read(path)
    except Conflict as conflict:
        content = str(conflict)
    return content, tree.has_folder(path), tree.names(path)


def test_it_answers_as_a_folder_does_in_few_listings(root, monkeypatch):
    monkeypatch.setattr(reading, "_MOST_NAMES", 30)
    errands = Direct()
    tree = HostTree(errands, str(root))
    paths = [*FILES, *map(os.path.dirname, FILES), "a.py", "a.py/b", "none", "pkg0/none/b.py", "../a.py"]
    paths += ["near", "near/sub0/deep/é 0.py", "near.py", "far/far.py", "far/new.py", "far.py", "dangling"]
    assert [seen(tree, path) for path in paths] == [seen(Folder(root), path) for path in paths]
    assert (tree.names(), tree.has_folder(".git")) == (Folder(root).names(), True)
    assert 1 < errands.calls.count("listings") < 10


def export(root, folder):
    tree = HostTree(Direct(), str(root))
    folder.mkdir()
    tree.copy.settle(str(folder), lambda: tree.export(folder))
    return snapshot(folder)


def test_where_reads_do_not_show_a_script_gets_the_whole_tree_up_to_a_limit(root, tmp_path, monkeypatch):
    monkeypatch.setattr(sparse_copy, "SMALL_TREE", 0)
    (tmp_path / "local").mkdir()
    Folder(root).export(tmp_path / "local")
    monkeypatch.setattr(sparse_copy, "_was_read", lambda path: False)
    assert export(root, tmp_path / "whole") == snapshot(tmp_path / "local")

    monkeypatch.setattr(sparse_copy, "LARGEST_COPY", 100)
    with pytest.raises(InputError, match="noatime"):
        export(root, tmp_path / "refused")
