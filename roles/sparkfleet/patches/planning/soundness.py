"""Whether a changed Python file still compiles, and gained no undefined name."""

import ast
import sys
import warnings
from functools import lru_cache

from pyflakes import checker, messages

from sparkfleet.patches.tree.files import ChangeSet, File

_UNDEFINED = (messages.UndefinedName, messages.UndefinedLocal, messages.UndefinedExport)


@lru_cache(maxsize=64)
def faults(path: str, file: File | None, python: str = "") -> dict[str, str]:
    """Each fault's description, under a key that stays the same when lines move.

    `python` is the version that will run the file, or empty if that is not known.
    """
    if file is None or not path.endswith(".py"):
        return {}
    try:
        with warnings.catch_warnings(action="ignore"):
            # Compiling finds what parsing lets through, such as a return outside a function.
            compile(file.content, path, "exec", dont_inherit=True)
            module = ast.parse(file.content, feature_version=_grammar(python))
            found = checker.Checker(module, path, withDoctest=False).messages
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        where = f"line {error.lineno}: {error.msg}" if isinstance(error, SyntaxError) else str(error)
        return {"": f"{path} would not compile ({where})"}
    return {
        m.message_args[0]: f"{path} would use the undefined name {m.message_args[0]} (line {m.lineno})"
        for m in reversed(found)
        if isinstance(m, _UNDEFINED)
    }


def gained(changes: ChangeSet, python: str) -> list[tuple[str, str]]:
    """The path and key of each fault that the changes bring."""
    removed = [(path, edit.before) for path, edit in changes.items() if edit.after is None]
    found = []
    for path, edit in changes.items():
        if keys := faults(path, edit.after, python):
            # A new file may be a renamed one, which brings its old faults along.
            earlier = [(path, edit.before)] if edit.before else removed
            known = {key for state in earlier for key in faults(*state, python) if key}
            found += [(path, key) for key in keys if key not in known]
    return found


def _grammar(python: str) -> tuple[int, int]:
    """A newer Python than the nodes' would let through syntax that theirs refuses."""
    ours = (sys.version_info.major, sys.version_info.minor)
    if not python:
        return ours
    major, minor = python.split(".")
    return min(ours, (int(major), int(minor)))
