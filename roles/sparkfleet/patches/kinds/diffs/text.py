"""From a saved file to the mails or diffs that it holds."""

import codecs
import re
from functools import lru_cache
from pathlib import Path
from tempfile import TemporaryDirectory

from sparkfleet.patches.kinds.diffs.commits import Piece
from sparkfleet.patches.kinds.diffs.lines import read_hunks
from sparkfleet.patches.kinds.diffs.parser import Malformed, parse
from sparkfleet.patches.tree.git import git
from sparkfleet_runtime.errors import InputError

MOST_SECTIONS = 5000
_CRLF_HEADER = re.compile(rb"^(?:\+\+\+ |diff --git ).*\r$", re.MULTILINE)
_MAIL_START = rb"From \S+ +\w{3} \w{3} +\d+ \d\d:\d\d:\d\d \d{4}"
_LOGGED_COMMIT = re.compile(rb"^commit [0-9a-f]{40}", re.MULTILINE)
_TRANSFER_ENCODING = re.compile(rb"^Content-Transfer-Encoding:", re.MULTILINE | re.IGNORECASE)


def clean(name: str, saved: bytes) -> bytes:
    """Undoes what an editor or a browser did to the file: a BOM, CRLF, a lost final newline."""
    if saved.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise InputError(f"{name} is saved as UTF-16. Save it as UTF-8.")
    # Files that were joined have a BOM each. No line of a hunk can start with one.
    text = saved.removeprefix(codecs.BOM_UTF8).replace(b"\n" + codecs.BOM_UTF8, b"\n")
    if _CRLF_HEADER.search(text):
        text = text.replace(b"\r\n", b"\n")
    return text if text.endswith(b"\n") else text + b"\n"


def check_ending(name: str, saved: bytes, pieces: list[Piece]) -> None:
    """A download that broke off in a changed line looks like a hunk that lacks only its last context."""
    last = pieces[-1].sections[-1]
    if saved.endswith(b"\n") or last.is_binary or not last.hunks:
        return
    hunk = read_hunks(last.hunks)[-1]
    if hunk.lost and not hunk.trailing:
        raise InputError(
            f"{name} is not a whole unified diff (it breaks off in a changed line). Get it again."
        )


@lru_cache(maxsize=64)
def read_pieces(name: str, text: bytes) -> list[Piece]:
    parts = re.split(rb"(?m)^(?=%b)" % _MAIL_START, text)
    # Each mail and each file's hunks cost a run of git.
    if max(len(parts), text.count(b"\ndiff --git "), text.count(b"\n+++ ")) > MOST_SECTIONS:
        raise InputError(
            f"{name} has more than {MOST_SECTIONS:,} changes to files. Pin a git source for so many."
        )
    pieces: list[Piece] = []
    try:
        for part in parts:
            pieces += _pieces_of(part)
        pieces = [piece for piece in pieces if piece.sections]
        if not pieces:
            raise Malformed("it changes no file")
    except UnicodeDecodeError as error:
        raise InputError(
            f"{name}: the file name {error.object!r} is not UTF-8. Save the diff as UTF-8."
        ) from None
    except Malformed as cause:
        raise InputError(
            f"{name} is not a whole unified diff ({cause}). Save the output of `git diff` or `diff -u`, "
            "or a pull request's .diff or .patch; a script's name must end in .py."
        ) from None
    return pieces


def _pieces_of(text: bytes) -> list[Piece]:
    headers = text.partition(b"\n\n")[0]
    if re.match(_MAIL_START, text) or _TRANSFER_ENCODING.search(headers):
        return [Piece(parse(_patch_of_mail(text)), is_mail=True)]
    return [Piece(parse(part), is_mail=False) for part in _LOGGED_COMMIT.split(text)]


def _patch_of_mail(mail: bytes) -> bytes:
    """The part that `git am` applies: decoded, and without the message."""
    with TemporaryDirectory(prefix="sparkfleet-diff-") as name:
        folder = Path(name)
        if git(folder, "mailinfo", "-n", "message", "patch", stdin=mail, check=False).returncode:
            raise Malformed("git cannot read one of its mails")
        return clean(name, (folder / "patch").read_bytes())
