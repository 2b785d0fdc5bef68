"""Leads Python's file functions from a container's paths to the copy.

A Python script's text stays as it is, so its anchors and hashes hold, and a path may be made of any pieces.
"""

import builtins
import io
import os
import subprocess
import sys
from collections.abc import Callable
from typing import Any

from .view import ABSENT, SITE, USED, View

# With each are the places of the arguments that are paths.
_FUNCTIONS = {
    **dict.fromkeys(("stat", "lstat", "access", "open", "readlink", "chdir", "listdir", "scandir"), (0,)),
    **dict.fromkeys(("mkdir", "rmdir", "remove", "unlink", "chmod", "chown", "utime", "truncate"), (0,)),
    **dict.fromkeys(("listxattr", "getxattr", "setxattr"), (0,)),
    **dict.fromkeys(("rename", "replace", "link"), (0, 1)),
    "symlink": (1,),
}
_KEYWORDS = ("path", "file", "src", "dst")
_access = os.access


class _Guide:
    def __init__(self, view: View) -> None:
        self._view = view
        self._own_sites = set(sys.path)
        self._noted: set[str] = set()

    def lead(self, given: Any, listing: bool = False) -> Any:
        if not isinstance(given, str | bytes | os.PathLike):
            return given
        path = os.fsdecode(given)
        if not path.startswith("/") or "\0" in path:
            return given
        place = self._place(path, listing)
        if place == path:
            return given
        return os.fsencode(place) if isinstance(given, bytes) else place

    def _place(self, path: str, listing: bool) -> str:
        view = self._view
        if f"{path}/".startswith(f"{view.root}/"):
            return path
        named = path.removeprefix(view.top)
        site = SITE.match(named)
        is_own = site and path == named and site[0] in self._own_sites
        if site and is_own and not self._means_the_tree(path, site[0], listing):
            return path
        if mount := view.mount_of(named):
            return self._enter(mount, view.mounts[mount], named)
        if any(f"{path}/".startswith(f"{folder}/") for folder in view.writable):
            return path
        if site:
            return self._enter(site[0], "", named) if view.any_site else view.top + named
        if view.is_temporary(named):
            return view.top + named
        # The folders above a mount are there, and a search of them finds it.
        if _exists(view.top + named) and (listing or not _exists(named)):
            return view.top + named
        return path

    def _means_the_tree(self, path: str, site: str, listing: bool) -> bool:
        """This Python's own packages stay where they are."""
        name = path[len(site) :].strip("/").partition("/")[0]
        if not name:
            return not listing and site in self._view.mounts
        if _exists(f"{self._view.root}/{name}"):
            return True
        return site in self._view.mounts and not _exists(f"{site}/{name}")

    def _enter(self, mount: str, subfolder: str, path: str) -> str:
        if mount not in self._noted:
            self._noted.add(mount)
            self._view.note(USED, mount)
        name = path[len(mount) :].strip("/").partition("/")[0]
        if mount.endswith("-packages") and not _exists(f"{self._view.root}/{name}"):
            self._view.note(ABSENT, name)
        return f"{self._view.root}/{subfolder}".rstrip("/") + path[len(mount) :]


class _Led:
    """An object, since a plain function would become a method in a class that holds it."""

    def __init__(self, guide: _Guide, function: Callable[..., Any], places: tuple[int, ...]) -> None:
        self._guide = guide
        self._function = function
        self._places = places
        self._listing = function.__name__ in ("listdir", "scandir")

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        values = list(args)
        for place in self._places:
            if place < len(values):
                values[place] = self._guide.lead(values[place], self._listing)
        for name in keywords.keys() & _KEYWORDS:
            keywords[name] = self._guide.lead(keywords[name], self._listing)
        return self._function(*values, **keywords)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._function, name)


def redirect(view: View) -> None:
    guide = _Guide(view)
    for name, places in _FUNCTIONS.items():
        if not hasattr(os, name):
            continue
        function = getattr(os, name)
        led = _Led(guide, function, places)
        # importlib and py_compile go past os, to posix.
        for module in (os, sys.modules["posix"]):
            setattr(module, name, led)
        for able in (os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks):
            if function in able:
                able.add(led)
    for name in ("open", "open_code"):
        led = _Led(guide, getattr(io, name), (0,))
        for module in (io, sys.modules["_io"]):
            setattr(module, name, led)
    vars(builtins)["open"] = io.open
    _redirect_programs(view, guide)


def _redirect_programs(view: View, guide: _Guide) -> None:
    def move(word: Any) -> Any:
        if not isinstance(word, str | os.PathLike):
            return word
        text = os.fsdecode(word)
        led = guide.lead(text)
        return view.moved(text) if led == text else led

    def start(self: Any, args: Any, *more: Any, **keywords: Any) -> None:
        if keywords.get("cwd"):
            keywords["cwd"] = guide.lead(keywords["cwd"])
        words = move(args) if isinstance(args, str | bytes | os.PathLike) else [move(word) for word in args]
        real_start(self, words, *more, **keywords)

    real_start: Any = subprocess.Popen.__init__
    real_system = os.system
    subprocess.Popen.__init__ = start  # type: ignore[method-assign]
    os.system = lambda command: real_system(move(command))


def _exists(path: str) -> bool:
    return _access(path, os.F_OK)
