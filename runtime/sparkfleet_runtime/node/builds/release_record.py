"""An environment's release.json, which says what it was built from."""

from pathlib import Path
from typing import NotRequired, TypedDict

from sparkfleet_runtime.node import records

FORMAT = 1
NAME = "release.json"


class PatchVerdict(TypedDict):
    name: str
    source: str
    verdict: str


class PatchChange(TypedDict):
    digest: str  # of the patch itself
    diff: str  # empty unless it applies


class PatchedFiles(TypedDict):
    root: str  # the source's folder, relative to the environment
    files: dict[str, str | None]  # each file's sha256, or None if a patch removed it


class ReleaseRecord(TypedDict):
    format: int
    id: str
    stack: str
    python: str
    sources: dict[str, str]  # each one's version, commit or hash
    patches: list[PatchVerdict]
    patched: dict[str, PatchedFiles]  # by source
    products: list[str]  # the store's keys of what was compiled for it
    warnings: list[str]
    # One for each of `patches`. An older sparkfleet recorded none.
    changes: NotRequired[list[PatchChange]]
    lacks_extension: NotRequired[bool]  # exllamav3's, which did not compile


def read(folder: Path) -> ReleaseRecord | None:
    """None if the environment is past mending, and so has to be built again."""
    try:
        record: ReleaseRecord = records.read(folder / NAME, FORMAT)
    except (FileNotFoundError, records.Damaged):
        return None
    if not record.keys() >= ReleaseRecord.__required_keys__:
        return None
    return record if (folder / "venv/bin/python").exists() else None


def lacks_extension(folder: Path) -> bool:
    record = read(folder)
    return bool(record and record.get("lacks_extension"))


def write(folder: Path, record: ReleaseRecord) -> None:
    records.write(folder / NAME, record)
