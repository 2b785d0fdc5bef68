"""git applies one section's hunks to one file's content. It never sees the real path."""

import re
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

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


def apply_hunks(section: Section, content: bytes | None, reverse: bool) -> Patched:
    """None stands for a file that is not there, and a deleted file comes back empty. Raises Conflict."""
    if not section.hunks:
        return Patched(content or b"")
    try:
        return _git_apply(section, section.hunks, content, reverse)
    except Conflict:
        if not content or section.is_binary or b"\r\n" not in content + section.hunks:
            raise
    # The diff and the file differ in their line endings, and the file's count.
    unix_hunks = section.hunks.replace(b"\r\n", b"\n")
    patched = _git_apply(section, unix_hunks, unix_lines(content), reverse)
    return Patched(keep_endings(content, patched.content), patched.offset)


def _git_apply(section: Section, hunks: bytes, content: bytes | None, reverse: bool) -> Patched:
    with TemporaryDirectory(prefix="sparkfleet-diff-") as name:
        folder = Path(name)
        file = folder / _FILE
        if content is not None:
            file.write_bytes(content)
        if section.is_binary:
            # git checks a binary file against its blob ids, in the format of the repository.
            init(folder, "sha256" if len(section.old.blob) == _SHA256_DIGITS else "sha1")
        options = ["--verbose", "--whitespace=nowarn", *(["--reverse"] if reverse else [])]
        done = git(folder, "apply", *options, stdin=_header(section) + hunks, check=False)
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
