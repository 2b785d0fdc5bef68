"""What the host was like before sparkfleet changed it, as far as the host itself no longer shows that.

A change is noted before it is made, so a kill loses nothing. The record lies outside the root, since
packages come before the root is made, and the root may move.
"""

import pwd
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypedDict

from sparkfleet_runtime.node import disk, files, records
from sparkfleet_runtime.node.layout import USER

FORMAT = 1
FOLDER = Path("/var/lib/sparkfleet")
NAME, LOCK = "before.json", "before.lock"
SYSCTLS = Path("/proc/sys")


class PortBefore(TypedDict):
    up: bool
    mtu: int
    addresses: list[str]  # that were set with `ip`, and so come back from no file
    ipv6: dict[str, str]  # its sysctls, by their paths


class Record(TypedDict):
    is_whole: bool  # false if a version that kept no record has changed the host
    roots: list[str]
    packages: list[str]  # that we installed, without their dependencies
    holds: list[str]  # that we set
    sysctls: dict[str, str]  # the first value, by its path under /proc/sys
    ports: dict[str, PortBefore]
    netplans: dict[str, str]  # the own name of each file that we set aside, by its present one
    leaving: dict[str, list[str]]  # our addresses on each port that a removal has begun to give back


def read() -> Record:
    """Without a record, the service user tells whether sparkfleet has been here."""
    record = Record(
        is_whole=not any(account.pw_name == USER for account in pwd.getpwall()),
        roots=[],
        packages=[],
        holds=[],
        sysctls={},
        ports={},
        netplans={},
        leaving={},
    )
    if stored := records.read_or_none(_path(), FORMAT):
        record.update(stored)
    return record


@contextmanager
def changing() -> Iterator[Record]:
    with disk.locked(FOLDER / LOCK):
        record = read()
        yield record
        records.write(_path(), {**record, "format": FORMAT})


def note_packages(names: Iterable[str]) -> None:
    """Takes those that are about to be installed, and that the host lacks."""
    with changing() as record:
        record["packages"] = sorted({*record["packages"], *(name.partition("=")[0] for name in names)})


def note_holds(names: Iterable[str]) -> None:
    """Takes those that are about to be held, and that the user has not held."""
    with changing() as record:
        record["holds"] = sorted({*record["holds"], *names})


def note_sysctls(drop_in: Path, text: str) -> None:
    """Takes a file for sysctl.d that is about to be written. What it sets already has lost its old value."""
    ours_already = sysctl_paths(files.read(drop_in) or "")
    with changing() as record:
        for name in sysctl_paths(text):
            value = files.read(SYSCTLS / name)
            if value is not None and name not in ours_already:
                record["sysctls"].setdefault(name, value.strip())


def note_root(root: Path) -> None:
    with changing() as record:
        record["roots"] = sorted({*record["roots"], str(root)})


def sysctl_paths(text: str) -> list[str]:
    """A key with slashes is a path as it stands, and may hold an interface's name with a dot."""
    keys = re.findall(r"^([\w/.-]+)\s*=", text, re.MULTILINE)
    return [key if "/" in key else key.replace(".", "/") for key in keys]


def _path() -> Path:
    return FOLDER / NAME
