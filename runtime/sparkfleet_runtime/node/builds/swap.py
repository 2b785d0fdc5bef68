"""Puts an environment that was built anew in the place of one that may be serving."""

import shutil

from sparkfleet_runtime.node import files
from sparkfleet_runtime.node.builds import contents, digests, folders, mending
from sparkfleet_runtime.node.builds.job import Job


def prepare(job: Job) -> None:
    _move_paths(job)
    mending.set_aside(job.layout, job.destination, _edited(job))
    # The plan has counted on the checks that this release passed.
    if (checks := job.destination / "checks.json").exists():
        shutil.copy(checks, job.folder)


def replace(job: Job) -> None:
    """Ranks that run keep the files that they have open, and find the others under the same names."""
    old = job.folder.with_name(".sparkfleet-replaced")
    shutil.rmtree(old, ignore_errors=True)
    job.destination.rename(old)
    job.folder.rename(job.destination)
    job.log.replace(folders.log(job.layout, job.destination))
    shutil.rmtree(old)


def _move_paths(job: Job) -> None:
    """Scripts name their Python, and a .pth file its checkout. Only the end of a path is never escaped."""
    group = job.folder.parent.name
    old = f"/{group}/{job.folder.name}/".encode()
    new = f"/{group}/{job.destination.name}/".encode()
    for path in [*job.python.parent.iterdir(), *job.site.glob("*.pth")]:
        if path.is_symlink() or not path.is_file():
            continue
        content = path.read_bytes()
        if old in content:
            files.write(path, content.replace(old, new), path.stat().st_mode & 0o755)


def _edited(job: Job) -> list[str]:
    paths = [path for path in digests.scan(job.destination) if not contents.is_made_later(path)]
    old = digests.of(job.destination, paths)
    new = digests.of(job.folder, paths)
    # An installer's own notes hold paths and times.
    return [path for path in paths if old[path] != new[path] and ".dist-info/" not in path]
