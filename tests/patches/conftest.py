import pytest

from tests.patches.support import CORE, make_tree


@pytest.fixture(autouse=True)
def no_switch(monkeypatch):
    monkeypatch.delenv("VLLM_PATCH_B12X_C128A_ALIGNMENT", raising=False)


@pytest.fixture
def root(tmp_path):
    return make_tree(tmp_path / "site packages", {"pkg/__init__.py": "", "pkg/core.py": CORE})


@pytest.fixture
def save(tmp_path):
    """Writes a patch file, outside the tree."""
    return lambda name, content: make_tree(tmp_path / "patches", {name: content}) / name
