import shutil

import pytest

from tests.sandbox.snapshot import Snapshot
from tests.sync.support import MIB, Site, tiny_stack, write_model


@pytest.fixture(scope="session")
def pristine(tmp_path_factory):
    root = write_model(tmp_path_factory.mktemp("model"), ballast=4, size=6 * MIB)
    (root / "leer; größe $0").touch()
    return root


@pytest.fixture
def model(pristine, tmp_path):
    return shutil.copytree(pristine, tmp_path / "my model")


@pytest.fixture(scope="module")
def bare(new_module_lab, tmp_path_factory):
    stack = tiny_stack(tmp_path_factory.mktemp("stack"))
    return Snapshot(new_module_lab(variables={"sparkfleet_stack": stack}))


@pytest.fixture
def lab(bare, borrow):
    return borrow(bare)


@pytest.fixture
def site(lab, tmp_path):
    yield Site(lab, tmp_path / "cache")
    lab.shape(None)
