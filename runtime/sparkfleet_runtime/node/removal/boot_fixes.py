"""What keeps a host up: the watchdog's driver, boot flags, and the pin of its GPU's driver.

The kernel and the driver stay, so what they need is handed over, as files that are the owner's from then on.
"""

import re
from pathlib import Path
from typing import Literal, TypedDict

from sparkfleet_runtime.node import files
from sparkfleet_runtime.node.cuda import repository
from sparkfleet_runtime.node.layout import Layout
from sparkfleet_runtime.node.process import run
from sparkfleet_runtime.node.removal import erasing, services
from sparkfleet_runtime.node.system import before, sbsa

GRUB = Path("/etc/default/grub.d/zz-sparkfleet.cfg")
PINS = Path("/etc/apt/preferences.d/sparkfleet-cuda")
MODPROBE = [Path(top, "modprobe.d") for top in ("/etc", "/usr/local/lib", "/usr/lib", "/lib")]
MENU_DUE = "update-grub"


class Fix(TypedDict):
    kind: Literal["watchdog", "flags", "pin"]
    path: str
    heir: str | None  # the owner's file that takes its place, if the host needs it
    flags: list[str]


def survey() -> list[Fix]:
    found = []
    if erasing.with_drafts([sbsa.UNIT]):
        heir = sbsa.UNIT.with_name("gb10-sbsa-watchdog.service")
        is_needed = sbsa.UNIT.exists() and _is_blacklisted()
        found.append(Fix(kind="watchdog", path=str(sbsa.UNIT), heir=_if(is_needed, heir), flags=[]))
    if erasing.with_drafts([GRUB]) or _menu_due().exists():
        # That another file names a flag says nothing, since a later one may undo it.
        flags = _flags()
        heir = GRUB.with_name("zz-gb10.cfg")
        found.append(Fix(kind="flags", path=str(GRUB), heir=_if(bool(flags), heir), flags=flags))
    if erasing.with_drafts([PINS]):
        is_needed = PINS.exists() and repository.is_listed_by_others()
        heir = PINS.with_name("gb10-driver")
        found.append(Fix(kind="pin", path=str(PINS), heir=_if(is_needed, heir), flags=[]))
    return found


def settle(layout: Layout, fix: Fix) -> None:
    """Deletes our file, after its heir has been written, if it has one."""
    path = Path(fix["path"])
    heir = Path(fix["heir"]) if fix["heir"] else None
    if heir and fix["kind"] == "flags":
        _append(heir, path.read_text())
    elif heir and not heir.exists():
        files.write(heir, path.read_bytes())

    if fix["kind"] == "watchdog":
        if heir:
            run(["systemctl", "enable", heir.name])
        # That leaves the driver loaded.
        run(["systemctl", "stop", path.name], check=False)
        services.delete_unit(path.name)
        run(["systemctl", "daemon-reload"])
        return
    if fix["kind"] == "flags":
        files.write(_menu_due(), "")
    for ours in erasing.with_drafts([path]):
        ours.unlink()
    if fix["kind"] == "flags":
        run(["update-grub"], timeout=300, survive=True)
        _menu_due().unlink()


def _if(is_needed: bool, heir: Path) -> str | None:
    return str(heir) if is_needed else None


def _menu_due() -> Path:
    """Tells the run after a killed one that GRUB's menu still has the flags of a file that is gone."""
    return before.FOLDER / MENU_DUE


def _is_blacklisted() -> bool:
    """Otherwise udev loads the driver at every boot."""
    texts = [files.read(path) or "" for folder in MODPROBE for path in folder.glob("*.conf")]
    return any(re.search(r"^\s*blacklist\s+sbsa[-_]gwdt\b", text, re.MULTILINE) for text in texts)


def _append(heir: Path, text: str) -> None:
    """An earlier removal, or a killed one, may have written the heir."""
    earlier = files.read(heir) or ""
    if text not in earlier:
        files.write(heir, "\n".join([*earlier.splitlines(), text]))


def _flags() -> list[str]:
    text = re.sub(r"#.*", "", files.read(GRUB) or "")
    values = re.findall(r"GRUB_CMDLINE_LINUX(?:_DEFAULT)?=[\"']([^\"']*)", text)
    words = (word for value in values for word in value.split() if not word.startswith("$"))
    return list(dict.fromkeys(words))
