"""Small trees, diffs of them, and the command."""

import difflib
import json
import stat
import zipfile

import pytest
from click.testing import CliRunner

from sparkfleet.__main__ import main

CORE = "import os\n\nLIMIT = 1\n\n\ndef name():\n    return os.name\n"
RAISED = CORE.replace("LIMIT = 1", "LIMIT = 2")


def seeds(fast, total):
    return [pytest.param(seed, marks=[pytest.mark.slow] * (seed >= fast)) for seed in range(total)]


def make_tree(root, files):
    for path, content in files.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_bytes(content.encode() if isinstance(content, str) else content)
    return root


def make_wheel(path, files):
    with zipfile.ZipFile(path, "w") as wheel:
        for name, content in files.items():
            wheel.writestr(name, content)
    return path


def snapshot(root, state=True):
    """Every file and folder, with its mode."""
    return {
        str(path.relative_to(root)): (
            path.is_file() and path.read_bytes(),
            stat.S_IMODE(path.lstat().st_mode),
        )
        for path in root.rglob("*")
        if state or ".sparkfleet-patches" not in path.parts
    }


def diff(path, old, new, prefixes=("a/", "b/")):
    """None for a file that is not there."""
    names = [
        "/dev/null" if text is None else prefix + path
        for text, prefix in zip((old, new), prefixes, strict=True)
    ]
    return "".join(difflib.unified_diff(*((text or "").splitlines(True) for text in (old, new)), *names))


RAISE = diff("pkg/core.py", CORE, RAISED)


def sparkfleet(*args):
    return CliRunner().invoke(main, list(map(str, args)), catch_exceptions=False)


def patches(*args):
    """The entries of `sparkfleet patch ... --json`, whose exit status must agree with them."""
    result = sparkfleet("patch", *args, "--json")
    assert result.stdout, result.stderr
    found = json.loads(result.stdout)["patches"]
    assert result.exit_code == any(entry["verdict"] == "conflict" for entry in found)
    return found


def verdicts(*args):
    return [entry["verdict"] for entry in patches(*args)]


def refused(*args):
    """The message of a call that must end as wrong input."""
    result = sparkfleet(*args)
    assert (result.exit_code, result.stdout) == (2, ""), result.output
    return result.stderr
