"""What a release on this node is, and whether it is still as it was built."""

import json
import shutil
from collections.abc import Collection
from pathlib import Path
from typing import Any, TypedDict

from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.node.builds import bytecode, compilers, edits, store
from sparkfleet_runtime.node.builds.environment import RECORD
from sparkfleet_runtime.node.builds.job import Edit, Job, Order
from sparkfleet_runtime.node.layout import MARK, Layout

FORMAT = 1


class Survey(TypedDict):
    state: dict[str, Any]  # as `inspect` gives it
    stored: list[str]  # the keys in the store
    has_uv: bool
    warm: bool  # whether uv's cache holds packages
    wheelhouse: dict[str, int] | None  # its wheels' sizes, by name
    free_memory: int


def inspect(layout: Layout, id: str) -> dict[str, Any]:
    """The release's record, with `complete`, in `drift` the patched files that differ now, and in `written`
    the time of its build or last repair: a rank that started earlier may have loaded other code."""
    return inspect_folder(layout, f"releases/{id}")


def inspect_folder(layout: Layout, folder: str) -> dict[str, Any]:
    path = layout.root / folder
    record = _read_record(path) if layout.is_complete(path) else None
    if record is None:
        empty: dict[str, Any] = {"stack": None, "sources": {}, "patches": [], "patched": {}, "warnings": []}
        return {**empty, "id": path.name, "complete": False, "drift": [], "written": None}
    drift = [
        name
        for source in record["patched"].values()
        for name, expected in source["files"].items()
        if store.digest(path / source["root"] / name) != expected
    ]
    return {**record, "complete": True, "drift": drift, "written": (path / MARK).stat().st_mtime}


def survey(layout: Layout, folder: str, uv: str, wheelhouse: str | None) -> Survey:
    """All that planning a build needs to know, in one call."""
    wheels = Path(wheelhouse).glob("*.whl") if wheelhouse and Path(wheelhouse).is_dir() else None
    return {
        "state": inspect_folder(layout, folder),
        "stored": [file.parent.name for file in store.folder(layout).glob("[!.]*/*")],
        "has_uv": (layout.root / f"builds/uv-{uv}").exists(),
        "warm": any(layout.root.glob("builds/uv-cache/archive-*/*")),
        "wheelhouse": None if wheels is None else {w.name: w.stat().st_size for w in wheels if w.exists()},
        "free_memory": compilers.free_memory(),
    }


def repair(layout: Layout, order: Order, changes: dict[str, list[Edit]]) -> None:
    """Put back the patched files, given by source, that differ from the record."""
    job = Job(layout, order)
    for name, source in inspect_folder(layout, order["folder"])["patched"].items():
        root = job.folder / source["root"]
        for edit in changes[name]:
            path = root / edit["path"]
            if edit["path"] in source["files"] and store.digest(path) != edit["after"]:
                (job.folder / MARK).touch()
                job.say(f"Restoring {edit['path']}")
                edits.write(root, edit)
                bytecode.compile_files(job, [path])


def prune(layout: Layout, keep_ids: Collection[str]) -> list[str]:
    """Remove the other releases, and what only they used. Returns their ids."""
    gone = [path for path in sorted(layout.root.glob("releases/*/")) if path.name not in keep_ids]
    for path in gone:
        (path / MARK).unlink(missing_ok=True)  # first, so that a kill leaves nothing that looks complete
        shutil.rmtree(path)
        (layout.logs / f"build-releases-{path.name}.log").unlink(missing_ok=True)
    # Other roles' environments count too.
    records = filter(None, (_read_record(path.parent) for path in layout.root.glob(f"*/*/{RECORD}")))
    store.keep_only(layout, {key for r in records for key in (*r["products"], *r["sources"].values())})
    _drop_unlinked_packages(layout)
    return [path.name for path in gone]


def _drop_unlinked_packages(layout: Layout) -> None:
    """uv keeps every version for ever. Environments hard-link its files, so one link means no user."""
    trash = layout.root / "builds/work/dropped"
    shutil.rmtree(trash, ignore_errors=True)
    cache = layout.root / "builds/uv-cache"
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
