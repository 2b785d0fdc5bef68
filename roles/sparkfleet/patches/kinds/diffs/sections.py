"""A section: what a diff says of one file."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum, auto


class Kind(Enum):
    EDIT = auto()
    CREATE = auto()
    DELETE = auto()
    RENAME = auto()
    COPY = auto()


@dataclass(frozen=True)
class Side:
    """The file before or after. Only git's diffs give a mode and a blob id."""

    path: str
    mode: int | None = None
    blob: str = ""

    def has_content(self, content: bytes) -> bool:
        """Whether the blob id, which may be shortened, is that of `content` in either of git's formats."""
        stored = b"blob %d\0" % len(content) + content
        ids = (hashlib.sha1(stored).hexdigest(), hashlib.sha256(stored).hexdigest())
        return any(full.startswith(self.blob) for full in ids)


@dataclass(frozen=True)
class Section:
    """Once its paths are read for a tree, only a rename or a copy has two different ones."""

    kind: Kind
    old: Side
    new: Side
    hunks: bytes = b""
    git_prefix: bool = False  # Its paths are known to start with one folder such as a/.
    rewrite: bool = False  # `git diff -B` showed the file as replaced whole.
    obstacle: str = ""  # Why it cannot be applied to any tree.

    @property
    def paths(self) -> tuple[str, str]:
        return self.old.path, self.new.path

    @property
    def is_binary(self) -> bool:
        return self.hunks.startswith(b"GIT binary patch")

    @property
    def may_create(self) -> bool:
        """A plain diff need not say whether a file that was empty was there at all."""
        if self.kind is Kind.EDIT:
            return not self.old.blob and self.hunks.startswith(b"@@ -0,0 ")
        return self.kind is Kind.CREATE

    def moved(self, move: Callable[[str], str]) -> "Section":
        old = replace(self.old, path=move(self.old.path))
        new = replace(self.new, path=move(self.new.path))
        return replace(self, old=old, new=new)
