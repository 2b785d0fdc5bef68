"""Reads a diff's sections. Whatever is meant as a change becomes a section or an error, never mere text."""

import re
from collections import deque
from dataclasses import replace

from sparkfleet.patches.kinds.diffs.lines import HUNK_HEADER, NO_NEWLINE, read_hunks
from sparkfleet.patches.kinds.diffs.names import NO_FILE, header_names, read_name
from sparkfleet.patches.kinds.diffs.sections import Kind, Section, Side

_GIT_FIELD = re.compile(
    rb"(old mode|new mode|new file mode|deleted file mode|rename from|rename to|copy from|copy to"
    rb"|similarity index|dissimilarity index|index|---|\+\+\+) (.*)"
)
_INDEX = re.compile(rb"([0-9a-f]+)\.\.([0-9a-f]+)(?: (\d+))?")
_MODE = re.compile(rb"[0-7]{6}")
# After a hunk, only the next file's header or a mail's signature may start like a changed line.
_STRAY_LINE = re.compile(rb"\+(?!\+\+ )|-(?!-- |--?\s*$)")
# `diff -N` dates a file that is not there to the epoch, in the local time zone.
_EPOCH = re.compile(rb"\s(?:1970-01-01|1969-12-31) \d\d:\d\d:00|\s(?:Thu Jan  1|Wed Dec 31) .* 19(?:70|69)")
_ONLY_IN = re.compile(rb"Only in (\S+|.*/.*): (.+)")
_DIFFER = re.compile(
    rb"(?:Binary files|Files|Symbolic links) .+ and (.+) differ|File .+ while file (.+) is a .+"
)
# The same two remarks in any language. Prose could look like them, so they count only under `diff -r`.
_RECURSIVE = re.compile(rb"^diff (?:-\S+ )*(?:-[a-zA-Z]*r|--recursive)", re.MULTILINE)
_ONLY_IN_TRANSLATED = re.compile(rb"(?:\S+ ){1,3}([^/ ]*/\S*) ?: (\S+)")
_DIFFER_TRANSLATED = re.compile(rb"(?!diff )(?:\S+ ){1,4}[^/ ]+/(\S+) \S+ (?P<path>[^/ ]+/\1)(?: .*)?")
_LONGEST_REMARK = 4096
_USUAL_CONTEXT = 3
_LITTER = re.compile(
    rb"/(?:__pycache__|\.git|\.\w+_cache)(?:/|$)|(?:\.(?:pyc|orig|rej|swp|egg-info|DS_Store)|~)$"
)

_Lines = deque[bytes]


class Malformed(Exception):
    """The text is no whole diff. The message gives the cause."""


def parse(text: bytes) -> list[Section]:
    lines = deque(text.removesuffix(b"\n").split(b"\n"))
    recursive = bool(_RECURSIVE.search(text))
    sections = []
    while lines:
        line = lines.popleft()
        if line.startswith(b"diff --git "):
            sections.append(_git_section(line.removeprefix(b"diff --git "), lines))
        elif line.startswith(b"--- ") and _next(lines).startswith(b"+++ "):
            sections.append(_plain_section(line[4:], lines.popleft()[4:], lines))
        elif line.startswith((b"diff --cc ", b"diff --combined ")):
            raise Malformed("it shows a merge against several parents")
        elif line.startswith(b"*** ") and _next(lines).startswith(b"--- "):
            raise Malformed("it is a context diff, as from `diff -c`")
        elif HUNK_HEADER.match(line):
            raise Malformed(f"the hunk {_shown(line)} follows neither a file's header nor a whole hunk")
        elif path := _named_only(line[:_LONGEST_REMARK], recursive):
            obstacle = "the diff only names it. Make it with `diff -ruN` or `git diff --binary`"
            sections.append(Section(Kind.EDIT, Side(path), Side(path), obstacle=obstacle))
    return sections


def _next(lines: _Lines) -> bytes:
    return lines[0] if lines else b""


def _shown(line: bytes) -> str:
    return line[:80].decode(errors="replace")


