"""Which folders are environments that we built, and removing one."""

import os
import re
import shutil
from contextlib import suppress
from pathlib import Path

from sparkfleet_runtime.node.layout import MARK, Layout

# A rebuild lies beside its environment, with a dot in place of the id's first digit.
_NAME = re.compile(r"[.0-9a-f][0-9a-f]{11}")


def ours(layout: Layout, group: str) -> list[Path]:
    """A build's first act is to write its log, and its last to set the mark. Other folders are not ours."""
    found = []
    for path in sorted((layout.root / group).glob("*")):
        if not _NAME.fullmatch(path.name) or path.is_symlink() or not path.is_dir():
            continue
        if layout.is_complete(path) or log(layout, path).exists():
            found.append(path)
    return found


def beside(folder: Path) -> Path:
    """Where a folder is built anew. The name is as long, so that the paths in its scripts can be swapped."""
    return folder.with_name("." + folder.name[1:])


def log(layout: Layout, folder: Path) -> Path:
    return layout.logs / f"build-{folder.parent.name}-{folder.name}.log"


def is_in_use(folder: Path) -> bool:
    """Whether a process was started from the folder, or has one of its libraries loaded."""
    named = os.fsencode(folder) + b"/venv/"
    mapped = os.fsencode(folder.resolve()) + b"/"
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if named in (process / "cmdline").read_bytes() or mapped in (process / "maps").read_bytes():
                return True
    return False


def remove(layout: Layout, folder: Path) -> None:
    # The log goes last and the mark first, so that what a kill leaves is still ours, and not complete.
    log(layout, folder).touch()
    (folder / MARK).unlink(missing_ok=True)
    shutil.rmtree(folder)
    log(layout, folder).unlink()
