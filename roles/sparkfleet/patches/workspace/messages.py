"""A commit's message: the text above its diff, and a last line that names its patch."""

import email
import email.policy
import re

from sparkfleet.patches.kinds.diffs.diff import Diff
from sparkfleet.patches.kinds.diffs.text import read_pieces
from sparkfleet.patches.verdicts import Patch
from sparkfleet_runtime.errors import InputError

_TRAILER = re.compile(r"^Patch: (.+)$", re.MULTILINE)
_MAIL = re.compile(r"From [0-9a-f]{40}")
_END_OF_TEXT = re.compile(r"^(diff |--- |---$|Index: )", re.MULTILINE)


def message_for(patch: Patch) -> str:
    return f"{description_of(patch)}\n\nPatch: {patch.name}\n"


def patch_named(message: str) -> str:
    """Empty for a new commit. After a squash, the first patch counts."""
    found = _TRAILER.search(message)
    return found[1].strip() if found else ""


def description_in(message: str) -> str:
    return _TRAILER.sub("", message).strip()


def description_of(patch: Patch) -> str:
    if not isinstance(patch, Diff):
        return patch.name
    text = patch.text.decode(errors="replace")
    if _MAIL.match(text):
        mail = email.message_from_string(text, policy=email.policy.default)
        subject = re.sub(r"^\[PATCH[^]]*\] *", "", mail.get("Subject", ""))
        text = f"{subject}\n\n{mail.get_payload()}"
    text = _END_OF_TEXT.split(text, maxsplit=1)[0]
    # git would take such a line for a comment, and drop it when the commit is amended.
    text = re.sub(r"(?m)^#[# ]*", "", text)
    return description_in(text) or patch.name


def with_description(description: str, diff: bytes) -> bytes:
    """A text that would read as a part of the diff is made a comment."""
    plain = f"{description}\n\n".encode() + diff
    try:
        if read_pieces("", plain) == read_pieces("", diff):
            return plain
    except InputError:
        pass
    return re.sub(r"(?m)^", "# ", description).encode() + b"\n\n" + diff
