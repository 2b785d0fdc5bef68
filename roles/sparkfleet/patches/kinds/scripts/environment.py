"""A script's environment: its switches, and nothing that could be a secret."""

import os
import re
import site
from collections.abc import Mapping, Sequence
from pathlib import Path

from sparkfleet.patches.confinement.job import is_under
from sparkfleet.patches.kinds.scripts.pretend.sparkfleet_pretend.view import SITE, View
from sparkfleet.patches.kinds.scripts.readable import PRETEND
from sparkfleet_runtime.node.masking import is_secret

# Set for every script, whatever the caller's are.
_OURS = ("HOME", "PATH", "PWD", "TMPDIR", "LD_LIBRARY_PATH", "PYTHONPATH", "SHLVL")
# Scripts and the tools that they start look for these. A script that follows one to the real tree is refused
# there, whereas without it the script would skip in silence.
_PUBLIC = ("VIRTUAL_ENV", "CONDA_PREFIX", "CUDA_HOME", "LANG", "LC_ALL", "TZ", "USER", "LOGNAME")
_BOOLEAN = re.compile(r"0|1|true|false|yes|no|on|off", re.IGNORECASE)
_SHORT_WORD = re.compile(r"[\w.]{0,10}")


def from_shell(shell: Mapping[str, str], source: str) -> tuple[dict[str, str], list[str]]:
    """The variables that a script with this source inherits on the command line, and those it must not miss.

    The second are named by the script, and hold what is neither plainly a switch nor plainly a secret.
    """
    named = set(re.findall(r"""(?:["']|\$\{?)(\w+)""", source))
    passed = {}
    doubtful = []
    for name, value in sorted(shell.items()):
        if name in _OURS:
            continue
        if name in _PUBLIC or _BOOLEAN.fullmatch(value):
            passed[name] = value
        elif name not in named or is_secret(name, value):
            continue
        elif (
            _SHORT_WORD.fullmatch(value)
            or SITE.match(value)
            or (os.path.isabs(value) and os.path.exists(value))
        ):
            passed[name] = value
        else:
            doubtful.append(name)
    return passed, doubtful


def complete(
    switches: Mapping[str, str], view: View, folder: Path, home: Path, installed: Sequence[str]
) -> dict[str, str]:
    """The environment of a script that runs in `folder`."""
    # A shell stops at the first program of a name, even if it may not run that one.
    programs = [view.programs]
    for entry in os.environ.get("PATH", os.defpath).split(os.pathsep):
        if is_under(os.path.realpath(entry), installed):
            programs.append(entry)
    env = {"PATH": os.pathsep.join(programs)}
    if "LD_LIBRARY_PATH" in os.environ:
        env["LD_LIBRARY_PATH"] = os.environ["LD_LIBRARY_PATH"]
    if site.ENABLE_USER_SITE:
        env["PYTHONUSERBASE"] = site.getuserbase()
    return {
        **env,
        **switches,
        "HOME": str(home),
        "TMPDIR": str(home),
        "PWD": str(folder),
        "GIT_CONFIG_NOSYSTEM": "1",
        "GIT_CEILING_DIRECTORIES": os.pathsep.join([os.path.dirname(view.root), os.path.dirname(view.top)]),
        "PYTHONPATH": os.pathsep.join(filter(None, [str(PRETEND), switches.get("PYTHONPATH")])),
        "PYTHONDONTWRITEBYTECODE": "1",
        "PYTHONUNBUFFERED": "1",
        "PYTHONUTF8": "1",
        "PYTHONHASHSEED": "0",
    }
