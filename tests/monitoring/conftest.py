from tests.lab.conftest import fork_server, lab  # noqa: F401
