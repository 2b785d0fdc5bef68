"""Turns a diff around, as `patch -R` reads it."""

from dataclasses import replace

from sparkfleet.patches.kinds.diffs.commits import Commit
from sparkfleet.patches.kinds.diffs.lines import read_hunks
from sparkfleet.patches.kinds.diffs.sections import Kind, Section

_OPPOSITE = {Kind.CREATE: Kind.DELETE, Kind.DELETE: Kind.CREATE}


def reversed_commits(commits: list[Commit]) -> list[Commit]:
    result = []
    for commit in reversed(commits):
        result.append([_reversed_section(section) for section in commit])
    return result


def _reversed_section(section: Section) -> Section:
    if section.kind is Kind.COPY:
        obstacle = "a copy cannot be reversed. Make the diff with `git diff --no-renames`"
        return Section(Kind.EDIT, section.new, section.new, obstacle=obstacle)
    kind = _OPPOSITE.get(section.kind, section.kind)
    turned = replace(section, kind=kind, old=section.new, new=section.old)
    if section.is_binary:
        return _with_binary_reversed(turned)
    hunks = [hunk.reversed().as_text() for hunk in read_hunks(section.hunks)]
    return replace(turned, hunks=b"".join(hunks))


def _with_binary_reversed(section: Section) -> Section:
    """git writes a binary change as two blocks: the way there, and the way back."""
    title, _, body = section.hunks.partition(b"\n")
    blocks = body.removesuffix(b"\n\n").split(b"\n\n")
    if len(blocks) != 2:
        return replace(section, obstacle="the binary patch does not hold the way back")
    there, back = blocks
    return replace(section, hunks=b"%b\n%b\n\n%b\n\n" % (title, back, there))
