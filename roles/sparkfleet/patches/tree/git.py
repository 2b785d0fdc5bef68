"""git, used on temporary folders to apply and to print diffs."""

import os
import shutil
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

from sparkfleet.patches.tree.files import ChangeSet
from sparkfleet.patches.tree.views import put
from sparkfleet_runtime.errors import SparkfleetError


def git(
    folder: Path, *args: str, stdin: bytes = b"", check: bool = True
) -> subprocess.CompletedProcess[bytes]:
    # Neither the operator's settings (autocrlf, apply.whitespace) nor a repository further up may count.
    env = {
        "PATH": os.environ.get("PATH", os.defpath),
        "LC_ALL": "C",
        "GIT_CONFIG_NOSYSTEM": "1",
        "GIT_ATTR_NOSYSTEM": "1",
        "GIT_CEILING_DIRECTORIES": str(folder.resolve().parent),
    }
    try:
        done = subprocess.run(["git", *args], cwd=folder, env=env, input=stdin, capture_output=True)
    except FileNotFoundError:
        raise SparkfleetError("git is not installed, and patches need it. Run: apt install git") from None
    if check and done.returncode:
        raise SparkfleetError(f"git {args[0]} failed: {done.stderr.decode(errors='replace').strip()}")
    return done


def init(folder: Path, object_format: str = "sha1") -> None:
    """The format is named, because a git's own default may be either."""
    git(folder, "init", "--quiet", "--template=", f"--object-format={object_format}")


def unified_diff(changes: ChangeSet) -> bytes:
    """The change set as `git apply` takes it, with renames, modes and binary files."""
    if not changes:
        return b""
    with TemporaryDirectory(prefix="sparkfleet-diff-") as name:
        folder = Path(name)
        init(folder)
        # A .gitattributes among the changed files must not convert the others.
        (folder / ".git/info").mkdir(exist_ok=True)
        (folder / ".git/info/attributes").write_text("* -text -ident !diff !working-tree-encoding\n")
        trees = []
        for side in ("before", "after"):
            _empty(folder)
            for path, edit in changes.items():
                if file := getattr(edit, side):
                    put(folder, path, file)
            (folder / ".git/index").unlink(missing_ok=True)
            git(folder, "add", "--all", "--force")
            trees.append(git(folder, "write-tree").stdout.decode().strip())
        return git(folder, "diff", "--binary", "--find-renames", *trees).stdout


def _empty(folder: Path) -> None:
    """A path may be a file on one side and a folder on the other."""
    for entry in folder.iterdir():
        if entry.is_file():
            entry.unlink()
        elif entry.name != ".git":
            shutil.rmtree(entry)
