from pathlib import Path

from tests.plugin import official


def pytest_runtest_teardown(nextitem):
    """The process that holds vLLM's imports takes much memory, so it ends with this folder's tests."""
    if not nextitem or nextitem.path.parent != Path(__file__).parent:
        official.stop()
