import pytest

from tests.forks import Forks
from tests.site.project import Project


@pytest.fixture(scope="session")
def fork_server():
    return Forks("tests.site.pyinfra_imports")


@pytest.fixture
def project(tmp_path, fork_server):
    return Project(tmp_path, fork_server)
