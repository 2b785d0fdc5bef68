"""Whether two diffs, as git prints them, make the same change to files that may differ elsewhere."""

import re

_OLD_BLOB = re.compile(r"^index (\w+)\.\.", re.MULTILINE)
# These follow from the rest of the file, and so move with a bump.
_CIRCUMSTANCES = ("index ", "similarity index ", "dissimilarity index ", "@@ ")


def is_same_change(old: str, new: str, is_edited: bool) -> bool:
    """`is_edited` says whether the patch itself is another one now."""
    if _OLD_BLOB.findall(old) == _OLD_BLOB.findall(new):
        # On the same files, even another line number is another place.
        return old == new
    # Upstream may have changed a line beside the patch's own. But whoever edits a patch may have moved it.
    return _lines(old, with_context=is_edited) == _lines(new, with_context=is_edited)


def _lines(diff: str, with_context: bool) -> list[str]:
    ignored = _CIRCUMSTANCES if with_context else (*_CIRCUMSTANCES, " ")
    return [line for line in diff.split("\n") if not line.startswith(ignored)]
