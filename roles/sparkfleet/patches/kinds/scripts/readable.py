"""What a script may read besides its scratch copy: the system, sparkfleet's Python, and its own folder."""

import os
import re
import site
import ssl
import stat
import sys
import sysconfig
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from glob import glob
from itertools import islice
from pathlib import Path

PRETEND = Path(__file__).resolve().with_name("pretend")
MOST_NEIGHBOURS = 5000

# Not all of /usr and /etc: people keep projects in /usr/src, and root can read the keys in /etc.
_SYSTEM = """
    /bin /sbin /lib /lib64 /usr/bin /usr/sbin /usr/lib /usr/lib64 /usr/libexec /usr/include /usr/share
    /usr/local/bin /usr/local/lib /usr/local/lib64 /usr/local/include /usr/local/cuda* /usr/*-linux-gnu
    /nix/store /etc/ld.so.cache /etc/localtime /etc/nsswitch.conf /etc/passwd /etc/group /etc/os-release
    /etc/python3* /etc/mime.types /dev/zero /dev/random /dev/urandom
    /proc/cpuinfo /proc/meminfo /sys/devices/system/cpu
    /System/Library /System/Cryptexes/OS /Library/Developer/CommandLineTools /private/var/select
    /opt/homebrew/bin /opt/homebrew/lib /opt/homebrew/opt /opt/homebrew/Cellar /usr/local/Cellar
"""
# A folder that has one of these is a lab or an inventory, where any file may hold a password.
_LAB_MARKS = ("inventories", "group_vars", "host_vars", "ansible.cfg")
_SOURCE_SUFFIXES = (".py", ".sh", ".diff", ".patch", ".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp")
_SECRET_FILE = re.compile(
    r"(^|[^a-z])(vault|secrets?|token|pass(word|wd|phrase)?s?|credentials?|(api)?key|pem|env)($|[^a-z])|^id_"
)
_SECRET_START = re.compile(rb"\$ANSIBLE_VAULT;|-----BEGIN [A-Z ]*PRIVATE KEY")


def installed() -> list[str]:
    """Programs and libraries. Never a whole prefix, which may be ~/.local or the lab itself."""
    paths = [str(PRETEND), sys.executable, os.path.dirname(sys.executable), *site.getsitepackages()]
    for pattern in _SYSTEM.split():
        paths += glob(pattern)
    for prefix in (sys.prefix, sys.base_prefix):
        paths += [f"{prefix}/pyvenv.cfg", f"{prefix}/lib", f"{prefix}/Python", f"{prefix}/Resources"]
    paths += [sysconfig.get_path("stdlib"), sysconfig.get_path("platstdlib")]
    if site.ENABLE_USER_SITE:
        paths.append(site.getusersitepackages())
    for folder in filter(os.path.isabs, os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep)):
        paths += map(str, Path(folder).glob("*.so*"))
    return sorted({os.path.realpath(path) for path in paths if os.path.exists(path)})


def tried_by_python() -> set[str]:
    """What Python opens unasked, and does as well without."""
    # It lists each of these when it imports.
    paths = list(sys.path)
    # Importing hashlib opens this. The system's lies in /etc, but a Python may bring its own OpenSSL.
    openssl_folder = os.path.dirname(ssl.get_default_verify_paths().openssl_cafile)
    paths.append(os.path.join(openssl_folder, "openssl.cnf"))
    return set(map(os.path.realpath, paths))


def has_own_folder(script: Path) -> bool:
    return not _holds_secrets(script.parent)


def neighbours(script: Path) -> list[Path]:
    """The files beside and below a script, nearest first, without those that may be secret."""
    if not has_own_folder(script):
        return []
    # Under a strict umask the script is private too, and then a file's mode says nothing.
    shared = script.stat().st_mode & stat.S_IROTH
    if script.parent.stat().st_mode & stat.S_ISVTX:
        # In /tmp, other programs keep their tickets and keys.
        shared = stat.S_IROTH
    vault_password = os.path.realpath(os.path.expanduser(os.environ.get("ANSIBLE_VAULT_PASSWORD_FILE", "")))
    files = []
    for path in islice(_entries(script.parent, shared), MOST_NEIGHBOURS):
        if os.path.isfile(path) and str(path) != vault_password and not _looks_secret(path):
            files.append(path)
    return files


def _entries(top: Path, shared: int) -> Iterator[Path]:
    folders = deque([top])
    while folders:
        with suppress(OSError):
            for path in sorted(folders.popleft().iterdir()):
                if not _is_open(path, shared):
                    continue
                yield path
                if path.is_dir() and not _holds_secrets(path) and not _SECRET_FILE.search(path.name.lower()):
                    folders.append(path)


def _is_open(path: Path, shared: int) -> bool:
    """Whether it is neither hidden, a link, nor more private than the script."""
    if path.name.startswith(".") or path.name == "__pycache__":
        return False
    try:
        mode = path.lstat().st_mode
    except OSError:
        return False
    return not stat.S_ISLNK(mode) and mode & shared == shared


def _holds_secrets(folder: Path) -> bool:
    if Path(os.path.realpath(os.path.expanduser("~"))).is_relative_to(folder):
        return True
    # Under sudo, the user's home is not ours.
    if os.path.lexists(folder / ".ssh"):
        return True
    return folder.name in _LAB_MARKS or any(os.path.lexists(folder / mark) for mark in _LAB_MARKS)


def _looks_secret(path: Path) -> bool:
    if path.suffix not in _SOURCE_SUFFIXES and _SECRET_FILE.search(path.name.lower()):
        return True
    try:
        with path.open("rb") as stream:
            return bool(_SECRET_START.search(stream.read(64)))
    except OSError:
        return True
