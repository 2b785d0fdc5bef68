"""Whether `sparkfleet_root` is a place from which root may run code, and holds nothing in our way."""

import grp
import os
import pwd
import re
import shlex
import stat
from contextlib import suppress
from pathlib import Path

from sparkfleet_runtime.node import files
from sparkfleet_runtime.node.layout import USER, Layout

CLAIM = ".sparkfleet-root"
_MADE = "Folders that it made, from this one up:"
FOLDERS = ("artifacts", "builds", "cache", "fusions", "logs", "monitoring", "releases", "secrets")
FILES = (
    "agent.pyz",
    "bench.json",
    "proof.json",
    "proof.spare.json",
    "state.json",
    "state.spare.json",
    "sparkfleet-version.json",
)


def faults(layout: Layout) -> list[str]:
    """Each is a sentence with its remedy."""
    return [*_open_parents(layout.root), *(_open_parts(layout) or _strangers(layout))]


def is_claimed(layout: Layout) -> bool:
    return (layout.root / CLAIM).exists()


def claim(layout: Layout) -> None:
    """It says which folders we made, since it stays with the models when all other records have gone."""
    if is_claimed(layout):
        made = len(made_folders(layout))
    elif is_ours(layout):
        made = 1  # Nothing tells, and a root from before the claim has at least been in our use.
    else:
        made = sum(not folder.exists() for folder in (layout.root, *layout.root.parents))
    text = f"sparkfleet manages {', '.join(FOLDERS + FILES)} here.\n{_MADE} {made}\n"
    files.write(layout.root / CLAIM, text)


def made_folders(layout: Layout) -> list[Path]:
    """The root and its parents, as far as they were not there before us."""
    made = re.search(rf"{_MADE} (\d+)", files.read(layout.root / CLAIM) or "")
    return [layout.root, *layout.root.parents][: int(made[1]) if made else 0]


def _open_parents(root: Path) -> list[str]:
    """Who can write a parent can put another root in its place. The login user has sudo, and so may."""
    login = int(os.environ.get("SUDO_UID", "0"))
    found = []
    for path in dict.fromkeys([*root.parents, *Path(os.path.realpath(root)).parents]):
        if not path.exists():
            continue
        # In a sticky folder, such as /var/tmp, only its owner can replace what is there already.
        is_held = path.stat().st_mode & stat.S_ISVTX and _owners_below(path, root) <= {0, login}
        if (who := _other_writer(path, {0, login})) and not (is_held and path.stat().st_uid == 0):
            found.append(
                f"{who} can write {path}, and so could replace {root}, from which root runs code. "
                f"Run `sudo chown root: {_word(path)} && sudo chmod go-w {_word(path)}`, "
                "or set another sparkfleet_root."
            )
    return found


def _owners_below(parent: Path, root: Path) -> set[int | None]:
    """Of the entries in `parent` that lead to the root. None stands for one that anybody may still make."""
    ways = [root, *root.parents, Path(os.path.realpath(root)), *Path(os.path.realpath(root)).parents]
    entries = [path for path in ways if path.parent == parent and path != parent]
    return {path.lstat().st_uid if os.path.lexists(path) else None for path in entries}


def _open_parts(layout: Layout) -> list[str]:
    if layout.root.exists() and not layout.root.is_dir():
        return [f"{layout.root} is a file. Set sparkfleet_root to a folder."]
    parts = [layout.root]
    if is_ours(layout):
        parts += [layout.root / name for name in (*FOLDERS, *FILES) if name != layout.cache.name]
    found = []
    for path in parts:
        if path.exists() and (who := _other_writer(path, {0})):
            found.append(
                f"{who} can write {path}, and root runs code from {layout.root}. Run `sudo chown root "
                f"{_word(path)} && sudo chmod go-w {_word(path)}`, or set sparkfleet_root to a new folder."
            )
    return found


def _strangers(layout: Layout) -> list[str]:
    if is_ours(layout):
        # These two change owner, which must not reach through a link.
        taken = [path.name for path in (layout.cache, layout.secrets) if path.is_symlink()]
        taken = [] if has_service_folders(layout) else taken
    else:
        taken = [name for name in (*FOLDERS, *FILES) if not is_vacant(layout.root / name)]
    if not taken:
        return []
    return [
        f"{layout.root} holds {', '.join(taken)}, which sparkfleet did not make and would take over. Move "
        f"them, or set sparkfleet_root to a new folder, such as {layout.root / 'sparkfleet'}."
    ]


def is_ours(layout: Layout) -> bool:
    """A root from before the claim is known by its agent and the service user's folders."""
    return is_claimed(layout) or (layout.agent.exists() and has_service_folders(layout))


def has_service_folders(layout: Layout) -> bool:
    with suppress(KeyError, FileNotFoundError):
        return layout.cache.owner() == USER and layout.secrets.group() == USER
    return False


def is_vacant(path: Path) -> bool:
    """An empty folder may be a disk that was mounted there for us."""
    if not os.path.lexists(path):
        return True
    if path.is_symlink() or not path.is_dir() or path.name in FILES:
        return False
    if _user_name(path.stat().st_uid) != USER and _other_writer(path, {0}):
        return False
    return set(os.listdir(path)) <= {"lost+found"}


def _other_writer(path: Path, trusted: set[int]) -> str | None:
    status = path.stat()
    if status.st_uid not in trusted:
        return f"The user {_user_name(status.st_uid)}"
    if status.st_mode & stat.S_IWOTH:
        return "Every user"
    if not status.st_mode & stat.S_IWGRP:
        return None
    # With an access control list, the group's bits stand for all whom it names.
    if "system.posix_acl_access" in os.listxattr(path):
        return "A user in its access control list"
    # Ubuntu gives each user a group of the same name, and makes their folders writable by it.
    group = _group_name(status.st_gid)
    return None if group in map(_user_name, trusted) else f"The group {group}"


def _user_name(uid: int) -> str:
    with suppress(KeyError):
        return pwd.getpwuid(uid).pw_name
    return str(uid)


def _group_name(gid: int) -> str:
    with suppress(KeyError):
        return grp.getgrgid(gid).gr_name
    return str(gid)


def _word(path: Path) -> str:
    return shlex.quote(str(path))
