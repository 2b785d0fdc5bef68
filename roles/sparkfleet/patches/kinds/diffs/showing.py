"""What a conflict shows under its verdict: the text that a diff expects, and the text that is there."""

from collections.abc import Sequence
from dataclasses import dataclass

from sparkfleet.patches.kinds.diffs.drafts import Finding
from sparkfleet.patches.kinds.diffs.lines import ADDED, CONTEXT, Hunk, Text, common_lines
from sparkfleet.patches.kinds.diffs.placing import Landing
from sparkfleet.patches.kinds.diffs.sites import State
from sparkfleet_runtime.wording import some

_MOST_MISFITS = 6
# An id accepts them all, so the operator should see all of any ordinary diff's.
_MOST_LANDINGS = 20
_MOST_ROWS = 20
_ROWS_AROUND_A_MARK = 3
_WIDEST_ROW = 160
_DIFFERS = "!"


@dataclass(frozen=True)
class _Row:
    mark: str
    number: int | None
    text: bytes


def printable(text: str) -> str:
    """Files and their names could otherwise redraw the terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def show_findings(findings: list[Finding], merged_files: list[str]) -> str:
    """`merged_files` are those that have all of their change."""
    merged = [f"the whole change to {path}" for path in merged_files]
    misfits = []
    for finding in findings:
        if finding.state is State.MERGED:
            merged.append(_title(finding.path, finding.hunk))
        elif finding.state is State.MISFIT and _has_the_change(finding):
            merged.append(f"{_title(finding.path, finding.hunk)}, with other lines around it")
            misfits.append(finding)
        elif finding.state is not State.FITS:
            misfits.append(finding)

    lines = []
    for finding in misfits[:_MOST_MISFITS]:
        lines += _misfit(finding)
    if rest := misfits[_MOST_MISFITS:]:
        lines.append(f"Also not fitting: {some(_title(other.path, other.hunk) for other in rest)}.")
    if merged:
        lines.append("Upstream already has:")
        lines += [f"  {title}" for title in merged[:_MOST_ROWS]]
    if len(merged) > _MOST_ROWS:
        lines.append(f"  and {len(merged) - _MOST_ROWS} more")
    return "\n".join(map(printable, lines))


def show_landings(landings: list[tuple[str, Landing]], placement_id: str) -> str:
    lines = []
    for path, landing in landings[:_MOST_LANDINGS]:
        lines += _landing(path, landing)
    if rest := landings[_MOST_LANDINGS:]:
        places = some(f"{path}:{landing.start + 1}" for path, landing in rest)
        lines.append(f"Others would land at {places}.")
    lines.append(
        f'If that is right, add accept = ["{placement_id}"] to the patch\'s entry in the stack, '
        f"or give --accept {placement_id}."
    )
    lines.append("The id holds for this version of these files only.")
    return "\n".join(map(printable, lines))


def _title(path: str, hunk: Hunk) -> str:
    return f"the hunk at line {hunk.old_start} of {path}"


def _has_the_change(finding: Finding) -> bool:
    """Whether the place has the hunk's result, if only the nearest line of context on each side counts."""
    hunk = finding.hunk
    start = max(hunk.leading - 1, 0)
    stop = len(hunk.lines) - max(hunk.trailing - 1, 0)
    core = Hunk(hunk.old_start, hunk.new_start, hunk.lines[start:stop])
    there = Text([line.text for line in finding.there])
    return bool(core.new and there.starts(core.new) and not there.starts(core.old))


def _misfit(finding: Finding) -> list[str]:
    hunk = finding.hunk
    common = common_lines(hunk.old, [line.text for line in finding.there])
    expected = _excerpt(_expected_rows(hunk, common))
    kept = set(common.values())
    rows = []
    for index, line in enumerate(finding.there):
        rows.append(_Row("" if index in kept else _DIFFERS, line.number, line.text))

    if finding.state is State.IN_THE_WAY:
        return [
            f"The diff adds {finding.path} as:",
            *expected,
            "The tree already has it as:",
            *_excerpt(rows),
        ]
    lines = [f"{finding.path}: the hunk at line {hunk.old_start} expects:", *expected]
    if not rows:
        return [*lines, "Nothing in the file is like it."]
    return [*lines, "The nearest place has:", *_excerpt(rows)]


def _expected_rows(hunk: Hunk, common: dict[int, int]) -> list[_Row]:
    rows = []
    for index, text in enumerate(hunk.old):
        rows.append(_Row("" if index in common else _DIFFERS, hunk.index + index + 1, text))
    return rows


def _landing(path: str, landing: Landing) -> list[str]:
    hunk = landing.hunk
    there = landing.there
    same = {index: index for index, text in enumerate(hunk.old) if there[index : index + 1] == [text]}
    rows = []
    index = 0
    for mark, text in hunk.lines:
        if mark == ADDED:
            rows.append(_Row("+", None, text))
            continue
        if index < len(there):
            context_mark = "" if index in same else _DIFFERS
            rows.append(
                _Row(context_mark if mark == CONTEXT else "-", landing.start + index + 1, there[index])
            )
        index += 1
    for number, text in enumerate(there[index:], landing.start + index + 1):
        rows.append(_Row("", number, text))
    return [
        f"{path}: the hunk at line {hunk.old_start} expects:",
        *_excerpt(_expected_rows(hunk, same)),
        f"It would land at line {landing.start + 1} ({landing.doubt}):",
        *_excerpt(rows),
    ]


def _excerpt(rows: Sequence[_Row]) -> list[str]:
    """Of a long text, only the first marked rows and those around them."""
    shown = list(range(len(rows)))
    if len(rows) > _MOST_ROWS:
        shown = [index for index in shown if _is_near_a_mark(rows, index)] or shown
    if len(shown) > _MOST_ROWS:
        shown = shown[: _MOST_ROWS // 2] + shown[-_MOST_ROWS // 2 :]
    lines = []
    following = 0
    for index in shown:
        if index > following:
            lines.append("        ...")
        lines.append(_format(rows[index]))
        following = index + 1
    if following < len(rows):
        lines.append("        ...")
    return lines


def _is_near_a_mark(rows: Sequence[_Row], index: int) -> bool:
    around = rows[max(index - _ROWS_AROUND_A_MARK, 0) : index + _ROWS_AROUND_A_MARK + 1]
    return any(row.mark for row in around)


def _format(row: _Row) -> str:
    whole = row.text.removesuffix(b"\n").decode(errors="backslashreplace")
    text = printable(whole[: _WIDEST_ROW + 1])
    if len(text) > _WIDEST_ROW:
        text = text[:_WIDEST_ROW] + "..."
    # These two differences could not be seen.
    if row.mark == _DIFFERS and whole.endswith(" "):
        text += "(ends in a space)"
    if row.mark == _DIFFERS and not row.text.endswith(b"\n"):
        text += " (no newline)"
    return f"{row.mark:1} {row.number or '':>5} | {text}".rstrip()
