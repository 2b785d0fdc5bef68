import shutil
from functools import cache

import pytest

from sparkfleet.synth import synthesize
from tests.artifact.support import SMALL


@pytest.fixture(scope="session")
def sound(tmp_path_factory):
    """layout -> a small artifact that tests share, and so must not change."""
    return cache(lambda layout: synthesize(tmp_path_factory.mktemp("sound"), layout, **SMALL))


@pytest.fixture
def copy(sound, tmp_path):
    """layout -> a small artifact to damage."""
    return lambda layout: shutil.copytree(sound(layout), tmp_path / "a [model] folder")


@pytest.fixture
def hybrid(copy):
    return copy("hybrid")
