"""The real pip, for tests that have the product run it many times. It spends most of a run on imports."""

from sparkfleet.packages import index
from tests.forks import Forks

_FORKS = Forks(
    "pip._internal.cli.main",
    "pip._internal.commands.configuration",
    "pip._internal.commands.download",
    "pip._internal.network.session",
    "pip._internal.resolution.resolvelib.resolver",
    "pip._internal.metadata.importlib",
)


def fork_pip(monkeypatch):
    monkeypatch.setattr(index, "_run_pip", _run)


def _run(arguments, environment):
    return _FORKS.run(["-m", "pip", *arguments], env=environment)
