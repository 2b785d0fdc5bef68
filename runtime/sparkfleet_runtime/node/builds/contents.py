"""What every file of an environment was when it was built, and which differ now."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple, TypedDict

from sparkfleet_runtime.node import files, records
from sparkfleet_runtime.node.builds import digests, folders, release_record, wheels
from sparkfleet_runtime.node.builds.release_record import ReleaseRecord
from sparkfleet_runtime.node.layout import Layout

FORMAT = 1
NAME = "contents.json"
_UNTOUCHED = "contents.stamp"  # the fingerprint from when no file differed
FUSIONS_HOOK = "sparkfleet-fusions.pth"

Wanted = dict[str, str | None]  # for each path, its digest, or None if there should be no such file


class _Stored(TypedDict):
    format: int
    digests: Wanted
    stamps: dict[str, str]  # of the same files, from when each last had its digest


class Comparison(NamedTuple):
    differing: Wanted
    stale: bool  # whether files that are the same had to be read to show it


def record(folder: Path) -> None:
    fingerprint = digests.fingerprint(folder)
    stamps = digests.scan(folder)
    _write(folder, digests.of(folder, stamps), stamps)
    files.write(folder / _UNTOUCHED, fingerprint)


def compare(folder: Path, release: ReleaseRecord) -> Comparison:
    """Reads only the files whose stamps have moved, and writes nothing."""
    if _is_untouched(folder):
        return Comparison({}, stale=False)
    stored = _read(folder)
    if stored is None:
        return Comparison(_differing_from_wheels(folder, release), stale=False)
    differing = _differing(folder, stored, digests.scan(folder))
    return Comparison(differing, stale=not differing)


def restamp(folder: Path) -> None:
    """Renews the stamps of files whose content is unchanged, so that the next look need not read them.

    A file's stamp moves whenever another release makes or removes a hard link to it.
    """
    if _is_untouched(folder) or (stored := _read(folder)) is None:
        return
    # Taken first, so that an edit while the files are read does not pass for seen.
    fingerprint = digests.fingerprint(folder)
    stamps = digests.scan(folder)
    differing = _differing(folder, stored, stamps)
    renewed = {path: stamps[path] for path in stored["stamps"] if path not in differing}
    _write(folder, stored["digests"], stored["stamps"] | renewed)
    if not differing:
        files.write(folder / _UNTOUCHED, fingerprint)


def restamp_releases(layout: Layout) -> None:
    for folder in folders.ours(layout, "releases"):
        restamp(folder)


def has_sound_bytecode(folder: Path) -> bool:
    if _is_untouched(folder):
        return True
    if (stored := _read(folder)) is None:
        return False
    compiled = [path for path in stored["digests"] if path.endswith(".pyc")]
    return all(digest == stored["digests"][path] for path, digest in digests.of(folder, compiled).items())


def forget(folder: Path, paths: Collection[str]) -> None:
    """Takes paths out of the record, such as the bytecode that a repair has removed."""
    if stored := _read(folder):
        for path in paths:
            stored["digests"].pop(path, None)
            stored["stamps"].pop(path, None)
        _write(folder, stored["digests"], stored["stamps"])


def is_made_later(path: str) -> bool:
    """Whether the file may appear after the build, as bytecode and the fusions' hook do."""
    return (path.endswith(".pyc") and "/__pycache__/" in path) or path.endswith(f"/{FUSIONS_HOOK}")


def _is_untouched(folder: Path) -> bool:
    noted = files.read(folder / _UNTOUCHED)
    return bool(noted) and noted == digests.fingerprint(folder)


def _differing(folder: Path, stored: _Stored, stamps: Mapping[str, str]) -> Wanted:
    wanted = stored["digests"]
    moved = [path for path, stamp in stored["stamps"].items() if stamps.get(path) != stamp]
    actual = digests.of(folder, moved)
    differing: Wanted = {path: wanted[path] for path in moved if actual[path] != wanted[path]}
    added = stamps.keys() - wanted.keys()
    return differing | {path: None for path in added if not is_made_later(path)}


def _differing_from_wheels(folder: Path, release: ReleaseRecord) -> Wanted:
    """For a release without a record of its contents, as the first sparkfleet built them."""
    allowed = wheels.listed(folder, folder.glob("venv/lib/*/site-packages/*.dist-info"))
    patched: Wanted = {}
    for source in release["patched"].values():
        patched |= {str(Path(source["root"], path)): after for path, after in source["files"].items()}
    # Some wheels list wrong hashes, so only what was written since the build is held to them.
    built = (folder / release_record.NAME).stat().st_mtime_ns
    untouched = {path for path, status in digests.walk(folder) if status.st_mtime_ns <= built}
    suspects = [path for path in allowed.keys() - untouched - patched.keys() if not is_made_later(path)]
    actual = digests.of(folder, [*suspects, *patched])
    differing: Wanted = {path: min(allowed[path]) for path in suspects if actual[path] not in allowed[path]}
    return differing | {path: after for path, after in patched.items() if actual[path] != after}


def _write(folder: Path, found: Wanted, stamps: dict[str, str]) -> None:
    records.write(folder / NAME, _Stored(format=FORMAT, digests=found, stamps=stamps), compact=True)


def _read(folder: Path) -> _Stored | None:
    stored: _Stored | None = records.read_or_none(folder / NAME, FORMAT)
    if stored is None:
        return None
    try:
        is_whole = stored["digests"].keys() == stored["stamps"].keys()
    except (KeyError, AttributeError):
        return None
    return stored if is_whole else None
