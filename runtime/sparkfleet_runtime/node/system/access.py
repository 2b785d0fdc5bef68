"""Whether the service user can read what root, who runs our other checks, always can."""

import os
import pwd
import shlex
import stat
from pathlib import Path

from sparkfleet_runtime.node.layout import USER, Layout
from sparkfleet_runtime.node.process import run

# The unit has an empty one of each, by PrivateTmp.
HIDDEN = (Path("/tmp"), Path("/var/tmp"))
# Stands for the user before it exists: like a new account, it owns nothing and is in no group.
_STRANGER = 65533


def obstacles(layout: Layout, paths: list[str]) -> list[str | None]:
    """For each path, what keeps a rank from it, and the remedy. Of a missing one, its folders are judged."""
    return [_obstacle(Path(path)) for path in paths]


def _obstacle(path: Path) -> str | None:
    real = Path(os.path.realpath(path))
    for folder in HIDDEN:
        if path.is_relative_to(folder) or real.is_relative_to(folder):
            return f"the ranks have a {folder} of their own, and do not see the host's. Move it elsewhere"
    # From the top down, and along the links too.
    steps = [*reversed(path.parents), *reversed(real.parents), real, path]
    existing = [step for step in dict.fromkeys(steps) if step.exists()]
    for step in existing:
        right = "x" if step.is_dir() else "r"
        if not _is_allowed(step, right):
            mode = stat.S_IMODE(step.stat().st_mode)
            grant = shlex.join(["sudo", "chmod", f"o+{right}", str(step)])
            return f"{step} has mode {mode:04o}. Move it to where all users can read, or run `{grant}`"
    return None


def _is_allowed(path: Path, right: str) -> bool:
    """The kernel is asked, since groups, ACLs and network file systems all have a say."""
    try:
        account = pwd.getpwnam(USER)
        identity = [f"--reuid={account.pw_uid}", f"--regid={account.pw_gid}", "--init-groups"]
    except KeyError:
        identity = [f"--reuid={_STRANGER}", f"--regid={_STRANGER}", "--clear-groups"]
    return run(["setpriv", *identity, "test", f"-{right}", path], check=False).returncode == 0
