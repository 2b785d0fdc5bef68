"""Stand-ins for the programs that a script expects in a container. They are first on its PATH."""

import os
import re
import shutil
import signal
import sys
from collections.abc import Callable
from itertools import takewhile

from . import patching
from .view import DOWNLOADS, INSTALLS, View

_GIT_DOWNLOADS = ("clone", "fetch", "pull", "ls-remote", "submodule")
# Images install Python packages under these. The controller's own are of no use to a script.
_INSTALL_FOLDER = re.compile(r"(/opt(/\w*(env|conda)\w*(/lib)?)?|/usr(/local)?/lib(64|/python3[\d.]*)?)/?")
_QUESTIONS = ("--version", "-V", "--help", "-h")


def main() -> None:
    name, *args = sys.argv[1:]
    raise SystemExit(PROGRAMS[name](View.inherited(), name, args))


def pip(view: View, name: str, args: list[str]) -> int:
    """Answers what is installed from the tree, and installs nothing."""
    words = [word for word in args if not word.startswith("-")]
    if words[:1] == ["pip"]:
        words = words[1:]
    if words[:1] == ["show"]:
        return _show(view, words[1:])
    if words[:1] in (["list"], ["freeze"]):
        between = " " if words[0] == "list" else "=="
        for package, version in _versions(view).items():
            print(package + between + version)
        return 0
    if words[:1] in (["cache"], ["check"], ["config"]):
        return 0
    return _install(view, name, args)


def _show(view: View, packages: list[str]) -> int:
    versions = _versions(view)
    status = 1
    for package in packages:
        name = _normal(package)
        if name in versions or os.path.isdir(os.path.join(view.root, name.replace("-", "_"))):
            print(f"Name: {package}\nVersion: {versions.get(name, '')}\nLocation: {view.root}")
            status = 0
        else:
            print(f"WARNING: Package(s) not found: {package}", file=sys.stderr)
    return status


def _versions(view: View) -> dict[str, str]:
    versions = {}
    for entry in sorted(os.listdir(view.root)):
        if entry.endswith(".dist-info"):
            package, _, version = entry.removesuffix(".dist-info").partition("-")
            versions[_normal(package)] = version
    return versions


def _normal(package: str) -> str:
    return re.sub(r"[-_.]+", "-", package).lower()


def _install(view: View, name: str, args: list[str]) -> int:
    return _refuse(view, INSTALLS, name, args)


def _download(view: View, name: str, args: list[str]) -> int:
    return _refuse(view, DOWNLOADS, name, args)


def _refuse(view: View, kind: str, name: str, args: list[str]) -> int:
    if len(args) == 1 and args[0] in _QUESTIONS:
        print(name)
        return 0
    words = [word for word in args if not word.startswith("-")]
    if kind == DOWNLOADS:
        # Its other arguments may be a token or a password.
        words = [word for word in words if re.match(r"\w+://", word) or word in _GIT_DOWNLOADS]
    command = re.sub(r"(?<=://)[^/ ]*@|\?\S*", "", " ".join([name, *words]))
    view.note(kind, command)
    print(f"{name}: a patch script has no network, and installs nothing", file=sys.stderr)
    return 1


def _git(view: View, name: str, args: list[str]) -> int:
    place = 0
    while place < len(args) and args[place].startswith("-"):
        takes_a_value = args[place] in ("-C", "-c")
        place += 2 if takes_a_value else 1
    command = args[place] if place < len(args) else ""
    if command in _GIT_DOWNLOADS:
        return _download(view, name, args)
    if command == "apply":
        return patching.git_apply(view, [_real(view, name), *args])
    return _become(_real(view, name), args)


def _patch(view: View, name: str, args: list[str]) -> int:
    if args and args[0] in _QUESTIONS:
        return _become(_real(view, name), args)
    return patching.patch(view, [_real(view, name), *args])


def _find(view: View, name: str, args: list[str]) -> int:
    """A search from / or /usr is one for the package."""
    options = list(takewhile(lambda word: word in ("-H", "-L", "-P"), args))
    named = list(takewhile(lambda word: not word.startswith(("-", "(", "!")), args[len(options) :]))
    expression = args[len(options) + len(named) :]
    starts = []
    for folder in named:
        if folder.startswith("/") and os.path.isdir(view.top + folder):
            starts.append(view.top + folder.rstrip("/"))
        elif not _INSTALL_FOLDER.fullmatch(folder):
            starts.append(folder)
    if named and not starts:
        # It looks only where other images have their packages.
        starts = [view.root]
    return _become(_real(view, name), [*options, *starts, *expression])


def _sudo(view: View, name: str, args: list[str]) -> int:
    """The script owns its copy already."""
    while args and args[0].startswith("-"):
        args = args[2:] if args[0] in ("-u", "-g") else args[1:]
    if not args:
        return 0
    return _become(_real(view, "env"), args)


def _uname(view: View, name: str, args: list[str]) -> int:
    system = os.uname()
    answers = {"s": "Linux", "n": system.nodename, "r": system.release, "v": system.version}
    answers |= {"m": view.machine, "p": view.machine, "i": view.machine, "o": "GNU/Linux"}
    long = {
        "--kernel-name": "s",
        "--kernel-release": "r",
        "--kernel-version": "v",
        "--hardware-platform": "i",
    }
    asked = "m" if name == "arch" else ""
    for word in args:
        asked += long.get(word, word[2:3]) if word.startswith("--") else word[1:]
    asked = asked or "s"
    print(*[answer for letter, answer in answers.items() if letter in asked or "a" in asked])
    return 0


def _real(view: View, name: str) -> str:
    folders = [folder for folder in os.get_exec_path() if os.path.realpath(folder) != view.programs]
    program = shutil.which(name, path=os.pathsep.join(folders))
    if program is None:
        print(f"{name}: command not found", file=sys.stderr)
        raise SystemExit(127)
    return program


def _become(program: str, args: list[str]) -> int:
    # Python ignores this signal, and a program at the head of a pipe relies on it.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    os.execv(program, [program, *args])


PROGRAMS: dict[str, Callable[[View, str, list[str]], int]] = {
    **dict.fromkeys(("pip", "pip3", "uv"), pip),
    **dict.fromkeys(("apt", "apt-get", "dnf", "yum", "apk", "conda", "mamba", "micromamba", "npm"), _install),
    **dict.fromkeys(("curl", "wget", "aria2c", "gh", "hf", "huggingface-cli", "ssh", "scp"), _download),
    **dict.fromkeys(("uname", "arch"), _uname),
    "git": _git,
    "patch": _patch,
    "find": _find,
    "sudo": _sudo,
}
