"""What the next boot will run."""

import re
from pathlib import Path
from typing import TypedDict

from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.node import files
from sparkfleet_runtime.node.process import run

MENU = Path("/boot/grub/grub.cfg")


class Entry(TypedDict):
    kernel: str
    flags: list[str]
    is_default: bool  # An owner may have chosen another entry.


def first_entry() -> Entry | None:
    """That of the newest kernel, which is not the running one after an update."""
    menu = files.read(MENU) or ""
    line = re.search(r"^\s*linux\s+\S*/vmlinuz-(\S+)(.*)", menu, re.MULTILINE)
    if not line:
        return None
    return Entry(kernel=line[1], flags=line[2].split(), is_default='set default="0"' in menu)


def update(drop_in: Path, text: str) -> None:
    before = files.read(drop_in)
    files.write(drop_in, text)
    try:
        run(["update-grub"], timeout=300)
    except SparkfleetError:
        # The next deploy would otherwise take the flags for set.
        if before is None:
            drop_in.unlink()
        else:
            files.write(drop_in, before)
        raise