def _named_only(line: bytes, recursive: bool) -> str:
    """The file that a remark of `diff -r` names in place of showing its change."""
    only = _ONLY_IN.fullmatch(line)
    if recursive and not only:
        only = _ONLY_IN_TRANSLATED.fullmatch(line)
    if only:
        path = only[1].rstrip(b"/") + b"/" + only[2]
    elif differ := _DIFFER.fullmatch(line):
        path = differ[1] or differ[2]
    elif recursive and (differ := _DIFFER_TRANSLATED.fullmatch(line)):
        path = differ["path"]
    else:
        return ""
    return "" if _LITTER.search(path) else path.decode()


def _plain_section(old_header: bytes, new_header: bytes, lines: _Lines) -> Section:
    old, new = read_name(old_header), read_name(new_header)
    hunks = _hunks(new, lines)
    if not hunks:
        raise Malformed(f"no hunk follows the header of {new}")
    ranges = hunks.partition(b"\n")[0]
    if old == NO_FILE or (_EPOCH.search(old_header) and ranges.startswith(b"@@ -0,0 ")):
        return Section(Kind.CREATE, Side(new if old == NO_FILE else old), Side(new), hunks)
    if new == NO_FILE or (_EPOCH.search(new_header) and b" +0,0 @@" in ranges):
        return Section(Kind.DELETE, Side(old), Side(old if new == NO_FILE else new), hunks)
    return Section(Kind.EDIT, Side(old), Side(new), hunks)


def _git_section(header: bytes, lines: _Lines) -> Section:
    fields: dict[str, bytes] = {}
    while "+++" not in fields and (field := _GIT_FIELD.fullmatch(_next(lines))):
        if field[1] == b"---" and not _is_own_header(header, field[2], fields):
            break
        fields[field[1].decode()] = field[2]
        lines.popleft()
    section = _with_modes(_with_names(header, fields), fields)
    path = section.new.path
    if _next(lines) == b"GIT binary patch":
        return replace(section, hunks=_binary_hunks(lines))
    if _next(lines).startswith(b"Binary files "):
        lines.popleft()
        obstacle = "the diff only names it. Take the .patch, or use `git diff --binary`"
        return replace(section, obstacle=obstacle)
    hunks = _hunks(path, lines)
    if not hunks and ("---" in fields or not _needs_no_hunk(section)):
        raise Malformed(f"no hunk follows the header of {path}")
    return replace(section, hunks=hunks)


def _is_own_header(header: bytes, text: bytes, fields: dict[str, bytes]) -> bool:
    """A section with no hunk, such as a pure rename, may be followed by a plain diff of another file."""
    if read_name(text) == NO_FILE:
        return "index" in fields or not fields.keys() & {"rename from", "copy from", "old mode"}
    return not fields or "index" in fields or header.startswith(text.partition(b"\t")[0])


def _with_names(header: bytes, fields: dict[str, bytes]) -> Section:
    for kind, word in ((Kind.RENAME, "rename"), (Kind.COPY, "copy")):
        source, target = fields.get(f"{word} from"), fields.get(f"{word} to")
        if source and target:
            # These two lines never have the prefix that the diff's other paths may have.
            prefix = "" if header == source + b" " + target else "a/"
            sides = Side(prefix + read_name(source)), Side(prefix + read_name(target))
            return Section(kind, *sides, git_prefix=bool(prefix))
        if source or target:
            raise Malformed(f"the {word} of {_shown(header)} lacks a name")

    names = header_names(header)
    if "---" in fields and "+++" in fields:
        old, new = read_name(fields["---"]), read_name(fields["+++"])
    elif names:
        old, new = names
    else:
        raise Malformed(f"the header of {_shown(header)} is not whole")
    git_prefix = names is not None and names[0] != names[1]
    if names and NO_FILE in (old, new) and old != names[0] and new != names[1]:
        raise Malformed(f"the header of {_shown(header)} names two files")
    if "new file mode" in fields or old == NO_FILE:
        return Section(Kind.CREATE, Side(new), Side(new), git_prefix=git_prefix)
    if "deleted file mode" in fields or new == NO_FILE:
        return Section(Kind.DELETE, Side(old), Side(old), git_prefix=git_prefix)
    rewrite = "dissimilarity index" in fields
    return Section(Kind.EDIT, Side(old), Side(new), git_prefix=git_prefix, rewrite=rewrite)


