"""A stored plan is reused only if it is whole, and was made by this very code."""

import shutil
from pathlib import Path

import pytest

from sparkfleet.patches.kinds.catalog import load_file
from sparkfleet.patches.stacks import plan_cache
from tests.patches.support import RAISE, RAISED, make_tree


@pytest.fixture
def plan(root, save, tmp_path, monkeypatch):
    """Plans once, then changes the tree, so that `applies` can only come from the stored plan."""
    monkeypatch.setenv("SPARKFLEET_CACHE", str(tmp_path / "cache"))
    patch = load_file(save("fix.diff", RAISE), "fix.diff")

    def verdict():
        [(outcome, _)] = plan_cache.plan(root, [patch], "aarch64")
        return outcome.verdict

    assert verdict() == "applies"
    make_tree(root, {"pkg/core.py": RAISED})
    return verdict


def test_another_versions_plan_is_not_reused(plan, tmp_path, monkeypatch):
    code = shutil.copytree(Path(plan_cache.__file__).parents[1], tmp_path / "code")
    monkeypatch.setattr(plan_cache, "__file__", str(code / "stacks/plan_cache.py"))
    assert plan() == "applies"
    make_tree(code, {"kinds/diffs/replay.py": "# Another version.\n"})
    assert plan() == "applied"


def test_a_damaged_plan_is_made_again(plan, tmp_path):
    [stored] = (tmp_path / "cache/patches").iterdir()
    stored.write_bytes(stored.read_bytes().replace(b"core.py", b"cure.py"))
    assert plan() == "applied"
