"""The steps that make an environment, in the order in which the controller calls them."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.node import files
from sparkfleet_runtime.node.builds import (
    bytecode,
    contents,
    edits,
    folders,
    release_record,
    store,
    supplies,
    swap,
    tools,
    wheels,
)
from sparkfleet_runtime.node.builds.job import Edit, Job, Order, Tree
from sparkfleet_runtime.node.builds.release_record import ReleaseRecord
from sparkfleet_runtime.node.layout import MARK, Layout


def create(layout: Layout, order: Order, lock: str) -> None:
    """An environment with the locked packages, in place of whatever an unfinished build left."""
    job = Job(layout, order)
    # The log comes first, since it shows that the folder is ours.
    job.note("Starting")
    if job.folder.exists():
        if folders.is_in_use(job.folder):
            raise SparkfleetError(f"{job.folder} has come into use since the plan was made. Deploy again.")
        (job.folder / MARK).unlink(missing_ok=True)
        shutil.rmtree(job.folder)
    job.folder.mkdir(parents=True)
    (job.folder / "requirements.lock").write_text(lock)
    if supplied := order.get("supplied"):
        supplies.link_wheels(job, supplied["wheels"])
    python = tools.find_python(job)
    job.uv(
        f"Making an environment on {python}", "venv", "--no-project", "--python", python, job.folder / "venv"
    )
    count = lock.count("==")
    _install_lock(job, "Installing 1 locked package" if count == 1 else f"Installing {count} locked packages")


def patch_locked(layout: Layout, order: Order, changes: list[Edit]) -> None:
    edits.apply(Job(layout, order).site, changes)


def add_wheel(layout: Layout, order: Order, key: str, changes: list[Edit]) -> None:
    job = Job(layout, order)
    _install_wheel(job, store.require(layout, key))
    edits.apply(job.site, changes)


def add_extension(layout: Layout, order: Order, key: str) -> None:
    library = store.require(layout, key)
    files.write(Job(layout, order).site / library.name, library.read_bytes(), 0o755)


def leave_out_extension(layout: Layout, order: Order, reason: str) -> None:
    """Left alone, exllamav3 would try the same hour of compiling at every import, inside a rank too."""
    files.write(Job(layout, order).site / "exllamav3/ext.py", f"raise ImportError({reason!r})\n")


def add_checkout(layout: Layout, order: Order, tree: Tree) -> None:
    """A source that is not built: its folder goes on the path."""
    job = Job(layout, order)
    project = unpack(job, tree, job.folder / "sources" / tree["name"])
    files.write(job.site / f"sparkfleet-source-{tree['name']}.pth", os.fsencode(project) + b"\n")
    bytecode.compile_files(job, list(project.rglob("*.py")))


def add_runtime(layout: Layout, order: Order, name: str, wheel: bytes) -> None:
    job = Job(layout, order)
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, name).write_bytes(wheel)
        _install_wheel(job, Path(scratch, name), "--no-cache", "--link-mode=copy")


def finish(layout: Layout, order: Order, record: ReleaseRecord, compiled: list[str]) -> None:
    """Makes the environment complete. `compiled` names the sources that were built into wheels."""
    job = Job(layout, order)
    bytecode.make(job)
    for name, source in record["patched"].items():
        if name in compiled:
            # These were patched before their build, and only some are in the wheel as they were.
            hashes = source["files"].items()
            source["files"] = {
                path: after for path, after in hashes if store.digest(job.site / path) == after
            }
    release_record.write(job.folder, record)
    if order["anew"]:
        swap.prepare(job)
    job.note("Hashing its files")
    contents.record(job.folder)
    # After a power cut the mark must not stand over files that never reached the disk.
    subprocess.run(["sync", "--file-system", job.folder], check=True)
    files.write(job.folder / MARK, b"")
    job.note("Complete")
    if order["anew"]:
        swap.replace(job)
    contents.restamp_releases(layout)


def unpack(job: Job, tree: Tree, folder: Path) -> Path:
    """Returns the patched project's folder."""
    folder.mkdir(parents=True)
    archive = store.require(job.layout, tree["key"])
    job.run(f"Unpacking {tree['name']}", ["tar", "--no-same-owner", "-xf", archive, "-C", folder])
    edits.apply(folder / tree["subdirectory"], tree["changes"])
    return folder / tree["subdirectory"]


def _install_lock(job: Job, doing: str) -> None:
    lock = job.folder / "requirements.lock"
    if lock.stat().st_size:
        options = ["--require-hashes", "--no-deps", "--only-binary=:all:"]
        options += ["--no-index"] if job.order["no_index"] else []
        try:
            wheels.install(job, doing, *options, "-r", lock)
        except SparkfleetError as error:
            if job.order["no_index"] or "Failed to fetch" not in str(error):
                raise
            remedy = (
                "If this node has no internet, run `sparkfleet stack gather`, and set sparkfleet_supplies."
            )
            raise SparkfleetError(f"{error}\n{remedy}") from None


def _install_wheel(job: Job, wheel: Path, *more: str) -> None:
    options = ["--no-deps", "--offline", *more]
    wheels.install(job, f"Installing {wheel.name}", *options, wheel.as_uri())
