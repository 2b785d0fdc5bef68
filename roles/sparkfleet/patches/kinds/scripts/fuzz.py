"""Holds `patch` in a script to the rule for plain diffs: a doubtful placement counts only once accepted."""

import json
import os
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path

from sparkfleet.patches.kinds.diffs.acceptance import Acceptance, Files
from sparkfleet.patches.kinds.diffs.lines import Hunk, read_hunks
from sparkfleet.patches.kinds.diffs.parser import Malformed, parse
from sparkfleet.patches.kinds.diffs.placing import Landing, Misfit, place
from sparkfleet.patches.kinds.diffs.showing import printable, show_landings
from sparkfleet.patches.tree.conflict import Conflict
from sparkfleet.patches.tree.files import Edit
from sparkfleet.patches.tree.git import unified_diff
from sparkfleet.patches.tree.views import Tree

_LARGEST_LOG = 256 << 20
_MOST_LINES_SHOWN = 200


@dataclass(frozen=True)
class PatchCall:
    """One run of `patch` or `git apply`, as its stand-in logged it."""

    diff: bytes
    contents: dict[str, tuple[bytes, bytes]]  # The tree's files that it changed, before and after.
    remarks: list[tuple[str, str]]  # What it said of each hunk with fuzz, after the name of the file.


@dataclass(frozen=True)
class Doubts:
    landings: list[tuple[str, Landing]] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)  # Of hunks whose landing could not be retraced.

    def __bool__(self) -> bool:
        return bool(self.landings or self.remarks)


def read_log(file: Path) -> list[PatchCall]:
    """A script can write there too, so a line may hold anything."""
    if file.stat().st_size > _LARGEST_LOG:
        raise Conflict(f"the script patched more than {_LARGEST_LOG >> 20} MiB. Split it")
    file.chmod(0o600)
    calls = []
    for line in file.read_bytes().splitlines():
        with suppress(ValueError, TypeError, AttributeError, RecursionError):
            diff, files, remarks = json.loads(line)
            contents = {path: (os.fsencode(old), os.fsencode(new)) for path, (old, new) in files.items()}
            said = [(str(name), str(words)) for name, words in remarks]
            calls.append(PatchCall(os.fsencode(diff), contents, said))
    return calls


def find_doubts(calls: list[PatchCall], tree: Tree, changed: Collection[str]) -> Doubts:
    """`changed` are the files of the script's change set. What it took back again does not count."""
    doubts = Doubts()
    for call in calls:
        settled = []
        for path, (before, after) in call.contents.items():
            if path not in changed and tree.read(path):
                settled.append(path)
                continue
            landings = _retrace(_hunks_for(path, call), before, after)
            if landings:
                settled.append(path)
            for landing in filter(_is_doubtful, landings):
                doubts.landings.append((path, landing))
        for name, words in call.remarks:
            if name not in settled:
                doubts.remarks.append(f"{name}: {words}")
    return doubts


def accepted_id(doubts: Doubts, tree: Tree, files: Files, acceptance: Acceptance) -> str:
    """Raises Conflict unless the operator has accepted exactly this change to exactly these files."""
    before = {path: tree.read(path) for path in files}
    placement_id = acceptance.id_of(before, files)
    if placement_id in acceptance.ids:
        return placement_id

    detail = []
    if doubts.landings:
        path, first = doubts.landings[0]
        reason = (
            f"{path}: the hunk at line {first.hunk.old_start} of a diff that the script applies "
            f"would land at line {first.start + 1}, but {first.doubt}"
        )
    else:
        reason = f"a diff that the script applies needs fuzz ({doubts.remarks[0]:.300})"
    if doubts.remarks:
        changes = {path: Edit(before[path], file) for path, file in files.items()}
        diff = unified_diff(changes).decode(errors="replace")
        detail = [*doubts.remarks, "The script would make this change:", *diff.splitlines()]
    if len(detail) > _MOST_LINES_SHOWN:
        detail[_MOST_LINES_SHOWN:] = [f"... `sparkfleet patch diff --accept {placement_id}` shows all of it."]
    shown = [printable(line[:300]) for line in detail]
    shown.append(show_landings(doubts.landings, placement_id))

    reason += f". Check the placement, and accept it as {placement_id}"
    if acceptance.ids:
        reason += "; what is accepted so far is for other files or another script"
    raise Conflict(printable(reason), "\n".join(shown))


def _hunks_for(path: str, call: PatchCall) -> list[list[Hunk]]:
    """Those of each section that may be meant for the file. `patch FILE` ignores the names in a diff."""
    try:
        sections = [section for section in parse(call.diff) if section.hunks and not section.is_binary]
    except (Malformed, UnicodeError):
        return []
    likeness = [_common_end(section.new.path, path) for section in sections]
    best = max(likeness, default=0)
    return [
        read_hunks(section.hunks) for section, like in zip(sections, likeness, strict=True) if like == best
    ]


def _common_end(one: str, other: str) -> int:
    """How many parts two paths share at their ends."""
    pairs = zip(reversed(one.split("/")), reversed(other.split("/")), strict=False)
    return len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))


def _retrace(sections: list[list[Hunk]], before: bytes, after: bytes) -> list[Landing]:
    """Where the hunks went. It is empty unless those places give exactly what the script got."""
    backwards = []
    for hunks in sections:
        backwards.append([hunk.reversed() for hunk in hunks])
    for direction in (sections, backwards):
        content = before
        landings = []
        with suppress(Misfit):
            for hunks in direction:
                content, placed = place(hunks, content, undoing=False)
                landings += placed
            if content == after:
                return landings
    return []


def _is_doubtful(landing: Landing) -> bool:
    """GNU patch calls uneven context fuzz even if all of it matches, and a plain diff then applies."""
    hunk = landing.hunk
    matches_whole = hunk.leading and hunk.trailing and landing.there == hunk.old
    return bool(landing.doubt) and not matches_whole
