"""The records on this node, as they lie there. They are not parsed here, since any may be damaged."""

from contextlib import suppress
from pathlib import Path
from typing import TypedDict

from sparkfleet_runtime.node import copies
from sparkfleet_runtime.node.layout import RUN, Layout
from sparkfleet_runtime.node.serving import units

_PATTERNS = ("*.json", "fusions/*.json", "releases/*/release.json", "releases/*/checks.json")
_MOST_RECORDS = 24
_MOST_BYTES = 8 << 20


class Record(TypedDict):
    text: str
    written: float


class Stored(TypedDict):
    records: dict[str, Record]  # by their paths under the root
    logs_written: dict[str, float]  # by file name
    complete: dict[str, bool]  # of each release, artifact and environment
    libraries: dict[str, list[str]]  # of each release, as "torch-2.9.1"


def survey(layout: Layout) -> Stored:
    layout = units.layout_in_use(layout)
    found = Stored(records={}, logs_written={}, complete={}, libraries={})

    paths = {str(path): path for path in sorted(RUN.glob("*.json"))}
    for pattern in _PATTERNS:
        for path in sorted(layout.root.glob(pattern)):
            paths[str(path.relative_to(layout.root))] = path
    for name, path in list(paths.items())[:_MOST_RECORDS]:
        with suppress(OSError):  # A deploy has removed it meanwhile.
            if not _repeats_its_record(path):
                found["records"][name] = _record(path)

    for path in layout.logs.glob("*"):
        with suppress(OSError):
            found["logs_written"][path.name] = path.stat().st_mtime
    for group in ("releases", "artifacts", "fusions"):
        for folder in sorted(layout.root.glob(f"{group}/[0-9a-f]*")):
            if folder.is_dir():
                found["complete"][f"{group}/{folder.name}"] = layout.is_complete(folder)
    for folder in sorted(layout.root.glob("releases/[0-9a-f]*")):
        installed = folder.glob("venv/lib/*/site-packages/*.dist-info")
        found["libraries"][folder.name] = sorted(path.stem for path in installed)
    return found


def _record(path: Path) -> Record:
    with path.open("rb") as file:
        text = file.read(_MOST_BYTES).decode(errors="replace")
    return Record(text=text, written=path.stat().st_mtime)


def _repeats_its_record(path: Path) -> bool:
    for record in path.parent.glob("*.json"):
        if copies.spare_of(record) == path:
            return record.read_bytes() == path.read_bytes()
    return False
