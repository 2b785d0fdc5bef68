"""Which files are scripts, in which language, and which of the files beside them they use."""

import ast
import codecs
import re
import warnings
from fnmatch import fnmatchcase
from pathlib import Path

from sparkfleet.patches.tree.files import unix_lines

ENTRY = "run.sh"
DIFF_SUFFIXES = (".diff", ".patch")
LARGEST_TEXT = 16 << 20

_SHEBANG = re.compile(rb"\s*#![^\n]*?\b(python|bash|dash|zsh|sh)[\d.]*\b([^\n]*)")


def entry(path: Path) -> Path | None:
    """The file that runs: the script itself, or a folder's run.sh."""
    if path.is_dir():
        found = [file for file in sorted(path.iterdir()) if file.name.lower() == ENTRY and file.is_file()]
        return found[-1] if found else None
    return path if language(path) else None


def language(file: Path) -> str:
    """`python`, `bash` or `sh`. Empty for a file that is no script."""
    suffix = file.suffix.lower()
    if suffix in DIFF_SUFFIXES or not file.is_file():
        return ""
    if suffix == ".py":
        return "python"
    with file.open("rb") as stream:
        shebang = _SHEBANG.match(clean(stream.read(256)))
    if shebang:
        return {b"python": "python", b"sh": "sh", b"dash": "sh"}.get(shebang[1], "bash")
    return "bash" if suffix in (".sh", ".bash") else ""


def shell_options(text: bytes) -> list[str]:
    """Those on its first line, as in `#!/bin/bash -eu`."""
    shebang = _SHEBANG.match(clean(text))
    options = shebang[2].decode(errors="replace").split() if shebang else []
    return options if options and options[0].startswith("-") else []


def clean(text: bytes) -> bytes:
    return unix_lines(text.removeprefix(codecs.BOM_UTF8))


def code(text: str) -> str:
    """Without the comments and docstrings, which name paths that the script never uses."""
    text = re.sub(r'(?ms)(\A(?:\s*#[^\n]*\n)*\s*|:\n\s+)r?""".*?"""', r"\1", text)
    return re.sub(r"(?m)(^|\s)#.*", "", text)


def strings(source: bytes) -> str:
    """A Python module's strings, one on a line and without its docstrings."""
    try:
        with warnings.catch_warnings(action="ignore"):
            nodes = list(ast.walk(ast.parse(source)))
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return source.decode(errors="replace")
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    constants = [node.value for node in nodes if isinstance(node, ast.Constant) and node not in docstrings]
    return "\n".join(map(str, constants))


def names_by_pattern(text: str, name: str) -> bool:
    """Whether a shell pattern in the text, such as *.patch, matches the name."""
    patterns = re.findall(r"[\w.-]*\*[\w.*-]*", text)
    return any(fnmatchcase(name, pattern) for pattern in patterns if pattern.strip("*"))


def names_from_its_folder(text: str, names: set[str]) -> bool:
    """Whether a shell's text, or a Python script's strings, expect one of the names where it runs."""
    commands = re.sub(r"(?m)^\s*(echo|printf) [^>|&;\n]*$", "", code(text))
    commands = re.sub(r"""(?<![\w./])\./|(\$PWD|\$\{PWD\}|\$\(pwd\))"?/""", " ", commands)
    words = set(re.findall(r"""(?:^|[\s<=(])["']?([\w*][\w.*+-]*)""", commands))
    return any(name in words or names_by_pattern(" ".join(words), name) for name in names)
