"""Runs `patch` and `git apply` for a script, and notes a diff that failed, since scripts often hide that."""

import hashlib
import os
import re
import subprocess
import sys
from itertools import pairwise

from .view import MISFIT, View

_REVERSE = {"-R", "--reverse"}
_HEADER = re.compile(rb"^(?:\+\+\+|---) (\S+)", re.M)


def patch(view: View, command: list[str]) -> int:
    has_file = any(
        word.startswith(("-i", "--input")) or re.fullmatch(r"-[a-zA-Z]+i", word) for word in command
    )
    has_file = has_file or any(word.endswith((".diff", ".patch")) for word in command)
    piped = b"" if has_file else sys.stdin.buffer.read()
    command = [re.sub(r"^(-d|--directory=|)/$", lambda found: found[1] + view.top, word) for word in command]
    if any(word.endswith(view.top) for word in command) or os.getcwd() == "/":
        # From /, the diff's paths are the container's, and they must be relative to stay under `top`.
        lead = rb"\1 " if "-p0" in command else rb"\1 /"
        piped = re.sub(rb"(?m)^(\+\+\+|---) (?:%s)?/(?!dev/null)" % re.escape(view.top.encode()), lead, piped)
    return _run(view, command, piped, ["--dry-run", "--force"])


def git_apply(view: View, command: list[str]) -> int:
    words = command[command.index("apply") + 1 :]
    has_file = any(not word.startswith("-") and "." in word and "*" not in word for word in words)
    piped = b"" if has_file and "-" not in words else sys.stdin.buffer.read()
    return _run(view, command, piped, ["--check"])


def _run(view: View, command: list[str], piped: bytes, trial: list[str]) -> int:
    if os.getcwd() == "/":
        os.chdir(view.top)
    before = {path: fingerprint(f"{view.root}/{path}") for path in _files(view, command, piped)}
    done = subprocess.run(command, input=piped, stdout=subprocess.PIPE, close_fds=False)
    sys.stdout.buffer.write(done.stdout)
    # A trial that fails counts too, since the script then skips the diff.
    # One in reverse only asks whether the diff is there.
    is_question = not _REVERSE.isdisjoint(command) and trial[0] in command
    if done.returncode == 0 or is_question or _is_there(command, piped, trial):
        return done.returncode
    if not before:
        view.note(MISFIT)
    for path, old in before.items():
        now = fingerprint(f"{view.root}/{path}")
        if now == old or b"FAILED" in done.stdout:
            view.note(MISFIT, path, now)
    return done.returncode


def _is_there(command: list[str], piped: bytes, trial: list[str]) -> bool:
    """Whether the diff failed only because the tree has its result."""
    opposite = [word for word in command if word not in _REVERSE]
    if opposite == command:
        opposite.append("-R")
    return subprocess.run([*opposite, *trial], input=piped, capture_output=True).returncode == 0


def _files(view: View, command: list[str], piped: bytes) -> list[str]:
    """The package's files that the diff names. Its tests and docs may well be missing."""
    diff = piped
    folder = os.getcwd()
    for option, word in pairwise(command):
        if option in ("-d", "-C", "--directory"):
            folder = os.path.abspath(word)
        path = word.removeprefix("--input=")
        if path.endswith((".diff", ".patch")) and os.path.isfile(path):
            with open(path, "rb") as stream:
                diff += stream.read()
    names = [os.fsdecode(name) for name in _HEADER.findall(diff)]
    # `patch FILE` goes by that name, whatever the diff says.
    for word in command[1:]:
        if not word.endswith((".diff", ".patch")) and os.path.isfile(os.path.join(folder, word)):
            names.append(os.path.join(folder, word).removeprefix(view.root))
    paths = [_locate(view, folder, name) for name in names]
    return sorted(set(filter(None, paths)))


def _locate(view: View, folder: str, name: str) -> str:
    parts = name.strip("/").split("/")
    tails = ["/".join(parts[start:]) for start in range(len(parts))]
    for tail in tails:
        path = os.path.realpath(os.path.join(folder, tail))
        if path.startswith(f"{view.root}/") and os.path.isfile(path):
            return os.path.relpath(path, view.root)
    for tail in tails:
        package, slash, _ = tail.partition("/")
        if slash and package != "tests" and os.path.isfile(f"{view.root}/{package}/__init__.py"):
            return tail
    return ""


def fingerprint(path: str) -> str:
    if os.path.islink(path) or not os.path.isfile(path):
        return ""
    with open(path, "rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
