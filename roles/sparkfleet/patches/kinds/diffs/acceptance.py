"""A placement that is not sure, such as one with fuzz, counts only once the operator has accepted its id.

The second half of an id depends on the result alone. So a tree that has the result is recognised even where
too little context is left to find the hunks again.
"""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass

from sparkfleet.patches.tree.files import File

_DIGITS_OF_A_HALF = 6

Files = Mapping[str, File | None]


@dataclass(frozen=True)
class Acceptance:
    diff: bytes  # The diff's text and direction.
    ids: tuple[str, ...]

    def id_of(self, before: Files, after: Files) -> str:
        return self._half(before, after) + self._half(after)

    def has_result(self, files: Files) -> bool:
        """Whether an accepted placement gives exactly these files."""
        return any(accepted[_DIGITS_OF_A_HALF:] == self._half(files) for accepted in self.ids)

    def _half(self, *states: Files) -> str:
        """Paths and modes do not count, so a wheel and a site-packages give the same id."""
        digest = hashlib.sha256(hashlib.sha256(self.diff).digest())
        for files in states:
            for path in sorted(files):
                if file := files[path]:
                    digest.update(file.sha256.encode())
            digest.update(b"\n")
        return digest.hexdigest()[:_DIGITS_OF_A_HALF]
