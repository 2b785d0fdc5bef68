"""Where things lie on a node."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

USER = "sparkfleet"
BUILDER = "sparkfleet-build"  # compiles forks, whose build scripts are other people's code
MARK = ".sparkfleet-complete"
RUN = Path("/run/sparkfleet")  # what must not outlive a boot


@dataclass(frozen=True)
class Layout:
    root: Path

    def release(self, id: str) -> Path:
        return self.root / "releases" / id

    def artifact(self, id: str) -> Path:
        return self.root / "artifacts" / id

    @property
    def cache(self) -> Path:
        """The service user's home, and the only folder that it may write."""
        return self.root / "cache"

    @property
    def package_cache(self) -> Path:
        return self.root / "builds/uv-cache"

    @property
    def logs(self) -> Path:
        return self.root / "logs"

    @property
    def secrets(self) -> Path:
        return self.root / "secrets"

    @cached_property
    def state(self) -> Path:
        return self.root / "state.json"

    @cached_property
    def proof(self) -> Path:
        return self.root / "proof.json"

    @cached_property
    def agent(self) -> Path:
        return self.root / "agent.pyz"

    @staticmethod
    def is_complete(folder: Path) -> bool:
        return (folder / MARK).exists()
