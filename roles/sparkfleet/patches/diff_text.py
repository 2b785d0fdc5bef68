"""A saved diff: its text made clean, and the paths that it names."""

import codecs
import os
import re
from dataclasses import dataclass
from pathlib import Path

from sparkfleet.patches.git import git
from sparkfleet_runtime.errors import InputError

_HUNK = re.compile(rb"@@ -(\d+)(?:,(\d+))? \+\d+(?:,(\d+))? @@")
_CRLF_HEADER = re.compile(rb"^(?:\+\+\+ |diff --git ).*\r$", re.MULTILINE)
# After a hunk, only the next file's header or a mail's signature may start like a changed line.
_STRAY_LINE = re.compile(rb"\+(?!\+\+ )|-(?!-- |--?\s*$)")


@dataclass(frozen=True)
class Listing:
    """The paths of a diff, with `strip` leading folders taken off."""

    strip: int
    paths: tuple[str, ...]
    created: frozenset[str]


def clean(name: str, saved: bytes) -> bytes:
    """Without what an editor or a browser added: a BOM, CRLF, a lost final newline."""
    if saved.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise InputError(f"{name} is saved as UTF-16. Save it as UTF-8.")
    text = saved.removeprefix(codecs.BOM_UTF8)
    if _CRLF_HEADER.search(text):
        text = text.replace(b"\r\n", b"\n")
    text = text if text.endswith(b"\n") else text + b"\n"
    _check_hunks(name, text.split(b"\n"))
    return text


def _check_hunks(name: str, lines: list[bytes]) -> None:
    """Refuse the two faults that git answers with a wrong result instead of an error."""
    old = new = 0
    just_ended = False
    for number, line in enumerate(lines, 1):
        if old > 0 or new > 0:
            old -= line[:1] not in (b"+", b"\\")
            new -= line[:1] not in (b"-", b"\\")
            just_ended = True
            continue
        if just_ended and _STRAY_LINE.match(line):
            raise InputError(
                f"{name}, line {number}: the hunk is longer than its @@ line says. Make the diff again."
            )
        just_ended = just_ended and line.startswith((b" ", b"\\"))
        if hunk := _HUNK.match(line):
            old, new = int(hunk[2] or 1), int(hunk[3] or 1)
            if old == 0 and int(hunk[1]):
                raise InputError(
                    f"{name}, line {number}: the hunk has no context, so its place cannot be checked. "
                    "Make the diff again with -U3."
                )


def unlisted(text: bytes) -> str:
    """A remark on the files that `diff -r` names without their content, and that git passes over."""
    lines = re.findall(rb"^Only in (.*): (?!__pycache__$|\.git$)(.*)$", text, re.MULTILINE)
    names = ", ".join(os.fsdecode(b"/".join(line)) for line in lines[:6])
    return f"; the diff lacks the content of {names} (make it with diff -ruN)" if lines else ""


def listing(folder: Path, name: str, text: bytes, strip: int) -> Listing:
    """Raises InputError if git cannot read the diff at this depth."""
    paths: dict[str, None] = {}
    # git names only the new side of a rename; the reverse gives the old one.
    for direction in ([], ["--reverse"]):
        done = git(folder, "apply", "--numstat", "-z", f"-p{strip}", *direction, stdin=text, check=False)
        if done.returncode:
            cause = (
                done.stderr.decode(errors="replace").strip().removeprefix("error: ").partition(" (allow")[0]
            )
            raise InputError(
                f"{name} is not a whole unified diff ({cause}). Save the output of `git diff` or `diff -u`, "
                "or a pull request's .diff or .patch; a script's name must end in .py."
            )
        paths |= {os.fsdecode(row.split(b"\t", 2)[2]): None for row in done.stdout.split(b"\0") if row}
    summary = os.fsdecode(git(folder, "apply", "--summary", f"-p{strip}", stdin=text).stdout)
    created = re.findall(r"^ create (?:mode \d+ )?(.*)$", summary, re.MULTILINE)
    return Listing(strip, tuple(paths), frozenset(created))
