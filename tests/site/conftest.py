import pytest

from tests.site.fork_server import ForkServer
from tests.site.project import Project


@pytest.fixture(scope="session")
def fork_server():
    server = ForkServer()
    yield server
    server.stop()


@pytest.fixture
def project(tmp_path, fork_server):
    return Project(tmp_path, fork_server)
