"""Where a workspace lies, and its record of what it was opened from."""

import hashlib
import json
import os
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path

from sparkfleet.patches.stacks.series import Listed
from sparkfleet.patches.workspace.repository import BRANCH, Repository
from sparkfleet.site.project import lab_of
from sparkfleet.site.stack import Stack
from sparkfleet_runtime.errors import InputError
from sparkfleet_runtime.node import records
from sparkfleet_runtime.wording import some

FORMAT = 1
_RECORD = ".git/sparkfleet.json"


@dataclass(frozen=True)
class Record:
    stack: str  # Its path from the workspace, so that the lab can move.
    source: str
    pins: list[str]  # The bump that saving makes, if any.
    inputs: str  # The hash of the source and its patches, as the stack had them.
    upstream: str  # The commit that holds the source.
    head: str  # The commit that sparkfleet left checked out.
    partial: list[str]  # The diffs that hold more than their commits, such as changes to tests.


class Workspace:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.repository = Repository(folder)

    @classmethod
    def of(cls, stack: Stack, source: str) -> "Workspace":
        return cls(edits_folder(stack.path.parent) / f"{stack.name}-{source}")

    @property
    def exists(self) -> bool:
        return (self.folder / _RECORD).exists()

    @property
    def record(self) -> Record:
        path = self.folder / _RECORD
        try:
            stored = records.read(path, FORMAT)
            return Record(**{key: value for key, value in stored.items() if key != "format"})
        except (records.Damaged, TypeError):
            raise InputError(f"{path} is damaged. Move {self.folder} away, and open it again.") from None

    def remember(self, record: Record) -> None:
        records.write(self.folder / _RECORD, {"format": FORMAT, **asdict(record)})

    @property
    def stack_path(self) -> Path:
        return Path(os.path.normpath(self.folder / self.record.stack))

    @property
    def has_work(self) -> bool:
        """Whether opening it anew would lose something."""
        repository = self.repository
        if repository.is_rebasing or repository.is_dirty:
            return True
        return repository.branch != BRANCH or repository.head != self.record.head


def edits_folder(stacks: Path) -> Path:
    return lab_of(stacks) / "edits"


def inputs_hash(stack: Stack, source: str, listed: Iterable[Listed]) -> str:
    patches = [(item.patch.name, item.patch.digest) for item in listed]
    inputs = [stack.machine, stack.sources[source].model_dump(), patches]
    return hashlib.sha256(json.dumps(inputs).encode()).hexdigest()


def around(folder: Path) -> Workspace | None:
    """The workspace that a folder lies in."""
    workspaces = map(Workspace, (folder, *folder.parents))
    return next((workspace for workspace in workspaces if workspace.exists), None)


def choose(edits: Path, stack: Path | None, source: str | None) -> Workspace:
    """The one workspace of a lab that has something to save."""
    found = []
    for folder in sorted(edits.glob("*")):
        workspace = Workspace(folder)
        if not workspace.exists or (source and source != workspace.record.source):
            continue
        if stack is None or os.path.realpath(stack) == os.path.realpath(workspace.stack_path):
            found.append(workspace)
    if not found:
        raise InputError(
            f"{source or 'No source'} is {'not ' if source else ''}open in {edits}. "
            f"Run `sparkfleet patch edit {source or 'SOURCE'}` first, or name the stack with --stack."
        )
    busy = [workspace for workspace in found if workspace.has_work or workspace.record.pins]
    if len(busy) > 1:
        names = some(workspace.folder.name for workspace in busy)
        raise InputError(f"{edits} has work in {names}. Run this in one of them, or name source and stack.")
    return (busy or found)[0]
