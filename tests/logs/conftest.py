from tests.site.conftest import fork_server  # noqa: F401
