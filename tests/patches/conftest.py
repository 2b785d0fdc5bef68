import pytest

from tests.patches.labs import WAIT, Lab, use_index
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


@pytest.fixture
def lab(tmp_path, monkeypatch):
    """Its index has vllm 1.0."""
    lab = Lab(tmp_path / "my lab")
    lab.wheels.mkdir()
    use_index(lab.wheels, monkeypatch)
    lab.release("1.0", {"vllm/wait.py": WAIT})
    monkeypatch.chdir(lab.folder)
    return lab
