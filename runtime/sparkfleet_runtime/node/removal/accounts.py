"""The users and groups that sparkfleet added."""

import grp
from pathlib import Path

from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.node import files
from sparkfleet_runtime.node.layout import BUILDER, USER, Layout
from sparkfleet_runtime.node.process import run, tail

ETC = Path("/etc")
_HOMES = {USER: "/cache", BUILDER: "/builds/home"}  # under the root
# userdel leaves the account in these. That of passwd comes last, since it shows what a killed run has left.
_BACKUPS = ("shadow-", "gshadow-", "group-", "passwd-")


def ours() -> dict[str, str]:
    """Each account, with the root that it was made for. One that an administrator made has another home."""
    rows = _rows("passwd-") | _rows("passwd")
    found = {}
    for name, home in _HOMES.items():
        if name in rows and rows[name][5].endswith(home) and rows[name][6].endswith("/nologin"):
            found[name] = rows[name][5].removesuffix(home)
    return found


def delete(layout: Layout) -> None:
    # One that is half gone comes first, since the next userdel writes the backups anew.
    for name in sorted(ours(), key=lambda name: name in _rows("passwd")):
        if name in _rows("passwd"):
            _run("userdel", name)
        # userdel leaves a group that somebody has joined.
        if any(group.gr_name == name for group in grp.getgrall()):
            _run("groupdel", name)
        for backup in _BACKUPS:
            _drop_row(ETC / backup, name)


def _run(program: str, name: str) -> None:
    done = run([program, name], check=False)
    if done.returncode:
        remedy = "End what runs as that user, or mend what this names, and run remove.py again."
        raise SparkfleetError(f"`{program} {name}` failed. {remedy}{tail(done.stderr)}")


def _rows(file: str) -> dict[str, list[str]]:
    rows = (line.split(":") for line in (files.read(ETC / file) or "").splitlines())
    return {row[0]: row for row in rows if len(row) == 7}


def _drop_row(path: Path, name: str) -> None:
    if not path.exists():
        return
    lines = path.read_bytes().splitlines(keepends=True)
    kept = [line for line in lines if not line.startswith(f"{name}:".encode())]
    if kept != lines:
        files.write(path, b"".join(kept), path.stat().st_mode & 0o777, path.group())
