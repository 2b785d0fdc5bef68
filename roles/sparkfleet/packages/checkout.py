"""A git commit's files, with its submodules' and without history."""

import os
import shutil
import subprocess
from pathlib import Path

from sparkfleet.site.stack import Source
from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.node import masking

# Within a git hook these name the operator's own repository, which our commands would then change.
_REPOSITORY_VARIABLES = (
    "GIT_ALTERNATE_OBJECT_DIRECTORIES",
    "GIT_COMMON_DIR",
    "GIT_DIR",
    "GIT_GRAFT_FILE",
    "GIT_IMPLICIT_WORK_TREE",
    "GIT_INDEX_FILE",
    "GIT_NAMESPACE",
    "GIT_OBJECT_DIRECTORY",
    "GIT_PREFIX",
    "GIT_QUARANTINE_PATH",
    "GIT_SHALLOW_FILE",
    "GIT_WORK_TREE",
)
# Files as they were committed, whatever this user's git prefers; and no hook of theirs.
_SETTINGS = (
    "core.autocrlf=false",
    "core.eol=lf",
    "core.symlinks=true",
    f"core.attributesFile={os.devnull}",
    f"core.hooksPath={os.devnull}",
)


def check_out(source: Source, base: Path, folder: Path) -> None:
    """Into an empty folder. `base` is what a repository's path is relative to."""
    local = base / os.path.expanduser(str(source.git))
    url = str(local.resolve()) if os.path.exists(local) else str(source.git)
    shown = masking.masked_url(str(source.git))
    if not shutil.which("git"):
        raise SparkfleetError(f"{shown} is a git source, and this machine has no git. Install it.")
    environment = {name: value for name, value in os.environ.items() if name not in _REPOSITORY_VARIABLES}
    environment |= {"GIT_TERMINAL_PROMPT": "0", "LC_ALL": "C"}
    # A repository can fetch only from one with the same kind of hash.
    environment["GIT_DEFAULT_HASH"] = "sha256" if len(source.pin) == 64 else "sha1"
    command = ["git"]
    for setting in _SETTINGS:
        command += ["-c", setting]

    def git(*args: str, check: bool = True) -> bool:
        done = subprocess.run(
            [*command, *args], cwd=folder, env=environment, capture_output=True, text=True, errors="replace"
        )
        if check and done.returncode:
            said = masking.masked(done.stderr.strip(), masking.in_urls(f"{source.git} {done.stderr}"))
            raise SparkfleetError(
                f"Cannot get commit {source.commit} from {shown}. Check both, and your access. "
                f"git said: {said[-500:]}"
            )
        return not done.returncode

    git("init", "--quiet", "--template=")
    git("remote", "add", "origin", url)
    # Not every server hands out a commit by its hash.
    if not git("fetch", "--quiet", "--depth=1", "origin", source.pin, check=False):
        git("fetch", "--quiet", "--tags", "origin")
    git("checkout", "--quiet", "--detach", source.pin)
    git("submodule", "update", "--quiet", "--init", "--recursive")
    shutil.rmtree(folder / ".git")
    for link in list(folder.rglob(".git")):
        link.unlink()