def _with_modes(section: Section, fields: dict[str, bytes]) -> Section:
    """Adds the modes and the blob ids."""
    if ("old mode" in fields) != ("new mode" in fields):
        raise Malformed(f"the header of {section.new.path} is not whole")
    old = replace(section.old, mode=_mode(fields.get("old mode") or fields.get("deleted file mode")))
    new = replace(section.new, mode=_mode(fields.get("new mode") or fields.get("new file mode")))
    modes = {old.mode, new.mode}
    if index := _INDEX.match(fields.get("index", b"")):
        old = replace(old, blob=index[1].decode())
        new = replace(new, blob=index[2].decode())
        modes.add(_mode(index[3]))
    obstacle = ""
    if modes & {0o120000, 0o160000}:
        what = "a symbolic link" if 0o120000 in modes else "a submodule"
        obstacle = f"it is {what}, which a patch cannot change. Pin a git commit that has the change"
    return replace(section, old=old, new=new, obstacle=obstacle)


def _mode(text: bytes | None) -> int | None:
    if text is None:
        return None
    if not _MODE.fullmatch(text.strip()):
        raise Malformed(f"{_shown(text)} is no file mode")
    return int(text, 8)


def _needs_no_hunk(section: Section) -> bool:
    if section.kind is Kind.CREATE:
        return section.new.has_content(b"")
    if section.kind is Kind.DELETE:
        return section.old.has_content(b"")
    if section.old.blob != section.new.blob:
        return False
    return section.kind is not Kind.EDIT or section.old.mode != section.new.mode


def _binary_hunks(lines: _Lines) -> bytes:
    taken = [lines.popleft()]
    while _next(lines).startswith((b"literal ", b"delta ")):
        while lines and (line := lines.popleft()):
            taken.append(line)
        taken.append(b"")
    return b"\n".join(taken) + b"\n"


def _hunks(path: str, lines: _Lines) -> bytes:
    taken = []
    while header := HUNK_HEADER.match(_next(lines)):
        hunk = f"the hunk {_shown(header[0])} of {path}"
        old_count, new_count = int(header[2] or 1), int(header[4] or 1)
        # git would put such lines at the file's end without a word.
        if old_count == 0 and int(header[1]):
            raise Malformed(f"{hunk} has no context, so its place cannot be checked; -U3 gives some")
        own = [lines.popleft(), *_hunk_body(hunk, old_count, new_count, lines)]
        if not lines and not _lacks_only_context(own):
            raise Malformed(f"{hunk} is shorter than its @@ line says")
        taken += own
        if _STRAY_LINE.match(_after_context(lines)):
            raise Malformed(f"{hunk} is longer than its @@ line says")
    return b"".join(line + b"\n" for line in taken)


def _hunk_body(hunk: str, old_count: int, new_count: int, lines: _Lines) -> list[bytes]:
    body = []
    while old_count or new_count or _next(lines).startswith(b"\\"):
        # Context counts on both sides, so that may be all that the diff's last hunk lacks.
        if not lines and old_count == new_count:
            break
        # Editors trim the space that marks an empty line of context.
        mark = _next(lines)[:1] or b" "
        if not lines or mark not in b" +-\\":
            raise Malformed(f"{hunk} is shorter than its @@ line says")
        if mark in b" -":
            old_count -= 1
        if mark in b" +":
            new_count -= 1
        if old_count < 0 or new_count < 0:
            raise Malformed(f"{hunk} has other lines than its @@ line says")
        line = lines.popleft()
        # This remark comes in the language of whoever made the diff.
        body.append(NO_NEWLINE if mark == b"\\" else line)
    return body


def _lacks_only_context(lines: list[bytes]) -> bool:
    """A lost change would have had context after it, so more would be missing than one side's context."""
    [hunk] = read_hunks(b"\n".join(lines) + b"\n")
    if not hunk.lost:
        return True
    has_a_change = hunk.leading < len(hunk.lines)
    width = hunk.leading if hunk.index else _USUAL_CONTEXT
    return has_a_change and bool(hunk.old and hunk.new) and hunk.lost <= min(width, _USUAL_CONTEXT)


def _after_context(lines: _Lines) -> bytes:
    for line in lines:
        if line[:1] not in (b"", b" "):
            return line
    return b""
