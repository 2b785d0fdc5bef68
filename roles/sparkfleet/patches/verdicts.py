"""What a patch is, and what planning one gives."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Protocol

from sparkfleet.patches.tree.files import ChangeSet, File
from sparkfleet.patches.tree.scratch import Scratch
from sparkfleet.patches.tree.views import Tree


class Verdict(StrEnum):
    APPLIES = "applies"
    APPLIED = "applied"
    NOT_NEEDED = "not-needed"
    NOT_APPLICABLE = "not-applicable"
    CONFLICT = "conflict"


@dataclass(frozen=True)
class Proposal:
    """A patch's own answer. `files` holds the wanted states; None deletes."""

    verdict: Verdict
    reason: str
    files: dict[str, File | None] = field(default_factory=dict)
    exact: bool = False  # Its line endings are meant. Otherwise each file gets its own back.


@dataclass(frozen=True)
class Outcome:
    """A patch's place in a planned series. Only `applies` comes with changes."""

    name: str
    verdict: Verdict
    reason: str
    changes: ChangeSet = field(default_factory=dict)
    detail: str = ""  # What a conflict shows of the tree.

    def as_json(self) -> dict[str, object]:
        found: dict[str, object] = {"name": self.name, "verdict": self.verdict.value, "reason": self.reason}
        found["files"] = sorted(self.changes)
        if self.detail:
            found["detail"] = self.detail
        return found


@dataclass(frozen=True)
class Target:
    """What a patch is planned against."""

    tree: Tree
    machine: str
    scratch: Scratch


class Patch(Protocol):
    @property
    def name(self) -> str:
        """The patch's name, as the operator wrote it."""

    @property
    def origin(self) -> str:
        """The bundled name or the absolute path: the same for every version of one patch."""

    @property
    def digest(self) -> str:
        """A hash that is the same for every copy of one version of the patch."""

    def plan(self, target: Target) -> Proposal:
        """Raises Conflict, or InputError if the tree does not hold the package at all."""
