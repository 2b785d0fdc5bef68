"""`sparkfleet init`."""

import os
import shlex
from collections.abc import Iterator
from pathlib import Path

import click

from sparkfleet.site.files import write_whole
from sparkfleet.site.project import template_dir
from sparkfleet_runtime.errors import InputError

_FOLDERS = ("inventories", "deploys")


@click.command()
@click.argument("folder", metavar="DIR", type=click.Path(path_type=Path))
def init(folder: Path) -> None:
    """Write inventories/ and deploys/ into DIR.

    Files that are there already are kept, so running it again only adds what is missing.

    \b
      sparkfleet init my-lab
    """
    files = sorted(_template_files())
    _check_way(folder, files)
    kept = [file for file in files if not _copy(template_dir() / file, folder / file)]
    for file in kept:
        click.echo(f"kept {folder / file}")
    click.echo(
        f"Wrote {len(files) - len(kept)} of {len(files)} files to {folder}.\n"
        "Put your hosts and model in its inventories/lab/, then:\n"
        f"  cd {shlex.quote(str(folder))}\n"
        "  pyinfra inventories/lab.py deploys/serve.py --dry"
    )


def _template_files() -> Iterator[Path]:
    for name in _FOLDERS:
        for path in (template_dir() / name).rglob("*"):
            file = path.relative_to(template_dir())
            if path.is_file() and not any(part.startswith((".", "__pycache__")) for part in file.parts):
                yield file


def _check_way(folder: Path, files: list[Path]) -> None:
    for parent in sorted({parent for file in files for parent in (folder / file).parents}):
        if (parent.exists() or parent.is_symlink()) and not parent.is_dir():
            raise InputError(f"{parent} is not a folder. Move it, or name another DIR.")


def _copy(source: Path, target: Path) -> bool:
    """A file appears whole or not at all, since the next run keeps whatever it finds."""
    if os.path.lexists(target):
        return False
    target.parent.mkdir(parents=True, exist_ok=True)
    write_whole({target: source.read_bytes()})
    return True
