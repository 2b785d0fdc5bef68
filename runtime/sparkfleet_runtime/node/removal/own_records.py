"""Our files in the folder of the record. They go by name, since a root or the user's files may lie there."""

from pathlib import Path

from sparkfleet_runtime.node.maintenance import unit
from sparkfleet_runtime.node.removal import boot_fixes, erasing
from sparkfleet_runtime.node.system import before


def present() -> list[Path]:
    names = (unit.ORDER.name, unit.CODE.name, boot_fixes.MENU_DUE, before.LOCK, before.NAME)
    return erasing.with_drafts(before.FOLDER / name for name in names)


def delete() -> None:
    for path in present():
        path.unlink()
    erasing.remove_if_empty([before.FOLDER])
