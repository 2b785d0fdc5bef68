"""Runs `patch` and `git apply` for a script, and records what scripts hide: failed diffs, and fuzz."""

import hashlib
import json
import os
import re
import subprocess
import sys
from itertools import pairwise

from .view import MISFIT, View

_REVERSE = {"-R", "--reverse"}
_DIFF_SUFFIXES = (".diff", ".patch")
_HEADER = re.compile(rb"^(?:\+\+\+|---) (\S+)", re.M)
# The options of `patch` that take no value may stand in front of another, as in -Nsp1.
_FLAGS = "-[bcEeflNnRsTtuZ]*"
_LONG_OPTIONS = {"d": "--directory", "i": "--input"}


def patch(view: View, command: list[str]) -> int:
    command = [_under_top(view, word) for word in command]
    folder = os.path.abspath(_value_of("d", command) or ".")
    from_the_top = folder in ("/", view.top)
    diff_files = _diff_files(command, folder)
    piped = b"" if diff_files else sys.stdin.buffer.read()
    if from_the_top:
        # The diff's paths are the container's, and they must be relative to stay under `top`.
        lead = rb"\1 " if "-p0" in command else rb"\1 /"
        piped = re.sub(rb"(?m)^(\+\+\+|---) (?:%s)?/(?!dev/null)" % re.escape(view.top.encode()), lead, piped)
    if folder == "/":
        folder = view.top
    # Told to be silent, it would not say that a hunk needed fuzz.
    spoken = _without_silence(command)
    call = _Call(view, spoken, piped, folder, diff_files, trial=["--dry-run", "--force"])
    return call.run(silent=spoken != command)


def git_apply(view: View, command: list[str]) -> int:
    start = command.index("apply")
    folder = view.top if os.getcwd() == "/" else os.getcwd()
    for option, word in pairwise(command[:start]):
        if option == "-C":
            folder = os.path.join(folder, word)
    words = command[start + 1 :]
    paths = [os.path.join(folder, word) for word in words if not word.startswith("-")]
    diff_files = list(filter(os.path.isfile, paths))
    piped = b"" if diff_files and "-" not in words else sys.stdin.buffer.read()
    return _Call(view, command, piped, folder, diff_files, trial=["--check"]).run(silent=False)


class _Call:
    def __init__(
        self,
        view: View,
        command: list[str],
        piped: bytes,
        folder: str,
        diff_files: list[str],
        trial: list[str],
    ) -> None:
        self._view = view
        self._command = command
        self._piped = piped
        self._folder = folder  # Where the diff's paths start.
        self._diff_files = diff_files
        self._trial = trial  # The options with which it only tries the diff.
        self._diff = piped + b"".join(_read(os.path.realpath(path)) or b"" for path in diff_files)

    def run(self, silent: bool) -> int:
        if os.getcwd() == "/":
            os.chdir(self._view.top)
        before = self._contents(self._files())
        done = subprocess.run(self._command, input=self._piped, stdout=subprocess.PIPE, close_fds=False)
        if done.returncode or not silent:
            sys.stdout.buffer.write(done.stdout)
        after = self._contents(list(before))
        is_trial = self._trial[0] in self._command
        if not is_trial:
            self._log(before, after, done.stdout)
        # A trial that fails counts too, since the script then skips the diff.
        # One in reverse only asks whether the diff is there.
        is_question = is_trial and not _REVERSE.isdisjoint(self._command)
        if done.returncode == 0 or is_question or self._is_there():
            return done.returncode
        if not before:
            self._view.note(MISFIT)
        for path, content in after.items():
            if content == before[path] or b"FAILED" in done.stdout:
                fingerprint = "" if content is None else hashlib.sha256(content).hexdigest()
                self._view.note(MISFIT, path, fingerprint)
        return done.returncode

    def _log(self, before: dict[str, bytes | None], after: dict[str, bytes | None], output: bytes) -> None:
        files = {}
        for path, old in before.items():
            new = after[path]
            if old is not None and new is not None and old != new:
                files[path] = [os.fsdecode(old), os.fsdecode(new)]
        remarks = []
        name = ""
        for line in os.fsdecode(output).splitlines():
            if found := re.match(r"[Pp]atching file '?(.+?)'?( \(.*\))?$", line):
                path = os.path.realpath(os.path.join(self._folder, found[1]))
                name = path.removeprefix(f"{self._view.root}/").removeprefix(self._view.top)
            elif re.match(r"Hunk #\d+ succeeded at \d+ with fuzz", line):
                remarks.append([name, line.rstrip(".")])
        with open(self._view.patch_log, "a", encoding="utf-8") as stream:
            stream.write(json.dumps([os.fsdecode(self._diff), files, remarks]) + "\n")

    def _is_there(self) -> bool:
        """Whether the diff failed only because the tree has its result."""
        opposite = [word for word in self._command if word not in _REVERSE]
        if opposite == self._command:
            opposite.append("-R")
        done = subprocess.run([*opposite, *self._trial], input=self._piped, capture_output=True)
        return done.returncode == 0

    def _contents(self, paths: list[str]) -> dict[str, bytes | None]:
        return {path: _read(f"{self._view.root}/{path}") for path in paths}

    def _files(self) -> list[str]:
        """The package's files that the diff names. Its tests and docs may well be missing."""
        names = [os.fsdecode(name) for name in _HEADER.findall(self._diff)]
        # `patch FILE` goes by that name, whatever the diff says.
        for word in self._command[1:]:
            path = os.path.join(self._folder, word)
            if os.path.isfile(path) and path not in self._diff_files:
                names.append(path.removeprefix(self._view.root))
        return sorted(set(filter(None, map(self._locate, names))))

    def _locate(self, name: str) -> str:
        root = self._view.root
        parts = name.strip("/").split("/")
        tails = ["/".join(parts[start:]) for start in range(len(parts))]
        for tail in tails:
            path = os.path.realpath(os.path.join(self._folder, tail))
            if path.startswith(f"{root}/") and os.path.isfile(path):
                return os.path.relpath(path, root)
        for tail in tails:
            package, slash, _ = tail.partition("/")
            if slash and package != "tests" and os.path.isfile(f"{root}/{package}/__init__.py"):
                return tail
        return ""


def _under_top(view: View, word: str) -> str:
    """`-d /` means the container's /."""
    if word in ("/", "-d/", "--directory=/"):
        return word.removesuffix("/") + view.top
    return word


def _value_of(letter: str, command: list[str]) -> str:
    """That of one of `patch`'s options, however it is spelled."""
    option = re.compile(f"(?:{_FLAGS}{letter}|{_LONG_OPTIONS[letter]}=?)(.*)")
    for word, following in pairwise([*command, ""]):
        if found := option.fullmatch(word):
            return found[1] or following
    return ""


def _diff_files(command: list[str], folder: str) -> list[str]:
    """Without one, `patch` reads its input."""
    names = [word for word in command if word.endswith(_DIFF_SUFFIXES) and not word.startswith("-")]
    if given := _value_of("i", command):
        names = [] if given in ("-", "/dev/stdin") else [given]
    return [os.path.join(folder, name) for name in names]


def _without_silence(command: list[str]) -> list[str]:
    words = []
    for word in command:
        flags = re.match(_FLAGS, word)
        if flags and "s" in flags[0]:
            word = flags[0].replace("s", "") + word[flags.end() :]
            if word == "-":
                continue
        if word not in ("--silent", "--quiet"):
            words.append(word)
    return words


def _read(path: str) -> bytes | None:
    if os.path.islink(path) or not os.path.isfile(path):
        return None
    with open(path, "rb") as stream:
        return stream.read()
