"""`sparkfleet init`."""

import os
import re
import shlex
from collections.abc import Iterator
from pathlib import Path

import click

from sparkfleet.commands.size import check_hosts
from sparkfleet.site.ansible import read_inventory
from sparkfleet.site.files import write_whole
from sparkfleet.site.project import template_dir
from sparkfleet_runtime.errors import InputError, SparkfleetError

_FOLDERS = ("inventories", "deploys")
_HOSTS = Path("inventories/lab/hosts.yml")


@click.command()
@click.argument("folder", metavar="DIR", type=click.Path(path_type=Path))
@click.option("--hosts", default=4, metavar="N", callback=check_hosts, help="One to eight. The default is 4.")
def init(folder: Path, hosts: int) -> None:
    """Write inventories/ and deploys/ into DIR.

    Files that are there already are kept, so running it again only adds what is missing.

    \b
      sparkfleet init my-lab
      sparkfleet init my-pair --hosts 2
    """
    files = sorted(_template_files())
    _check_way(folder, files)
    kept = [file for file in files if not _write(folder / file, _content(file, hosts))]
    for file in kept:
        click.echo(f"kept {folder / file}")
    if _HOSTS in kept:
        _compare_size(folder / _HOSTS, hosts)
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


def _content(file: Path, hosts: int) -> bytes:
    content = (template_dir() / file).read_bytes()
    if file != _HOSTS:
        return content
    comments = re.findall(r"^#.*", content.decode(), re.MULTILINE)
    lines = [*comments, "sparks:", "  hosts:"]
    for number in range(1, hosts + 1):
        lines.append(f"    spark-{number}: {{ansible_host: 192.0.2.{10 + number}}}")
    return "\n".join([*lines, ""]).encode()


def _compare_size(inventory: Path, hosts: int) -> None:
    try:
        listed = len(read_inventory([str(inventory)]).hosts)
    except SparkfleetError as error:
        click.echo(f"The kept inventory's hosts cannot be counted: {error}")
        return
    if listed != hosts:
        click.echo(f"The kept inventory's size is {listed}, not {hosts}. To change that, edit {inventory}.")


def _write(target: Path, content: bytes) -> bool:
    """A file appears whole or not at all, since the next run keeps whatever it finds."""
    if os.path.lexists(target):
        return False
    target.parent.mkdir(parents=True, exist_ok=True)
    write_whole({target: content})
    return True
