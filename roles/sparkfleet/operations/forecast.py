"""What a host's earlier patch operations will have done. pyinfra prepares all before it runs the first."""

from dataclasses import dataclass, field

from pyinfra.api.host import Host

from sparkfleet.patches.local.actions import Update
from sparkfleet.patches.local.ledger import Record
from sparkfleet.patches.tree.files import File
from sparkfleet.patches.tree.views import Overlay, Tree


@dataclass
class Forecast:
    files: dict[str, File | None] = field(default_factory=dict)  # By absolute path, as trees may be nested.
    records: dict[str, list[Record]] = field(default_factory=dict)  # By root.
    changes: int = 0  # How many operations it holds.

    def view(self, root: str, tree: Tree) -> Tree:
        prefix = _prefix(root)
        inside = {
            path.removeprefix(prefix): file for path, file in self.files.items() if path.startswith(prefix)
        }
        return Overlay(tree, inside)

    def add(self, root: str, update: Update) -> None:
        for path, edit in update.series.changes.items():
            self.files[_prefix(root) + path] = edit.after
        self.records[root] = update.records
        self.changes += 1


@dataclass
class Memory:
    """What one run knows of a host's patch operations."""

    forecast: Forecast = field(default_factory=Forecast)
    shown: dict[str, str] = field(default_factory=dict)  # The diff that was printed, by operation.
    first_use: dict[tuple[str, str], str] = field(default_factory=dict)  # By root and patch, the operation.


def memory_of(host: Host) -> Memory:
    memory: Memory = host.connector_data.setdefault("sparkfleet_patches", Memory())
    return memory


def follows_other_changes(host: Host) -> bool:
    """Whether the host may be another one at this operation's turn than the forecast says."""
    if host.state.is_executing:
        return False
    return host.state.get_meta_for_host(host).ops_change > memory_of(host).forecast.changes


def _prefix(root: str) -> str:
    return root.rstrip("/") + "/"
