"""Writes a stack's pins and patches back into its file. All else stays, comments included."""

import codecs
import re
import tomllib
from collections.abc import Mapping, Sequence
from io import BytesIO, TextIOWrapper
from pathlib import Path
from typing import Any

import tomlkit
from packaging.requirements import Requirement
from tomlkit.items import Array, InlineTable

from sparkfleet.patches.stacks.editing import LISTS, is_same
from sparkfleet.patches.tree.files import keep_endings
from sparkfleet.site.files import Snapshot
from sparkfleet.site.stack import PatchEntry, Stack
from sparkfleet_runtime.errors import SparkfleetError

# For each of a stack's patches, its place in the file as it was read. None stands for a new one.
Places = Sequence[int | None]

_ENTRY = re.compile(r"""\s*\[\[\s*["']?patches["']?\s*\]\]""")
_OTHER_TABLE = re.compile(r"""\s*\[(?!\s*["']?patches\b)""")


def write(
    stack: Stack, snapshot: Snapshot, others: Mapping[Path, bytes], places: Places | None = None
) -> None:
    """`others`, such as the lock, are written with the stack or not at all."""
    snapshot.require_unchanged()
    old = snapshot.content(stack.path)
    old_text = TextIOWrapper(BytesIO(old), encoding="utf-8-sig").read()
    text = _with_pins(old_text, stack)
    text = _with_patches(text, stack, range(len(stack.patches)) if places is None else places)
    new = keep_endings(old, text.encode())
    if old.startswith(codecs.BOM_UTF8):
        new = codecs.BOM_UTF8 + new
    contents = dict(others)
    if text != old_text:
        contents[stack.path] = new
    for path in contents:
        path.parent.mkdir(exist_ok=True)
    snapshot.write(contents)


def _with_pins(text: str, stack: Stack) -> str:
    document: Any = tomlkit.parse(text)
    for name, source in stack.sources.items():
        for key in ("version", "commit"):
            if (pin := getattr(source, key)) and not is_same(document["sources"][name][key], pin):
                document["sources"][name][key] = pin
    for key in LISTS:
        for place, line in enumerate(getattr(stack, key)):
            if Requirement(document[key][place]) != Requirement(line):
                document[key][place] = line
    return tomlkit.dumps(document)


def _with_patches(text: str, stack: Stack, places: Places) -> str:
    if _entries(text) == stack.patches:
        return text
    wanted = list(zip(places, stack.patches, strict=True))
    document = tomlkit.parse(text)
    listed = document.get("patches")
    try:
        if isinstance(listed, Array):
            _rearrange_inline(listed, wanted)
            result = tomlkit.dumps(document)
        else:
            result = _rearrange_tables(text, wanted)
        is_right = _entries(result) == stack.patches
    except (ValueError, LookupError):
        is_right = False
    if not is_right:
        raise SparkfleetError(
            f"Cannot edit the patches in {stack.path}, so nothing was written. "
            "Write each as a [[patches]] table, with every value on one line."
        )
    return result


def _entries(text: str) -> tuple[PatchEntry, ...]:
    return tuple(map(PatchEntry.model_validate, tomllib.loads(text).get("patches", [])))


def _rearrange_inline(array: Array, wanted: list[tuple[int | None, PatchEntry]]) -> None:
    tables = list(array)
    order: list[int | None] = list(range(len(tables)))
    kept = [place for place, _ in wanted]
    for index in reversed(range(len(tables))):
        if index not in kept:
            del array[index], order[index]
    for index, (place, entry) in enumerate(wanted):
        table = tomlkit.inline_table() if place is None else tables[place]
        _update(table, entry)
        if place is not None:
            now = order.index(place)
            if now == index:
                continue
            del array[now], order[now]
        array.insert(index, table)
        order.insert(index, place)


def _rearrange_tables(text: str, wanted: list[tuple[int | None, PatchEntry]]) -> str:
    """Moves lines, since tomlkit would take the comments on the next table along with an entry."""
    lines = f"{text.rstrip()}\n".splitlines(keepends=True)
    spans = _spans(lines)
    old_blocks = ["".join(lines[span]) for span in spans]

    # Those that stay share out their places, and a new entry follows the one before it.
    slots = iter(sorted(place for place, _ in wanted if place is not None))
    filling: dict[int, list[str]] = {}
    slot = 0
    for place, entry in wanted:
        if place is not None:
            slot = next(slots)
        document: Any = tomlkit.parse("[[patches]]\n" if place is None else old_blocks[place])
        _update(document["patches"][0], entry)
        filling.setdefault(slot, []).append(tomlkit.dumps(document).strip("\n") + "\n")

    if not spans:
        return "\n".join(["".join(lines), *filling.get(0, [])])
    for slot, span in reversed(list(enumerate(spans))):
        if slot in filling:
            lines[span] = ["\n".join(filling[slot])]
        elif not lines[span.start - 1].strip():
            del lines[span.start - 1 : span.stop]
        else:
            del lines[span]
    return "".join(lines)


def _spans(lines: list[str]) -> list[slice]:
    """The lines of each [[patches]] table, with the comments right above it."""
    spans = []
    for header, line in enumerate(lines):
        if not _ENTRY.match(line):
            continue
        start = header
        while start and _is_comment(lines[start - 1]):
            start -= 1
        stop = header + 1
        for number in range(header + 1, len(lines)):
            if _ENTRY.match(lines[number]) or _OTHER_TABLE.match(lines[number]):
                break
            if lines[number].strip() and not _is_comment(lines[number]):
                stop = number + 1
        spans.append(slice(start, stop))
    return spans


def _is_comment(line: str) -> bool:
    return line.lstrip().startswith("#")


def _update(table: Any, entry: PatchEntry) -> None:
    """Touches only the keys that differ."""
    old = PatchEntry.model_validate(table.unwrap()) if table else PatchEntry.model_construct()
    for key, value in entry.model_dump().items():
        if value == getattr(old, key):
            continue
        if key != "expect" and value == PatchEntry.model_fields[key].default:
            del table[key]
        elif isinstance(value, dict) and isinstance(table, InlineTable):
            table[key] = tomlkit.inline_table()
            table[key].update(value)
        else:
            table[key] = value
