"""What a release on this node is, and whether it is still as it was built."""

import shutil
from pathlib import Path
from typing import TypedDict

from sparkfleet_runtime.node import files, state
from sparkfleet_runtime.node.builds import (
    compilers,
    contents,
    folders,
    release_record,
    store,
    supplies,
    tools,
    wheels,
)
from sparkfleet_runtime.node.builds.contents import Wanted
from sparkfleet_runtime.node.builds.release_record import PatchVerdict, ReleaseRecord
from sparkfleet_runtime.node.layout import Layout


class Condition(TypedDict):
    """What has become of an environment."""

    complete: bool  # whether it was built to the end
    drift: Wanted  # the files that differ now, with what each should be
    stale: bool  # whether `restamp` would make the next look quicker
    patches: list[PatchVerdict]
    warnings: list[str]  # from its build


class BuildResources(TypedDict):
    """What a node has that a build can use."""

    state: Condition  # of the folder to be built
    occupied: bool  # whether the folder holds something that must stay until another build is complete
    lacks_extension: bool  # whether it was built without exllamav3's
    stored: list[str]  # the keys in the store
    arriving: dict[str, int]  # the bytes so far of files on their way there
    has_uv: bool
    has_python: bool
    warm: bool  # whether uv's cache holds packages
    cached: list[str]  # those packages as NAME-VERSION, if the folder is to be built
    wheelhouse: dict[str, int] | None  # its wheels' sizes, by name
    free_memory: int


class Ingredients(TypedDict):
    """What went into a release, beside what its record says."""

    lock: str
    runtime_version: str | None
    runtime_hashes: dict[str, str]  # by each file's path in its wheel


def is_built(layout: Layout, id: str) -> bool:
    return _finished_record(layout, layout.release(id)) is not None


def record_of(layout: Layout, id: str) -> ReleaseRecord | None:
    return _finished_record(layout, layout.release(id))


def ingredients_of(layout: Layout, id: str) -> Ingredients:
    folder = layout.release(id)
    found = Ingredients(
        lock=files.read(folder / "requirements.lock") or "", runtime_version=None, runtime_hashes={}
    )
    for info in folder.glob("venv/lib/*/site-packages/sparkfleet_runtime-*.dist-info"):
        found["runtime_version"] = info.stem.partition("-")[2]
        listed = wheels.listed(info.parent, [info])
        found["runtime_hashes"] = {
            path: min(hashes) for path, hashes in listed.items() if not path.startswith("..")
        }
    return found


def inspect(layout: Layout, id: str) -> Condition:
    return _condition(layout, layout.release(id))


def survey(layout: Layout, folder: str, uv: str, python: str, wheelhouse: str | None) -> BuildResources:
    """All that planning a build needs to know, in one call."""
    offered = Path(wheelhouse).glob("*.whl") if wheelhouse and Path(wheelhouse).is_dir() else None
    path = layout.root / folder
    condition = _condition(layout, path)
    cached = () if condition["complete"] else layout.package_cache.glob("archive-*/*/*.dist-info")
    return {
        "state": condition,
        "cached": [info.stem for info in cached],
        "occupied": path.exists() and (layout.is_complete(path) or _is_needed(layout, path)),
        "lacks_extension": layout.is_complete(path) and release_record.lacks_extension(path),
        "stored": store.keys(layout),
        "arriving": supplies.arriving(layout),
        "has_uv": (layout.root / f"builds/uv-{uv}").exists(),
        "has_python": tools.present_python(layout, python) is not None,
        "warm": any(layout.package_cache.glob("archive-*/*")),
        "wheelhouse": None if offered is None else {w.name: w.stat().st_size for w in offered if w.exists()},
        "free_memory": compilers.free_memory(),
    }


def restamp(layout: Layout, id: str) -> None:
    contents.restamp(layout.release(id))


def prune(layout: Layout, keep_ids: list[str]) -> list[str]:
    """Remove our other releases, and what only they used, but none that is in use. Returns their ids."""
    others = [path for path in folders.ours(layout, "releases") if path.name not in keep_ids]
    gone = [path for path in others if not _is_needed(layout, path)]
    for path in gone:
        folders.remove(layout, path)
    # The fusions' environments draw on the store too.
    left = [*folders.ours(layout, "releases"), *folders.ours(layout, "fusions")]
    records = filter(None, map(release_record.read, left))
    kept = {key for r in records for key in (*r["products"], *r["sources"].values())}
    for environment in left:
        kept.update(supplies.locked_by(environment))
    store.keep_only(layout, kept)
    supplies.drop_leftovers(layout)
    _drop_unlinked_packages(layout)
    contents.restamp_releases(layout)
    return [path.name for path in gone]


def _is_needed(layout: Layout, folder: Path) -> bool:
    stored = state.read(layout)
    deployments = filter(None, (stored["current"], stored["trial"]))
    is_deployed = any(layout.release(deployment["release"]) == folder for deployment in deployments)
    return is_deployed or folders.is_in_use(folder)


def _condition(layout: Layout, folder: Path) -> Condition:
    record = _finished_record(layout, folder)
    if record is None:
        return Condition(complete=False, drift={}, stale=False, patches=[], warnings=[])
    comparison = contents.compare(folder, record)
    return Condition(
        complete=True,
        drift=dict(sorted(comparison.differing.items())),
        stale=comparison.stale,
        patches=record["patches"],
        warnings=record["warnings"],
    )


def _finished_record(layout: Layout, folder: Path) -> ReleaseRecord | None:
    return release_record.read(folder) if layout.is_complete(folder) else None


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
