"""A folder with patches and a deploy, and the `pyinfra` command run in it."""

import os
import subprocess
import sys
from pathlib import Path

from tests.forks import Forks
from tests.patches.support import CORE, RAISE, RAISED, diff, make_tree

BIN = Path(sys.executable).parent
# pyinfra's comes first, as in its command, since it patches the standard library for gevent.
_FORKS = Forks("pyinfra_cli.main", "pyinfra.operations.server", "sparkfleet.operations.source")
HEADER = "from pyinfra.operations import files, server\nfrom sparkfleet.operations import source\n"
PACKAGE = {"pkg/__init__.py": "", "pkg/core.py": CORE}
PATCHES = {
    "patches/raise.diff": RAISE,
    "patches/again.diff": diff("pkg/core.py", RAISED, RAISED.replace("LIMIT = 2", "LIMIT = 3")),
    "patches/new.diff": RAISE + diff("pkg/sub/new.py", None, "NEW = 1\n"),
    "scripts/note.py": """
import os, pathlib, platform, sys
with pathlib.Path(sys.argv[1], "pkg/core.py").open("a") as file:
    file.write(f"NOTE = '{platform.machine()} {len(os.environ['NOTE'])}'\\n")
""",
}


def operation(src, path, **arguments):
    words = "".join(f", {name}={value!r}" for name, value in arguments.items())
    return f"source.patch(src={src!r}, path={str(path)!r}{words})\n"


class Project:
    def __init__(self, folder):
        self.folder = make_tree(folder, PATCHES)

    def write(self, *lines):
        make_tree(self.folder, {"deploy.py": HEADER + "".join(lines)})

    def start(self, *flags):
        return subprocess.Popen(
            ["pyinfra", "@local", "deploy.py", *flags],
            cwd=self.folder,
            env=_environment(),
            text=True,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )

    def run(self, *flags, status=0):
        """Answers pyinfra's question with Enter, and returns all that it printed."""
        done = _FORKS.run([BIN / "pyinfra", "@local", "deploy.py", *flags], self.folder, _environment(), "\n")
        return checked(done.stdout + done.stderr, done.returncode, status)


def _environment():
    return os.environ | {"PATH": f"{BIN}:{os.environ['PATH']}", "PYINFRA_PROGRESS": "off"}


def checked(said, returncode, status):
    assert returncode == status, said
    assert "Traceback" not in said and "exception" not in said, said
    return said
