"""What a release on this node is, and whether it is still as it was built."""

import json
import shutil
from collections.abc import Collection
from pathlib import Path
from typing import Any, TypedDict

from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.node import state
from sparkfleet_runtime.node.builds import compilers, contents, folders, store
from sparkfleet_runtime.node.builds.contents import Wanted
from sparkfleet_runtime.node.builds.environment import RECORD
from sparkfleet_runtime.node.layout import Layout

FORMAT = 1


class Survey(TypedDict):
    state: dict[str, Any]  # as `inspect` gives it
    occupied: bool  # whether the folder holds something that must stay until another build is complete
    stored: list[str]  # the keys in the store
    has_uv: bool
    warm: bool  # whether uv's cache holds packages
    wheelhouse: dict[str, int] | None  # its wheels' sizes, by name
    free_memory: int


def is_built(layout: Layout, id: str) -> bool:
    return _finished_record(layout, layout.release(id)) is not None


def inspect(layout: Layout, id: str) -> dict[str, Any]:
    """The release's record, and what has become of it.

    `complete` says that it was built. `drift` holds the files that differ now, with what each should be.
    `stale` says that `restamp` would make the next look quicker.
    """
    return inspect_folder(layout, f"releases/{id}")


def inspect_folder(layout: Layout, folder: str) -> dict[str, Any]:
    path = layout.root / folder
    record = _finished_record(layout, path)
    if record is None:
        empty: dict[str, Any] = {"stack": None, "sources": {}, "patches": [], "patched": {}, "warnings": []}
        return {**empty, "id": path.name, "complete": False, "drift": {}, "stale": False}
    comparison = contents.compare(path, record)
    drift: Wanted = dict(sorted(comparison.differing.items()))
    return {**record, "complete": True, "drift": drift, "stale": comparison.stale}


def survey(layout: Layout, folder: str, uv: str, wheelhouse: str | None) -> Survey:
    """All that planning a build needs to know, in one call."""
    wheels = Path(wheelhouse).glob("*.whl") if wheelhouse and Path(wheelhouse).is_dir() else None
    path = layout.root / folder
    return {
        "state": inspect_folder(layout, folder),
        "occupied": path.exists() and (layout.is_complete(path) or _is_needed(layout, path)),
        "stored": store.keys(layout),
        "has_uv": (layout.root / f"builds/uv-{uv}").exists(),
        "warm": any(layout.package_cache.glob("archive-*/*")),
        "wheelhouse": None if wheels is None else {w.name: w.stat().st_size for w in wheels if w.exists()},
        "free_memory": compilers.free_memory(),
    }


def restamp(layout: Layout, id: str) -> None:
    contents.restamp(layout.release(id))


def prune(layout: Layout, keep_ids: Collection[str]) -> list[str]:
    """Remove our other releases, and what only they used, but none that is in use. Returns their ids."""
    others = [path for path in folders.ours(layout, "releases") if path.name not in keep_ids]
    gone = [path for path in others if not _is_needed(layout, path)]
    for path in gone:
        folders.remove(layout, path)
    # The fusions' environments draw on the store too.
    left = [*folders.ours(layout, "releases"), *folders.ours(layout, "fusions")]
    records = filter(None, map(_read_record, left))
    store.keep_only(layout, {key for r in records for key in (*r["products"], *r["sources"].values())})
    _drop_unlinked_packages(layout)
    contents.restamp_releases(layout)
    return [path.name for path in gone]


def _is_needed(layout: Layout, folder: Path) -> bool:
    stored = state.read(layout)
    deployments = filter(None, (stored["current"], stored["trial"]))
    is_deployed = any(layout.release(deployment["release"]) == folder for deployment in deployments)
    return is_deployed or folders.is_in_use(folder)


def _finished_record(layout: Layout, folder: Path) -> dict[str, Any] | None:
    return _read_record(folder) if layout.is_complete(folder) else None


def _drop_unlinked_packages(layout: Layout) -> None:
    """uv keeps every version for ever. Environments hard-link its files, so one link means no user."""
    trash = layout.root / "builds/work/dropped"
    shutil.rmtree(trash, ignore_errors=True)
    cache = layout.package_cache
    described = cache.glob("archive-*/*/*.dist-info/METADATA")
    unused = {file.parents[1].resolve() for file in described if file.stat().st_nlink == 1}
    # uv trusts its pointers to a package, so they go first.
    for link in [path for path in cache.glob("wheels-*/**/*") if path.resolve() in unused]:
        for suffix in (".rev", ".http", ""):
            link.with_name(link.name + suffix).unlink(missing_ok=True)
    for package in unused:
        trash.parent.mkdir(exist_ok=True)
        shutil.rmtree(package.rename(trash))  # renamed, so that a kill leaves no half of it


def _read_record(release: Path) -> dict[str, Any] | None:
    """None if the release is past mending, and so has to be built again."""
    try:
        record = json.loads((release / RECORD).read_text(encoding="utf-8-sig"))
    except (FileNotFoundError, ValueError):
        return None
    if not isinstance(record, dict) or not isinstance(record.get("format"), int):
        return None
    if record["format"] > FORMAT:
        raise SparkfleetError(f"{release / RECORD} has format {record['format']}. Upgrade sparkfleet.")
    return record if (release / "venv/bin/python").exists() else None
