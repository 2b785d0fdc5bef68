"""Makes a script's Python see the target's machine, and the copy as its installed packages."""

import os
import site
import sys
import sysconfig
from typing import Any

from . import files, imports, programs
from .view import DOWNLOADS, WROTE, View


def pretend() -> None:
    view = View.inherited()
    # platform.machine() and platform.uname() ask os.uname().
    target = os.uname_result((*os.uname()[:4], view.machine))
    os.uname = lambda: target
    _install_copy(view.root)
    if sys.argv[0] == "-m" and sys.orig_argv[-len(sys.argv)] in ("pip", "-mpip"):
        status = programs.pip(view, "pip", sys.argv[1:])
        sys.stdout.flush()
        os._exit(status)
    files.redirect(view)
    imports.tolerate(view)
    if not view.supervised:
        sys.addaudithook(lambda event, args: _explain(view, event, args))


def _install_copy(root: str) -> None:
    """A script that looks its package up must find the scratch copy, not one installed beside sparkfleet."""
    installed = sysconfig.get_path("purelib")
    place = sys.path.index(installed) if installed in sys.path else len(sys.path)
    sys.path.insert(place, root)
    real_paths = sysconfig.get_paths

    def get_paths(*args: Any, **keywords: Any) -> dict[str, str]:
        return real_paths(*args, **keywords) | {"purelib": root, "platlib": root}

    sysconfig.get_paths = get_paths
    site.getsitepackages = lambda prefixes=None: [root]


def _explain(view: View, event: str, args: tuple[object, ...]) -> None:
    """Without a supervisor, a script that hides a refusal would seem to have changed nothing.

    This confines nothing: it sees neither other programs nor relative paths.
    """
    if event == "socket.getaddrinfo" or event == "socket.connect":
        view.note(DOWNLOADS, f"a connection to {args[event == 'socket.connect']}")
        raise PermissionError("scripts have no network")
    writes = event == "open" and isinstance(args[2], int) and args[2] & (os.O_WRONLY | os.O_RDWR)
    if writes or event in ("os.remove", "os.chmod", "os.truncate"):
        paths = args[:1]
    elif event == "os.rename":
        paths = args[:2]
    else:
        return
    for path in paths:
        if not isinstance(path, str | bytes | os.PathLike):
            continue
        name = os.fsdecode(path)
        if not os.path.isabs(name) or name.startswith("/dev/") or "__pycache__" in name:
            continue
        real = os.path.realpath(name)
        if not any(f"{real}/".startswith(f"{folder}/") for folder in view.writable):
            view.note(WROTE, real)
            raise PermissionError(f"{real} is outside the script's copy of the tree")
