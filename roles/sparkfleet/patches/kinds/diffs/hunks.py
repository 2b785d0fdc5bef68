"""Applies one section's hunks to one file's content: with git, and failing that by GNU patch's rules.

git never sees the real path.
"""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

from sparkfleet.patches.kinds.diffs.lines import Hunk, read_hunks
from sparkfleet.patches.kinds.diffs.placing import MAY_BE_CUT_OFF, Landing, Misfit, place
from sparkfleet.patches.kinds.diffs.sections import Kind, Section
from sparkfleet.patches.tree.conflict import Conflict
from sparkfleet.patches.tree.files import keep_endings, unix_lines
from sparkfleet.patches.tree.git import git, init

_FILE = "file"
_SHA256_DIGITS = 64


@dataclass(frozen=True)
class Patched:
    content: bytes
    offset: int = 0  # In lines, from where the hunks say that they belong.
    doubtful: tuple[Landing, ...] = ()  # The operator must accept these.


def apply_hunks(section: Section, content: bytes | None, reverse: bool, loose: bool = False) -> Patched:
    """None stands for a file that is not there, and a deleted file comes back empty. Raises Conflict.

    Only with `loose` may a hunk land where the operator would have to accept it.
    """
    if not section.hunks:
        return Patched(content or b"")
    try:
        return _apply(section, content, reverse, loose=False)
    except Conflict:
        if not content or section.is_binary:
            raise
        has_crlf = b"\r\n" in content + section.hunks
        if not has_crlf and not loose:
            raise
    # The diff and the file may differ in their line endings, and the file's count.
    unix_section = replace(section, hunks=section.hunks.replace(b"\r\n", b"\n"))
    patched = _apply(unix_section, unix_lines(content), reverse, loose)
    return replace(patched, content=keep_endings(content, patched.content))


def _apply(section: Section, content: bytes | None, reverse: bool, loose: bool) -> Patched:
    if content is None or section.is_binary or section.kind in (Kind.CREATE, Kind.DELETE):
        return _git_apply(section, content, reverse)
    hunks = read_hunks(section.hunks)
    if reverse:
        hunks = [hunk.reversed() for hunk in hunks]
    # git refuses a short hunk, and would put an insertion without context at the file's end.
    if any(hunk.lost or (hunk.old_start and not hunk.old) for hunk in hunks):
        return _place(section, hunks, content, reverse, loose)
    try:
        return _git_apply(section, content, reverse)
    except Conflict:
        # A hunk that was made for an empty file fits no other.
        if not all(hunk.old for hunk in hunks):
            raise
    return _place(section, hunks, content, reverse, loose)


def _place(section: Section, hunks: list[Hunk], content: bytes, reverse: bool, loose: bool) -> Patched:
    try:
        result, landings = place(hunks, content, undoing=reverse)
    except Misfit as misfit:
        raise Conflict(f"{section.old.path}: {misfit}") from None
    if hunks[-1].lost and not reverse and _misses_its_result(section, content, result):
        landings[-1] = replace(landings[-1], doubt=MAY_BE_CUT_OFF)
    doubtful = tuple(landing for landing in landings if landing.doubt)
    if doubtful and not loose:
        raise Conflict(f"{section.old.path}: {Misfit(doubtful[0].hunk)}")
    return Patched(result, sum(abs(landing.offset) for landing in landings), doubtful)


def _misses_its_result(section: Section, content: bytes, result: bytes) -> bool:
    """Whether the file is the very one that the diff was made for, and still does not become what it says."""
    return section.old.has_content(content) and not section.new.has_content(result)


def _git_apply(section: Section, content: bytes | None, reverse: bool) -> Patched:
    with TemporaryDirectory(prefix="sparkfleet-diff-") as name:
        folder = Path(name)
        file = folder / _FILE
        if content is not None:
            file.write_bytes(content)
        if section.is_binary:
            # git checks a binary file against its blob ids, in the format of the repository.
            init(folder, "sha256" if len(section.old.blob) == _SHA256_DIGITS else "sha1")
        options = ["--verbose", "--whitespace=nowarn", *(["--reverse"] if reverse else [])]
        done = git(folder, "apply", *options, stdin=_header(section) + section.hunks, check=False)
        said = done.stderr.decode(errors="replace")
        if done.returncode:
            raise Conflict(f"{section.old.path}: {_cause(section, said)}")
        offsets = re.findall(r"\(offset -?(\d+) line", said)
        return Patched(file.read_bytes() if file.exists() else b"", sum(map(int, offsets)))


def _header(section: Section) -> bytes:
    lines = [f"diff --git a/{_FILE} b/{_FILE}"]
    old, new = f"a/{_FILE}", f"b/{_FILE}"
    if section.kind is Kind.CREATE:
        lines.append("new file mode 100644")
        old = "/dev/null"
    if section.kind is Kind.DELETE:
        lines.append("deleted file mode 100644")
        new = "/dev/null"
    if section.is_binary:
        lines.append(f"index {section.old.blob}..{section.new.blob}")
    else:
        lines += [f"--- {old}", f"+++ {new}"]
    return "".join(f"{line}\n" for line in lines).encode()


def _cause(section: Section, said: str) -> str:
    if section.is_binary:
        return "the binary patch is for other content, or is damaged"
    if failed := re.search(rf"^error: patch failed: {_FILE}:(\d+)$", said, re.MULTILINE):
        return f"the hunk at line {failed[1]} does not fit"
    return said.strip().rpartition("\n")[2].removeprefix("error: ").removeprefix(f"{_FILE}: ")
