"""Wheels and Python from the controller. They lie in the store under their hashes."""

import json
import re
import shutil
from pathlib import Path

from sparkfleet_runtime.node import files
from sparkfleet_runtime.node.artifacts.pool import Pool
from sparkfleet_runtime.node.builds import store
from sparkfleet_runtime.node.builds.job import Job, Order, SuppliedPython
from sparkfleet_runtime.node.layout import Layout

POOL = "builds"  # the folder under the root in which they arrive


def arriving(layout: Layout) -> dict[str, int]:
    """The bytes of each file that an interrupted upload has left."""
    return Pool(layout, POOL).received()


def size_so_far(layout: Layout, path: str) -> int:
    """Of a file that the controller is putting there."""
    try:
        return Path(path).stat().st_size
    except FileNotFoundError:
        return 0


def admit(layout: Layout, names: dict[str, str]) -> None:
    """Moves the files with these hashes, which the pool has verified, into the store."""
    for digest, name in names.items():
        incoming = Path(store.expect(layout, digest))
        file = (Pool(layout, POOL).verified / digest).rename(incoming / name)
        store.enter(layout, digest, file, digest)


def drop_leftovers(layout: Layout) -> None:
    """Of an upload that no deploy went on with."""
    shutil.rmtree(Pool(layout, POOL).root, ignore_errors=True)


def keys_of(order: Order) -> list[str]:
    supplied = order.get("supplied")
    if not supplied:
        return []
    python = supplied["python"]
    return [*supplied["wheels"], *([python["sha256"]] if python else [])]


def locked_by(environment: Path) -> list[str]:
    """The keys that its wheels would have. They stay, since the next release most likely needs them too."""
    return re.findall(r"sha256:([0-9a-f]{64})", files.read(environment / "requirements.lock") or "")


def links(layout: Layout, group: str) -> Path:
    """uv's cache knows a wheel by its folder, so all builds of a group use the same one."""
    return layout.root / "builds/wheels" / group


def link_wheels(job: Job, keys: list[str]) -> None:
    """Symbolic links, since a hard one would change the time by which uv knows that a wheel is the same."""
    folder = links(job.layout, job.destination.parent.name)
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    for key in keys:
        wheel = store.require(job.layout, key)
        (folder / wheel.name).symlink_to(wheel)


def list_python(job: Job, python: SuppliedPython) -> Path:
    """Writes a list of downloads for uv that holds this one build, and returns its path."""
    major, minor, patch = map(int, python["version"].split("."))
    entry = {
        "name": "cpython",
        "arch": {"family": python["machine"], "variant": None},
        "os": "linux",
        "libc": "gnu",
        "major": major,
        "minor": minor,
        "patch": patch,
        "prerelease": "",
        "variant": None,
        "url": store.require(job.layout, python["sha256"]).as_uri(),
        "sha256": python["sha256"],
    }
    path = job.shared / f"python-{job.order['python']}.json"
    files.write(path, json.dumps({f"cpython-{python['version']}-linux-{python['machine']}-gnu": entry}))
    return path
