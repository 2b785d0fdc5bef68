"""Holds installed packages to the hashes that their wheels list.

uv checks a wheel once, and from then on links its files out of a cache. An edit to one release reaches
that cache through the link, and would come back in every later build.
"""

import base64
import csv
import json
import os
from collections.abc import Iterable
from pathlib import Path

from sparkfleet_runtime.node import files
from sparkfleet_runtime.node.builds import digests
from sparkfleet_runtime.node.builds.job import Job


def install(job: Job, doing: str, *arguments: str | Path) -> None:
    """Runs `uv pip install`, and again for the packages that the cache held in an altered form."""
    command = ["pip", "install", "--python", job.python, *arguments]
    earlier = set(job.site.glob("*.dist-info"))
    job.uv(doing, *command)
    added = set(job.site.glob("*.dist-info")) - earlier
    shipped = _read_shipped(job)
    altered = [info for info, found in _oddities(job, added).items() if found != shipped.get(info.name, {})]
    if not altered:
        return
    names = sorted(info.name.partition("-")[0] for info in altered)
    for info in altered:
        for path in _cached_strays(job, info):
            (job.folder / path).unlink(missing_ok=True)
    job.uv(f"Dropping {', '.join(names)} from the cache, whose copy differs", "cache", "clean", *names)
    job.uv(f"Installing {', '.join(names)} again", *command, *(f"--reinstall-package={n}" for n in names))
    # These come straight from a verified wheel, so what still differs is its maker's slip.
    shipped |= {info.name: found for info, found in _oddities(job, added).items() if info in altered}
    files.write(_shipped(job), json.dumps(shipped))


def listed(folder: Path, infos: Iterable[Path]) -> dict[str, set[str]]:
    """The hashes that these packages give for each path in an environment. Two may install one file."""
    found: dict[str, set[str]] = {}
    for info in infos:
        site = str(info.parent.relative_to(folder))
        for row in csv.reader((files.read(info / "RECORD") or "").splitlines()):
            if len(row) > 1 and row[1].startswith("sha256="):
                path = os.path.normpath(f"{site}/{row[0]}")
                found.setdefault(path, set()).add(_hexadecimal(row[1].removeprefix("sha256=")))
    return found


def _oddities(job: Job, infos: set[Path]) -> dict[Path, dict[str, str | None]]:
    """For each package, the files that are not as any of them lists, with what they are."""
    by_package = {info: listed(job.folder, [info]) for info in infos}
    allowed: dict[str, set[str]] = {}
    for paths in by_package.values():
        for path, hashes in paths.items():
            allowed.setdefault(path, set()).update(hashes)
    actual = digests.of(job.folder, allowed)
    found = {}
    for info, paths in by_package.items():
        found[info] = {path: actual[path] for path in paths if actual[path] not in allowed[path]}
        found[info] |= digests.of(job.folder, _cached_strays(job, info, paths))
    return found


def _cached_strays(job: Job, info: Path, known: Iterable[str] | None = None) -> list[str]:
    """Files that lie in a package's folder in the cache, and that its wheel does not list."""
    known = set(listed(job.folder, [info]) if known is None else known)
    site = job.site.relative_to(job.folder)
    strays = []
    for cached in job.layout.package_cache.glob(f"archive-*/*/{info.name}/METADATA"):
        if not cached.samefile(info / "METADATA"):
            continue
        archive = str(cached.parents[1])
        for parent, _, names in os.walk(archive):
            inside = f"{site}{parent[len(archive) :]}"
            strays += [f"{inside}/{name}" for name in names if f"{inside}/{name}" not in known]
    # A wheel's .data folder is installed elsewhere, and its metadata cannot list its own hash.
    return [path for path in strays if ".dist-info/" not in path and (job.folder / path).exists()]


def _hexadecimal(digest: str) -> str:
    try:
        return base64.urlsafe_b64decode(digest + "==").hex()
    except ValueError:
        return digest


def _shipped(job: Job) -> Path:
    return job.shared / "as-shipped.json"


def _read_shipped(job: Job) -> dict[str, dict[str, str | None]]:
    """A record that cannot be read costs one more download."""
    try:
        return dict(json.loads(files.read(_shipped(job)) or ""))
    except (ValueError, TypeError):
        return {}
